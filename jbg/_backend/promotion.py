"""jbg's arithmetic is written for JAX's standard promotion of ranks and types, whatever its user has chosen."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import jax

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def standard_promotion(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """For a public function, and for a rule that JAX traces after that function has returned."""

    @functools.wraps(function)
    def promoted(*args: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
            return function(*args, **keywords)

    return promoted
