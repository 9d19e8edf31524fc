import jax.numpy as jnp
import numpy as np
import pytest

from jbg._backend import recursions
from tests.conftest import as_on

pytestmark = pytest.mark.inner


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize(("steps", "period"), [(2, 5), (23, 1), (23, 3), (24, 3), (40, 17), (1100, 3)])
def test_an_accelerator_s_turns_and_blocks_equal_a_plain_loop(steps, period, reverse):
    inputs = np.random.default_rng(steps).normal(size=(steps, 2)).astype(np.float32)
    first_slot = period - 1

    def step(carry, value):
        total, slot = carry
        total = total / 2 + (slot + 1) * value
        return (total, (slot + 1) % period), total

    def run(carry, inputs):
        return recursions.scan(step, carry, inputs, period, reverse)

    expected = np.zeros_like(inputs)
    carry = (np.ones(2), first_slot)
    for index in range(steps)[:: -1 if reverse else 1]:
        carry, expected[index] = step(carry, inputs[index])
    with as_on("gpu"):
        found = recursions.in_blocks(run, (jnp.ones(2), jnp.int32(first_slot)), jnp.asarray(inputs), period, reverse)
    np.testing.assert_allclose(found, expected, atol=1e-4)
