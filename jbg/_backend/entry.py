"""What holds inside jbg's functions, whatever its user has chosen."""

import functools
from collections.abc import Callable

import jax

from jbg._backend import devices


def public[**Arguments, Result](function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """It has JAX's standard promotion, and takes the form that suits the device where its arrays are."""
    promoted = standard_promotion(function)

    @functools.wraps(function)
    def placed(*args: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        with devices.beside((args, keywords)):
            return promoted(*args, **keywords)

    return placed


def standard_promotion[**Arguments, Result](function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """jbg's arithmetic is written for it. A rule that JAX traces after a public function has returned needs it too."""

    @functools.wraps(function)
    def promoted(*args: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
            return function(*args, **keywords)

    return promoted
