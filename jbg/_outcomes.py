"""Statuses as arrays, inside compiled code."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jbg.status import failed


def first_status(*cases: tuple[Any, Any]) -> Array:
    """The status of the first (condition, status) pair that holds, or 0."""
    status = jnp.zeros((), jnp.int32)
    for condition, value in reversed(cases):
        status = jnp.where(condition, jnp.asarray(value, jnp.int32), status)
    return status


def with_status(status: Array, *numbers: Any) -> tuple:
    """The fields of a result: the numbers, as NaN where the status is a failure, and then the status."""
    return (*jax.tree.map(lambda leaf: jnp.where(failed(status), jnp.nan, leaf), numbers), status)
