import json
import os
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jbg import Status, mixture, study

KEY = jax.random.key(7)
TRUTH = mixture.Params(0.1, 100.0, 1.0)


def normal(key, scale=1.0):
    return {"x": scale * jax.random.normal(key, (2,)), "bits": jax.random.bits(key)}


def mgml(key, n):
    found = mixture.mgml(mixture.sample(key, TRUTH, n))
    return found._replace(spikes=None, threshold=None)


@pytest.mark.parametrize("chunk_size", [None, 1, 7, 1000])
def test_replicate_i_gets_the_key_folded_with_i(chunk_size):
    found = study.run(normal, KEY, 23, chunk_size)
    for i in (0, 8, 22):
        chex.assert_trees_all_close(jax.tree.map(lambda leaf, i=i: leaf[i], found), normal(jax.random.fold_in(KEY, i)))
    assert (study.run(lambda key: key, KEY, 23, chunk_size)[5] == jax.random.fold_in(KEY, 5)).all()


def test_it_traces_once_and_compiles_once(compilations):
    study.run(normal, KEY, 2)
    compilations.clear()
    study.run(chex.assert_max_traces(lambda key: normal(key, 2.0), n=1), KEY, 103, 10)
    assert len(compilations) == 1


def test_a_changed_global_is_seen_and_an_unchanged_study_compiles_nothing(tmp_path, compilations):
    scales = [1.0]

    def replicate(key):
        return normal(key, scales[0])["x"]

    first = study.run(replicate, KEY, 5, checkpoint=tmp_path / "c.npz")
    compilations.clear()
    np.testing.assert_array_equal(study.run(replicate, KEY, 5), first)
    assert not compilations
    scales[0] = 2.0
    np.testing.assert_array_equal(study.run(replicate, KEY, 5), 2 * first)
    with pytest.raises(ValueError, match="another function"):
        study.run(replicate, KEY, 9, checkpoint=tmp_path / "c.npz")


def test_streamed_summaries_equal_those_of_the_stack_without_failures():
    def replicate(key):
        x = 1e3 + jax.random.normal(key)
        status = jnp.where(x > 1001, Status.NO_ESTIMATE, jnp.where(x < 999, Status.BOUNDARY, 0))
        return {"fragile": {"x": jnp.where(x > 1001, jnp.nan, x), "status": status}, "sturdy": {"x": x}}

    every = study.run(replicate, KEY, 500)["sturdy"]["x"].astype(float)
    found = study.summarize(replicate, KEY, 500, 37, truth={"x": 1e3})
    for name, x in [("sturdy.x", every), ("fragile.x", every[every <= 1001])]:
        errors = [values.std(ddof=1) / len(x) ** 0.5 for values in (x, (x - 1e3) ** 2)]
        expected = (len(x), x.mean(), errors[0], x.mean() - 1e3, np.mean((x - 1e3) ** 2), errors[1])
        np.testing.assert_allclose(found.statistics[name], expected, rtol=1e-9)
    counts = {Status.BOUNDARY: np.sum(every < 999), Status.NO_ESTIMATE: np.sum(every > 1001)}
    assert found.statuses["fragile.status"] == counts | {Status.OK: 500 - sum(counts.values())}
    assert {"key", "settings", "versions", "device"} <= set(json.loads(json.dumps(found.record)))


def test_mgml_matches_an_independent_monte_carlo_study():
    # N: the mean and the MSE of the rate, then the mean of noise_var, each with its standard error.
    reference = {
        5: [(0.1872, 0.0019), (0.0781, 0.0011), (1.071, 0.024)],
        20: [(0.1316, 0.0015), (0.0440, 0.0011), (0.993, 0.004)],
        70: [(0.0786, 0.0004), (0.0037, 0.0003), (1.055, 0.002)],
    }
    for summary in study.sweep(mgml, KEY, 40_000, {"n": reference}, truth=TRUTH):
        rate, noise_var = summary.statistics["params.rate"], summary.statistics["params.noise_var"]
        ours = [(rate.mean, rate.mean_error), (rate.mse, rate.mse_error), (noise_var.mean, noise_var.mean_error)]
        for (value, error), (expected, their_error) in zip(
            ours, reference[summary.record["settings"]["n"]], strict=True
        ):
            assert abs(value - expected) < 3.5 * np.hypot(error, their_error)


def test_a_checkpoint_extends_and_can_be_read_alone(tmp_path):
    path = tmp_path / "deep" / "study.ckpt"
    study.run(normal, KEY, 10, 4, path)
    for replicates in (30, 5):
        chex.assert_trees_all_equal(study.run(normal, KEY, replicates, 9, path), study.run(normal, KEY, replicates))
    record, arrays = study.load(path)
    assert (record["format"], record["done"], arrays["x"].shape) == (2, 30, (30, 2))
    study.summarize(normal, KEY, 10, 4, tmp_path)
    resumed, whole = (study.summarize(normal, KEY, 30, 4, where).statistics["x"] for where in (tmp_path, None))
    np.testing.assert_allclose(resumed[:3], whole[:3])


def test_format_1_still_opens():
    record, arrays = study.load(Path(__file__).with_name("format_1.npz"))
    assert record["settings"] == {"scale": 2.0}
    chex.assert_trees_all_close(arrays, study.run(normal, KEY, 3, settings={"scale": 2.0}), rtol=1e-6)


@pytest.mark.parametrize("how", [study.run, study.summarize])
def test_a_study_of_an_earlier_release_continues_only_if_it_replays(how, tmp_path):
    path = Path(shutil.copy(Path(__file__).with_name(f"{how.__name__}_by_0.1.0.npz"), tmp_path))
    before = path.read_bytes()
    with pytest.raises(ValueError, match="another function.*0.1.0"):
        how(lambda key, n: mgml(key, n + 1), KEY, 50, checkpoint=path, settings={"n": 20})
    assert path.read_bytes() == before
    stored = study.load(path).arrays
    found, fresh = (how(mgml, KEY, 50, checkpoint=file, settings={"n": 20}) for file in (path, None))
    chex.assert_trees_all_close(found[0], fresh[0], rtol=1e-5)
    assert study.load(path).record["done"] == 50
    if how is study.run:
        for name, values in stored.items():
            np.testing.assert_array_equal(study.load(path).arrays[name][: len(values)], values)


def test_another_study_s_checkpoint_is_refused_and_left_intact(tmp_path):
    def rare(limits):
        limits = limits.copy()  # JAX remembers an array's precision
        return lambda key, scale: jnp.sum(jax.random.normal(key, (500,)) > limits) * scale

    path, limits = tmp_path / "c.npz", np.full(500, 7.0)
    study.run(rare(limits), KEY, 5, checkpoint=path, settings={"scale": 1})
    before = path.read_bytes()
    for name, function, key, scale, wide in [
        ("key", rare(limits), jax.random.key(8), 1, False),
        ("function", rare(np.r_[limits[:-1], 8]), KEY, 1, False),
        ("setting 'scale'", rare(limits), KEY, 2, False),
        ("precision", rare(limits), KEY, 1, True),
    ]:
        with jax.enable_x64(wide), pytest.raises(ValueError, match=f"another {name}"):
            study.run(function, key, 9, checkpoint=path, settings={"scale": scale})
    assert path.read_bytes() == before
    path.write_bytes(before[:100])
    with pytest.raises(ValueError, match="damaged"):
        study.run(normal, KEY, 5, checkpoint=path)


SCRIPT = """
import sys, jax, numpy as np
out, devices, replicates, checkpoint, *cluster = sys.argv[1:]
jax.config.update("jax_num_cpu_devices", int(devices))
if cluster:
    import functools
    from jaxlib import _jax
    # Gloo would listen on the host name's interface, and JAX has no option for that.
    _jax.make_gloo_tcp_collectives = functools.partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")
    address = "127.0.0.1:" + cluster[0]
    jax.distributed.initialize(
        address, 2, int(cluster[1]), coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
from jbg import mixture, study
def replicate(key):
    z = mixture.sample(key, mixture.Params(np.full(2, 0.1), 100.0, 1.0), 20)
    return jax.random.bits(key), mixture.mgml(z).params.noise_var
np.savez(out, *study.run(replicate, jax.random.key(0), int(replicates), 50, checkpoint or None))
"""


def start(*args):
    return subprocess.Popen([sys.executable, "-c", SCRIPT, *map(str, args)], env=os.environ | {"JAX_PLATFORMS": "cpu"})


def finish(*processes):
    try:
        assert [process.wait(200) for process in processes] == [0] * len(processes)
    finally:
        for process in processes:
            process.kill()


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    path = tmp_path_factory.mktemp("alone") / "out.npz"
    finish(start(path, 1, 200_000, ""))
    return dict(np.load(path))


def assert_same(path, alone):
    bits, noise_var = np.load(path).values()
    np.testing.assert_array_equal(bits, alone["arr_0"][: len(bits)])
    np.testing.assert_allclose(noise_var, alone["arr_1"][: len(bits)], rtol=1e-5)


def test_a_killed_study_resumes_on_other_devices_with_the_same_result(tmp_path, alone):
    checkpoint = tmp_path / "c.npz"
    process = start(tmp_path / "out.npz", 1, 200_000, checkpoint)
    while process.poll() is None and not checkpoint.exists():
        time.sleep(0.002)
    process.kill()
    process.wait()
    assert 0 < study.load(checkpoint).record["done"] < 200_000
    finish(start(tmp_path / "out.npz", 3, 200_000, checkpoint))
    assert_same(tmp_path / "out.npz", alone)


def test_two_processes_give_one_process_s_result(tmp_path, alone):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    finish(*(start(tmp_path / f"{rank}.npz", 1 + rank, 333, tmp_path / "c.npz", port, rank) for rank in (0, 1)))
    for rank in (0, 1):
        assert_same(tmp_path / f"{rank}.npz", alone)


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("replicates", lambda: study.run(normal, KEY, 0)),
        ("chunk_size", lambda: study.run(normal, KEY, 5, 2.5)),
        ("key", lambda: study.run(normal, jax.random.split(KEY), 5)),
        ("truth", lambda: study.summarize(normal, KEY, 5, truth={"y": 0})),
    ],
)
def test_bad_arguments_are_named(name, call):
    with pytest.raises(ValueError, match=name):
        call()
