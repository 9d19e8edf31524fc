"""The places of a mask's true entries, for loops whose length follows their number."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

_BLOCK, _FEWEST_BLOCKS = 16, 8  # A long mask goes a block at a time, and passes over the empty ones.


class Listing(NamedTuple):
    """The first `length` of `places` ascend. The rest mean nothing."""

    places: Array
    length: Array


def listing(mask: Array) -> Listing:
    """List a vector's true entries. Plain loops are quicker than a scatter, and can be part of a single kernel."""
    empty = Listing(jnp.zeros(len(mask) + 1, jnp.int32), jnp.int32(0))
    marks = mask.astype(jnp.int32)
    if len(mask) < _FEWEST_BLOCKS * _BLOCK:
        found = _extended(empty, marks, first=jnp.int32(0), count=len(marks))
    else:
        blocks = jnp.pad(marks, (0, -len(marks) % _BLOCK)).reshape(-1, _BLOCK)
        firsts = _BLOCK * lax.iota(jnp.int32, len(blocks))
        found = lax.scan(_with_block, empty, (blocks, firsts))[0]
    return found._replace(places=found.places[:-1])


def _with_block(found: Listing, block: tuple[Array, Array]) -> tuple[Listing, None]:
    marks, first = block
    return _extended(found, marks, first, count=_BLOCK * jnp.max(marks)), None


def _extended(found: Listing, marks: Array, first: Array, count: Array | int) -> Listing:
    def append(index: Array, found: Listing) -> Listing:
        places = lax.dynamic_update_index_in_dim(
            found.places, first + index, found.length, 0, allow_negative_indices=False
        )
        present = lax.dynamic_index_in_dim(marks, index, keepdims=False, allow_negative_indices=False)
        return Listing(places, found.length + present)

    return lax.fori_loop(jnp.int32(0), jnp.int32(count), append, found)
