"""The places of a mask's true entries, for loops whose length follows their number."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax


class Listing(NamedTuple):
    """The first `length` of `places` ascend. The rest mean nothing."""

    places: Array
    length: Array


def listing(mask: Array) -> Listing:
    """List a vector's true entries."""

    # A plain loop is quicker than a scatter, and can be part of a single kernel.
    def append(found: Listing, entry: tuple[Array, Array]) -> tuple[Listing, None]:
        place, present = entry
        places = lax.dynamic_update_index_in_dim(found.places, place, found.length, 0, allow_negative_indices=False)
        return Listing(places, found.length + present), None

    empty = Listing(jnp.zeros(len(mask), jnp.int32), jnp.int32(0))
    return lax.scan(append, empty, (lax.iota(jnp.int32, len(mask)), mask.astype(jnp.int32)))[0]
