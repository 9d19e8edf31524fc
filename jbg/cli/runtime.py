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
from jbg._backend import stored

_SAMPLES_A_CHUNK = {"cpu": 1 << 15}  # for each device
_SAMPLES_AN_ACCELERATOR_CHUNK = 1 << 23
_CACHE_BYTES = 1 << 30
_UNREADABLE = re.compile(r"Error reading persistent compilation cache entry for '(\w+)'")


@functools.cache
def start(deconvolves: bool) -> None:
    if jax.config.values["jax_num_cpu_devices"] < 1 and "host_platform_device_count" not in os.getenv("XLA_FLAGS", ""):
        with contextlib.suppress(RuntimeError):  # Called from a program that already computes, it keeps its devices.
            jbg.use_all_cores()
    jax.config.update("jax_enable_x64", True)
    # The cache holds machine code, so it is used only if nobody else can write to it.
    with contextlib.suppress(OSError):
        cache = platformdirs.user_cache_path("jbg")
        cache.mkdir(mode=0o700, parents=True, exist_ok=True)
        if os.name != "posix" or (cache.stat().st_uid == os.getuid() and not cache.stat().st_mode & 0o077):
            if deconvolves and jax.default_backend() == "cpu":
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
    """How many traces of this length keep every device busy, in little memory."""
    samples = _SAMPLES_A_CHUNK.get(jax.default_backend(), _SAMPLES_AN_ACCELERATOR_CHUNK)
    return jax.local_device_count() * max(samples // length, 1)


@jax.jit
def trace_keys(seed: int, numbers: np.ndarray) -> jax.Array:
    return jax.vmap(jax.random.fold_in, (None, 0))(jax.random.key(seed), numbers)


def padded_length(length: int) -> int:
    """One of a few lengths, so that traces of similar length share a compiled program."""
    step = 1 << max((length - 1).bit_length() - (1 if length <= 4096 else 2), 8)
    return -(-length // step) * step
