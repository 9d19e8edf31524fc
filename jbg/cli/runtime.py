"""How the command sets JAX up: every core, float64, and a compilation cache private to the user."""

import contextlib
import functools
import itertools
import os
import re
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import platformdirs

import jbg
from jbg._backend import devices, stored

_SAMPLES_A_CORE = 1 << 15  # in a chunk
_FEWEST_ACCELERATOR_SAMPLES = 1 << 27  # The CPU does fewer in the time that a GPU takes to start and compile.
_CACHE_BYTES = 1 << 30
_UNREADABLE = re.compile(r"Error reading persistent compilation cache entry for '(\w+)'")


@functools.cache
def start(deconvolves: bool, samples: int = 0) -> None:
    """`deconvolve` always computes on the host, and other jobs do unless they have very many `samples`."""
    if (deconvolves or samples < _FEWEST_ACCELERATOR_SAMPLES) and not jax.config.values["jax_platforms"]:
        jax.config.update("jax_platforms", "cpu")
    if jax.config.values["jax_num_cpu_devices"] < 1 and "host_platform_device_count" not in os.getenv("XLA_FLAGS", ""):
        with contextlib.suppress(RuntimeError):  # Called from a program that already computes, it keeps its devices.
            jbg.use_all_cores()
    jax.config.update("jax_enable_x64", True)
    # The cache holds machine code, so it is used only if nobody else can write to it.
    with contextlib.suppress(OSError):
        cache = platformdirs.user_cache_path("jbg")
        cache.mkdir(mode=0o700, parents=True, exist_ok=True)
        if os.name != "posix" or (cache.stat().st_uid == os.getuid() and not cache.stat().st_mode & 0o077):
            if deconvolves:
                stored.keep_in(cache)
            else:
                _use_jax_cache(cache)
            _prune(cache)


def _use_jax_cache(cache: Path) -> None:
    jax.config.update("jax_compilation_cache_dir", str(cache))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.0)
    warnings.filterwarnings("always", _UNREADABLE.pattern)
    warnings.showwarning = functools.partial(_repairing, cache, warnings.showwarning)


def _repairing(cache: Path, show: Callable[..., None], message: Any, *args: Any) -> None:
    """JAX only warns of a damaged entry, and never replaces one. The warning names its function, but not its file."""
    if not (damaged := _UNREADABLE.match(str(message))):
        return show(message, *args)
    for entry in cache.glob(f"{damaged[1]}-*"):
        entry.unlink(missing_ok=True)
    return None


def _prune(cache: Path) -> None:
    """Keep the entries that were used last."""
    entries = sorted(cache.glob("*-cache"), key=lambda entry: -entry.stat().st_atime)
    for entry, total in zip(entries, itertools.accumulate(entry.stat().st_size for entry in entries), strict=True):
        if total > _CACHE_BYTES:
            entry.unlink(missing_ok=True)


def chunk_size(length: int) -> int:
    """How many traces of this length keep every core busy, in little memory."""
    return devices.host_cores() * max(_SAMPLES_A_CORE // length, 1)


@jax.jit
def trace_keys(seed: int, numbers: np.ndarray) -> jax.Array:
    return jax.vmap(jax.random.fold_in, (None, 0))(jax.random.key(seed), numbers)


def padded_length(length: int) -> int:
    """One of a few lengths, so that traces of similar length share a compiled program."""
    step = 1 << max((length - 1).bit_length() - (1 if length <= 4096 else 2), 8)
    return -(-length // step) * step
