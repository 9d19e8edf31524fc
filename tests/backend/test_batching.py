import subprocess
import sys
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jbg
from jbg import mixture
from jbg._backend import batching
from jbg.estimation import hybrid
from jbg.inference import gibbs, kalman


def python(code):
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("size", [0, 1, 4, 11])
def test_chunks_cover_any_batch(size):
    values = np.arange(3.0 * size).reshape(size, 3)
    np.testing.assert_array_equal(batching.lanes(lambda x: x.sum(0), 4)(jnp.array(values)), values.sum(1))
    np.testing.assert_array_equal(batching.rows(jnp.sum, 4)(jnp.array(values)), values.sum(1))


def test_nested_vmaps_reach_the_kernel_as_one_batch():
    widths = []

    def kernel(values):
        widths.append(values.shape[-1])
        return 2 * values

    values = jnp.arange(30.0).reshape(5, 6, 1)
    np.testing.assert_array_equal(jax.vmap(jax.vmap(batching.lanes(kernel, 16)))(values), 2 * values)
    assert widths[-1] == 16


def test_a_second_call_compiles_nothing(quick_compiling, compilations):
    def calls(seed):
        rng, key = np.random.default_rng(seed), jax.random.key(seed)
        y, g = rng.normal(size=(3, 30)), rng.normal(size=4)
        kalman.smooth(y, g, rng.random(33), rng.random())
        gibbs.sample(key, y, jbg.Params(g, rng.random(), 1.0, 0.0, 0.5), 5)
        hybrid.fit(key, y, 4)
        mixture.mgml(y)

    calls(0)
    assert compilations
    compilations.clear()
    calls(1)
    assert not compilations


@pytest.mark.parametrize("shape", [(13, 20), (13, 160), (0, 160), (3100,)])
def test_float32_stays_float32_while_x64_is_on(x64, shape):
    key, g = jax.random.key(0), np.ones(13)
    params = jbg.Params(g, 0.1, 1.0, 0.0, 0.1)

    def calls(y):
        estimates = [mixture.mgml(y), mixture.corrected_mgml(y), mixture.gl(y), mixture.ml(y)]
        draws = [gibbs.sample(key, y, params, 4, sampler) for sampler in ("collapsed", "joint")]
        slope = jax.grad(lambda y: kalman.log_likelihood(y, g, 1.0, 0.1).sum())(y)
        return estimates, draws, slope, kalman.smooth(y, g, 1.0, 0.1)

    leaves = jax.tree.leaves(jax.eval_shape(calls, np.ones(shape, np.float32)))
    assert {leaf.dtype.name for leaf in leaves} == {"float32", "int32", "bool"}


def test_leading_axes_broadcast_in_data_and_parameters():
    found = kalman.smooth(np.ones((2, 1, 9)), np.ones((3, 4)), 1.0, np.ones((5, 1, 1)))
    chex.assert_shape(found.mean, (5, 2, 3, 12))
    chex.assert_shape(found.lag_covariance, (5, 2, 3, 12, 4))


def test_import_is_lazy_and_changes_nothing():
    python("""
import sys, jbg, jbg.cli, jbg.io
assert "jax" not in sys.modules
import jax
before = dict(jax.config.values)
for name in jbg.__all__:
    getattr(jbg, name)
assert before == dict(jax.config.values)
jbg.use_all_cores()  # raises if any array has been made
""")


@pytest.mark.long
def test_several_cores_give_one_core_s_results(tmp_path):
    code = """
import jax, numpy as np, jbg
jax.config.update("jax_num_cpu_devices", {})
from jbg.inference import gibbs, kalman
y, g = np.random.default_rng(0).normal(size=(7, 20)), np.array([1.0, 0.5])
likelihood = lambda y: kalman.log_likelihood(y, g, 1.0, 0.5)
found = [
    likelihood(y), jax.jit(jax.vmap(likelihood))(y), jax.grad(lambda y: likelihood(y).sum())(y),
    gibbs.sample(jax.random.key(0), y, jbg.Params(g, 0.1, 1.0, 0.0, 0.5), 5, "joint").mean,
    jax.jit(jax.grad(lambda y: kalman.smooth(y, g, 1.0, 0.5).mean.sum()))(y),
    likelihood(jax.device_put(y, jax.devices()[0])),
]
np.save({!r}, np.concatenate([np.ravel(part) for part in found]))
"""
    for count in (1, 3):
        python(code.format(count, str(tmp_path / f"{count}.npy")))
    np.testing.assert_allclose(np.load(tmp_path / "3.npy"), np.load(tmp_path / "1.npy"), rtol=1e-5, atol=1e-6)


@pytest.mark.long
def test_every_estimator_takes_sharded_input_under_strict_promotion():
    python(f"""
import sys, jax
sys.path.insert(0, {str(Path(__file__).parents[2])!r})
jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_numpy_dtype_promotion", "strict")
from tests.backend import sharded
computed = ["criteria", "simulate", "kalman", "study", "deconvolve"]
# The two others that run the chain reach it as `deconvolve` does.
sharded.check(computed, lower_only=sorted(set(sharded.CALLS) - set(computed) - set(["learn_wavelet", "posterior"])))
""")


def test_use_all_cores_says_when_it_is_too_late(monkeypatch):
    jnp.ones(1)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(5), raising=False)
    with pytest.raises(RuntimeError, match="before JAX's first computation"):
        jbg.use_all_cores()
