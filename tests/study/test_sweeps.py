import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jbg
from jbg import study

KEY = jax.random.key(7)


def normal(key, scale=1.0):
    return {"x": scale * jax.random.normal(key, (2,)), "standard_errors": {"x": jnp.full(2, scale)}}


def test_only_sizes_cost_a_compilation_and_every_cell_is_what_it_is_alone(compilations):
    def replicate(key, scale, exponent, n):
        return scale * 10**-exponent * jax.random.normal(key, (n,))

    study.run(normal, KEY, 2)
    compilations.clear()
    summaries = study.sweep(
        replicate, KEY, 3, {"scale": np.linspace(1, 2, 3), "exponent": [1, 2], "n": [2, 5]}, keep=True
    )
    assert len(compilations) == 2
    for summary in summaries:
        alone = replicate(jax.random.fold_in(KEY, 2), **summary.record["settings"])
        np.testing.assert_allclose(summary.results[2], alone, rtol=1e-6)


@pytest.mark.parametrize(
    ("replicate", "levels"),
    [
        (lambda key, x: jax.random.normal(key) * (2.0 if x > 1 else 3.0), [0.5, 1.5]),
        (lambda key, x: jax.random.normal(key) * float(np.log(x)), [0.5, 1.5]),
        (lambda key, x: jax.random.normal(jax.random.fold_in(key, 100_000_007 * x + 1)), [1, 2]),
        (lambda key, x: jax.random.normal(key) * (1_000_003 * x * x % 7), [11, 12]),
        (lambda key, x: jnp.full((), x), [1, 2]),
        (lambda key, x: jax.random.normal(key) * (x / 1e-60 / 1e-60 * 1e-60), [1e-60, 2e-60]),
    ],
)
def test_a_setting_that_must_be_a_plain_number_stays_one(replicate, levels):
    for summary, x in zip(study.sweep(replicate, KEY, 1, {"x": levels}, keep=True), levels, strict=True):
        np.testing.assert_allclose(summary.results[0], replicate(jax.random.fold_in(KEY, 0), x), rtol=1e-6, strict=True)


def test_a_level_can_be_added_and_the_others_are_not_touched(tmp_path):
    study.sweep(normal, KEY, 10, {"scale": [1.0, 3.0]}, checkpoint=tmp_path, keep=True)
    before = {path: path.stat().st_mtime_ns for path in tmp_path.iterdir()}
    found = study.sweep(normal, KEY, 10, {"scale": [2.0, 3.0, 1.0]}, checkpoint=tmp_path, keep=True)
    assert before.items() < {path: path.stat().st_mtime_ns for path in tmp_path.iterdir()}.items()
    np.testing.assert_allclose(found[0].results["x"], 2 * found[2].results["x"], rtol=1e-6)


def test_a_sweep_of_format_1_continues_in_its_own_files_with_every_measure(tmp_path):
    folder = shutil.copytree(Path(__file__).with_name("sweep_by_0.2.0"), tmp_path / "old")
    assert study.load(folder / "1.npz").record["format"] == 1
    grid = {"scale": [0.5, 2.0]}
    with pytest.raises(ValueError, match="another function"):
        study.sweep(
            lambda key, scale: normal(key, 1.01 * scale), KEY, 160_000, {"scale": [2.0]}, None, folder, truth={"x": 0}
        )
    found, fresh = (study.sweep(normal, KEY, 160_000, grid, None, where, truth={"x": 0}) for where in (folder, None))
    np.testing.assert_allclose(*(study.table(one)[["value", "error", "count"]] for one in (found, fresh)), atol=1e-9)
    assert study.load(folder / "1.npz").record["done"] == 160_000


@pytest.mark.parametrize("impl", ["rbg", "unsafe_rbg"])
def test_other_generators_do_not_depend_on_the_chunks_or_the_batch(impl):
    key = jax.random.key(0, impl=impl)
    params = jbg.Params([1.0], 0.5, 1.0, 0.0, 1.0)

    def replicate(key):
        return jax.random.normal(key, (3,)) + jbg.simulate(key, params, 3).trace

    alone = jax.random.fold_in(key, 4)
    for chunk_size in (2, 5):
        np.testing.assert_allclose(study.run(replicate, key, 5, chunk_size)[4], replicate(alone), atol=1e-6)
    batch = jbg.simulate(key, params._replace(rate=np.full(5, 0.5)), 3)
    np.testing.assert_allclose(batch.trace[4], jbg.simulate(alone, params, 3).trace, atol=1e-6)
