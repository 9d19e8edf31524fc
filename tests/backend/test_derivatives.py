import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jbg
from jbg import mixture
from jbg._backend import batching
from jbg.estimation import direct, hybrid, stochastic_em, student_t
from jbg.inference import ep, gibbs, kalman

pytestmark = pytest.mark.usefixtures("quick_compiling")
KEY = jax.random.key(0)
WAVELET = np.array([1.0, -0.5, 0.2])
PARAMS = jbg.Params(WAVELET, 0.1, 1.0, 0.0, 0.1)
TRACE = np.cos(np.arange(40.0) ** 2)


@pytest.mark.parametrize(
    "sampler",
    [
        lambda x: gibbs.sample(KEY, x * TRACE, PARAMS, 4, "joint").mean,
        lambda x: gibbs.sample(KEY, TRACE, PARAMS._replace(rate=x), 4).mean,
        lambda x: stochastic_em.fit(KEY, TRACE, PARAMS._replace(noise_var=x)).signal,
        lambda x: hybrid.fit(KEY, x * TRACE, 3).signal,
        lambda x: direct.fit(x * TRACE, WAVELET, 1.0, 0.1).wavelet,
        lambda x: jbg.deconvolve(KEY, x * TRACE, 3).signal,
        lambda x: jbg.deconvolve(KEY, TRACE, wavelet=[x, 1.0]).signal,
        lambda x: jbg.learn_wavelet(KEY, x * TRACE, 3).wavelet,
        lambda x: jbg.posterior(KEY, x * TRACE, 3)["rate"],
    ],
)
def test_a_sampler_refuses_both_modes_and_points_to_ep(sampler):
    for differentiate in (jax.jacfwd, jax.jacrev):
        with pytest.raises(TypeError, match="cannot be differentiated.*ep.posterior"):
            differentiate(sampler)(0.5)


def test_a_compiled_sampler_refuses_too_but_may_be_held_constant():
    mean = jax.jit(jax.vmap(lambda trace: gibbs.sample(KEY, trace, PARAMS, 4, "joint").mean.sum()))
    with pytest.raises(TypeError, match="stop_gradient"):
        jax.grad(lambda traces: mean(traces).sum())(TRACE[None])
    slope = jax.grad(lambda x: x * mean(jax.lax.stop_gradient(x * TRACE[None]))[0])(1.0)
    assert slope == mean(TRACE[None])[0]


@pytest.mark.parametrize(
    "function",
    [
        lambda traces, x: kalman.log_likelihood(traces, x * WAVELET, 1.0, 0.1),
        lambda traces, x: kalman.smooth(traces, x * WAVELET, 1.0, 0.1).mean,
        lambda traces, x: ep.posterior(traces, PARAMS._replace(wavelet=x * WAVELET), 3).log_evidence,
        lambda traces, x: mixture.log_likelihood(traces, mixture.Params(0.1, x, 1.0)),
    ],
)
def test_an_unused_failure_leaves_a_shared_gradient_as_it_was(function):
    slope = jax.jit(jax.grad(lambda x, traces: function(traces, x)[1].sum()))
    spoiled = np.stack([np.where(np.arange(40) == 7, np.inf, TRACE), TRACE])
    assert slope(2.0, spoiled) == slope(2.0, np.stack([TRACE, TRACE])) != 0


def test_batched_derivatives_nest_in_every_order():
    def plain(values):
        return jnp.sum(jnp.sin(values) * values[:1], 0)

    values = np.random.default_rng(0).normal(size=(2, 5, 3))
    for transform in (
        lambda f: jax.hessian(lambda x: f(x).sum()),
        lambda f: jax.jacrev(jax.jacrev(f)),
        lambda f: jax.jacrev(jax.jacfwd(f)),
    ):
        found, expected = (jax.vmap(transform(f))(values) for f in (batching.rows(plain, 2), jax.vmap(plain)))
        np.testing.assert_allclose(found, expected, atol=1e-5)


def working_bytes(gradient, count):
    traces = jax.ShapeDtypeStruct((count, 200), np.float32)
    return jax.jit(gradient).lower(traces).compile().memory_analysis().temp_size_in_bytes


@pytest.mark.long
def test_a_gradient_s_memory_grows_with_neither_the_batch_nor_the_steps():
    params = PARAMS._replace(wavelet=np.ones(10))

    def loss(steps):
        return lambda traces: jnp.sum(ep.posterior(traces, params, steps).mean ** 2)

    few, many = working_bytes(jax.grad(loss(20)), 100), working_bytes(jax.vmap(jax.grad(loss(500))), 2000)
    # Some arrays of the traces' own size remain.
    assert many < 1.2 * few + 10 * 2000 * 200 * 4 < 1e8
    assert working_bytes(jax.grad(lambda traces: student_t.fit(traces, 10).signal.sum()), 2000) < 2e8
