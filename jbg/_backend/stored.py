"""Compiled programs on disk, found without tracing them. JAX's own cache has to trace first, which takes seconds."""

import contextlib
import functools
import gzip
import hashlib
import os
import pickle
import platform
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jaxlib
import numpy as np
from jax.experimental import serialize_executable

from jbg import _staging

_folders: list[Path] = []


def keep_in(folder: Path) -> None:
    """Loading a program runs what it holds, so nobody else may be able to write to the folder.

    Nothing is kept while JAX's own cache is on: a program that came from there loses its code when it is stored again.
    """
    _folders[:] = [] if jax.config.values["jax_compilation_cache_dir"] else [folder]


def entry_of(*identity: Any) -> Path | None:
    """Where the program is kept that these values fix, by their `repr`. None if programs are not kept."""
    if not _folders:
        return None
    return _folders[0] / f"jbg-{hashlib.sha256(repr((identity, _surroundings())).encode()).hexdigest()}-cache"


class Kept(NamedTuple):
    """The shapes of a program's results, which are known at once, and a function that loads it, which takes longer."""

    like: Any
    load: Callable[[], Any]


def find(entry: Path | None) -> Kept | None:
    """None if the program is missing or damaged."""
    if entry is None:
        return None
    try:
        like, serialised = pickle.loads(gzip.decompress(entry.read_bytes()))
    except OSError, EOFError, zlib.error, pickle.UnpicklingError:
        return None
    # JAX finds LAPACK when it first lowers a call of it. A loaded program would crash without that.
    jax.jit(jax.numpy.linalg.cholesky).lower(np.ones((1, 1)))
    host = {"backend": "cpu", "execution_devices": jax.local_devices(backend="cpu")[:1]}
    return Kept(like, functools.partial(serialize_executable.deserialize_and_load, *serialised, **host))


def save(entry: Path | None, program: Any) -> Any:
    if entry is not None:
        like = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), program.out_info)
        pickled = pickle.dumps((like, serialize_executable.serialize(program)))
        with contextlib.suppress(OSError), _staging.scratch_near(entry.parent) as scratch:
            (scratch / entry.name).write_bytes(gzip.compress(pickled, compresslevel=0))  # for its checksum
            _staging.replace(scratch / entry.name, entry)
    return program


@functools.cache
def _surroundings() -> tuple:
    """All else that a program depends on. Machines that share a home folder may differ in their instructions."""
    sources = hashlib.sha256(b"".join(map(Path.read_bytes, sorted(Path(__file__).parents[1].rglob("*.py")))))
    settings = sorted(pair for pair in os.environ.items() if pair[0].startswith(("JAX_", "XLA_")))
    return (
        sources.hexdigest(),
        jax.__version__,
        jaxlib.__version__,
        platform.node(),
        platform.python_version(),
        settings,
    )
