from pathlib import Path

import jax
import pytest

SHARED = Path(__file__).parents[2] / "shared"


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield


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
