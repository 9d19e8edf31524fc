import jax.numpy as jnp
import numpy as np
import pytest

from jbg._backend import dispatch


def scaled_and_summed(scale, values):
    return scale * values, jnp.sum(values)


@pytest.mark.parametrize("length", [3, 9000, 70_000], ids=["a full call", "a few rows a call", "one row a call"])
def test_every_row_comes_back_in_its_place_whatever_the_batch(length):
    for size in (0, 1, 2, 9, 75):
        values = np.random.default_rng(size).integers(0, 100, (size, length), np.int32)
        scaled, sums = dispatch.heavy(scaled_and_summed, (3,))(values)
        np.testing.assert_array_equal(scaled, 3 * values)
        np.testing.assert_array_equal(sums, values.sum(1))
