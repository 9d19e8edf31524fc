"""The code that jbg takes on a GPU, checked on whatever device is here."""

import re

import chex
import jax
import numpy as np
import pytest
from jax.extend.core import jaxprs_in_params

import jbg
from jbg import mixture
from jbg.estimation import direct, hybrid, student_t
from jbg.inference import gibbs, gml, kalman
from tests.conftest import as_on, quick_jit

KEY, G = jax.random.key(0), np.array([0.4, -1.0, 0.6, 0.2], np.float32)
PARAMS = jbg.Params(G, 0.05, 1.0, 0.0, 0.01)


@pytest.mark.parametrize(
    "call",
    [
        lambda y: (kalman.smooth(y, G, 1.0, 1.0), kalman.filter(y[0], G, 1.0, 1.0), direct.fit(y, G, 1.0, 1.0)),
        lambda y: (gibbs.sample(KEY, y, PARAMS), gml.local_search(y, PARAMS), hybrid.fit(KEY, y, 4)),
        lambda y: (mixture.corrected_mgml(y), mixture.ml(y), mixture.gl(y[:, :50])),
        lambda y: (jbg.deconvolve(KEY, y, 4, positive=True), jbg.posterior(KEY, y, 4)),
    ],
)
def test_programs_have_full_precision_and_no_host_calls(call):
    with as_on("gpu"):
        text = jax.jit(call).trace(np.ones((3, 160), np.float32)).lower(lowering_platforms=("cuda",)).as_text()
    products = re.findall(r"stablehlo\.(?:dot_general|convolution).*", text)
    assert all("HIGHEST" in product for product in products)
    assert not re.search("callback|infeed|outfeed|xla_cpu_small_call", text)


def test_float32_results_agree_with_the_cpu_s():
    """On a machine with a GPU, this compares the two devices."""
    truth = jax.device_get(jbg.simulate(jax.random.split(KEY, 13), PARAMS, 160))
    y = truth.trace

    def results():
        key = jax.random.key(1)
        exact = (
            kalman.log_likelihood(y, G, truth.variances, 0.01),
            kalman.smooth(y, G, truth.variances, 0.01),
            [mixture.mgml(z).params for z in (y, y[:, :50])],
            mixture.ml(y).log_likelihood,
        )
        sampled = [gibbs.sample(key, y, PARAMS, 40, sampler).mean for sampler in ("collapsed", "joint")]
        return jax.device_get((exact, [*sampled, quick_jit(lambda y: jbg.deconvolve(key, y, 6).signal)(y[:3])]))

    with as_on("gpu"):
        exact, sampled = results()
    with as_on("cpu"), jax.default_device(jax.devices("cpu")[0]):
        cpu_exact, cpu_sampled = results()
    chex.assert_trees_all_close(exact, cpu_exact, rtol=1e-3, atol=1e-5)
    # Rounding can turn one draw, and so part two chains; most stay together.
    for found, expected in zip(sampled, cpu_sampled, strict=True):
        assert np.median(np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1)) < 0.02


def unknown_loop_depth(jaxpr):
    """How deep loops of unknown length are nested. On a GPU each of their tests waits for the host."""
    depths = [
        (equation.primitive.name == "while")
        + max(map(unknown_loop_depth, jaxprs_in_params(equation.params)), default=0)
        for equation in jaxpr.eqns
    ]
    return max(depths, default=0)


@pytest.mark.parametrize(
    "call",
    [
        lambda y: (kalman.log_likelihood(y, G, 1.0, 1.0), kalman.smooth(y, G, 1.0, 1.0)),
        lambda y: [gibbs.sample(KEY, y, PARAMS, 20, sampler) for sampler in ("collapsed", "joint")],
        lambda y: student_t.fit(y, 4),
        mixture.mgml,
    ],
)
def test_the_papers_estimators_never_wait_for_the_host(call):
    with as_on("gpu"):
        assert unknown_loop_depth(jax.make_jaxpr(call)(np.ones((3, 100), np.float32)).jaxpr) == 0
