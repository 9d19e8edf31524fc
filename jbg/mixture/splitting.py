"""The best split of the squares into spikes and noise: the minimum of equation (6).

Samples are on the first axis and replicates on the last. XLA's own sort is slow on a CPU, so short
samples go through a sorting network, and long ones are not sorted at all.
"""

from functools import cache, partial

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jbg._backend import folding
from jbg._backend.compiling import single_kernel
from jbg._backend.devices import VECTOR
from jbg._backend.elementary import bits_of
from jbg._numerics import arrays
from jbg.mixture import bisection
from jbg.mixture.cuts import SHORT, Split, excess_of


def best_split(values: Array, least: int) -> Split:
    """The best of the splits with `least` to N − 1 spikes, for positive squares."""
    if len(values) <= SHORT:
        return _by_sorting(least, values)
    split, proven = single_kernel(partial(bisection.best_split, least))(values)
    return lax.cond(jnp.all(proven), lambda: split, lambda: arrays.select(proven, split, _by_sorting(least, values)))


def _by_sorting(least: int, values: Array) -> Split:
    size, descending = len(values), _sorted(values)
    whole_numbers = bits_of(values).dtype

    @single_kernel
    def excesses(above: Array, below: Array) -> Array:
        counts = lax.broadcasted_iota(whole_numbers, (size, 1), 0) + 1
        return jnp.where(counts < size, excess_of(size, counts, size - counts, above, below), jnp.inf)

    excess = excesses(*folding.running_sums(descending, short=len(descending) <= SHORT))
    lowest = folding.least(excess)
    row = folding.least(jnp.where(excess == lowest, lax.broadcasted_iota(whole_numbers, (size, 1), 0), size - 1))
    cutoff = jnp.take_along_axis(descending, row[None], 0, mode="promise_in_bounds")[0]
    some = (lowest < 0) if least == 0 else jnp.isfinite(lowest)
    return Split(jnp.where(some, row + 1, 0), jnp.where(some, cutoff, jnp.inf))


def _sorted(values: Array) -> Array:
    """Descending along the first axis."""
    size, width = values.shape
    if size == 1 or size > SHORT or width < VECTOR:
        # Squares order as their bits do, and XLA sorts integers faster.
        return lax.bitcast_convert_type(lax.sort(bits_of(values), 0, is_stable=False)[::-1], values.dtype)

    def layers(values: Array, network: Array) -> Array:
        for partners in network:
            other = values.at[partners].get(mode="promise_in_bounds", wrap_negative_indices=False)
            first = (jnp.arange(size) < partners)[:, None]
            values = jnp.where(first, folding.greater(values, other), folding.lesser(values, other))
        return values

    def there_and_back(values: Array, network: Array) -> tuple[Array, None]:
        # Layers cannot work in place, so two kernels a step spare XLA a copy.
        return single_kernel(layers)(single_kernel(layers)(values, network[0]), network[1]), None

    return lax.scan(there_and_back, values, jnp.asarray(_network(size).reshape(-1, 2, 2, size)))[0]


@cache
def _network(size: int) -> np.ndarray:
    """Batcher's bitonic network: for each layer, the row that each row is compared with."""
    rows = np.arange(size, dtype=np.int32)
    stages = range(1, (size - 1).bit_length() + 1)
    masks = [mask for stage in stages for mask in ((1 << stage) - 1, *(1 << bit for bit in range(stage - 2, -1, -1)))]
    masks += [0] * (-len(masks) % 4)  # The layers run four at a time.
    return np.array([np.where(rows ^ mask < size, rows ^ mask, rows) for mask in masks])
