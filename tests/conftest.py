from contextlib import contextmanager
from pathlib import Path

import jax
import pytest
from jax._src import compiler

from jbg._backend.compiling import quick_options
from jbg._backend.devices import on_cpu

SHARED = Path(__file__).parents[2] / "shared"


@pytest.fixture(scope="session", autouse=True)
def one_compilation_for_all_workers(tmp_path_factory, worker_id):
    folder = tmp_path_factory.getbasetemp()
    jax.config.update("jax_compilation_cache_dir", str((folder if worker_id == "master" else folder.parent) / "xla"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


@pytest.fixture(autouse=True)
def strict_promotion(request):
    """Public functions must work under JAX's strictest settings. Tests of the parts below them are marked `inner`."""
    inner = request.node.get_closest_marker("inner")
    with (
        jax.numpy_rank_promotion("allow" if inner else "raise"),
        jax.numpy_dtype_promotion("standard" if inner else "strict"),
    ):
        yield


def quick_jit(function, **options):
    """`jit` with the settings that `deconvolve` compiles itself with. Under XLA's own, its chain takes minutes."""
    return jax.jit(function, compiler_options=quick_options() if on_cpu() else None, **options)


@contextmanager
def as_on(backend):
    """jbg takes the path that it would on this back end, on whatever device is here."""
    jax.clear_caches()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jax, "default_backend", lambda: backend)
        assert on_cpu() == (backend == "cpu")
        yield
    jax.clear_caches()


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield


@pytest.fixture
def quick_compiling(monkeypatch):
    """No optimisation of machine code, where a test of small arrays would spend its time compiling."""
    quick = quick_options() | {"xla_backend_optimization_level": 0} if on_cpu() else {}
    usual = compiler.get_compile_options

    def options(*args, env_options_overrides=None, **keywords):
        return usual(*args, env_options_overrides=quick | (env_options_overrides or {}), **keywords)

    monkeypatch.setattr(compiler, "get_compile_options", options)


@pytest.fixture
def data():
    """The folder of real recordings, which is not part of the project."""
    if not (SHARED / "data").is_dir():
        pytest.skip("the real recordings in ../shared/data are not here")
    return SHARED / "data"


@pytest.fixture
def compilations():
    """A list that grows by one with each compilation."""
    seen = []

    def listen(event, *_, **__):
        if event.endswith("backend_compile_duration"):
            seen.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)
