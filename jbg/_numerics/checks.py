"""Turn what users pass into arrays, and name the argument when it is wrong."""

from collections.abc import Collection
from numbers import Integral, Real
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jbg._backend import derivatives
from jbg._backend.devices import cores, untyped


def real_array(name: str, value: Any, rank: int = 0) -> Any:
    """`value` as a NumPy or JAX array of real numbers whose last `rank` axes are not empty."""
    if _is_pinned(value):
        value = np.asarray(value)
    if not isinstance(value, Array):
        try:
            traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value))
            value = jnp.asarray(value) if traced else _stacked(value)
        except (TypeError, ValueError) as error:
            raise ValueError(f"{name} must be a rectangular array of real numbers") from error
    if not any(jnp.issubdtype(value.dtype, kind) for kind in (jnp.floating, jnp.integer, jnp.bool_)):
        raise ValueError(f"{name} must hold real numbers, not {value.dtype}")
    if value.ndim < rank or 0 in value.shape[value.ndim - rank :]:
        raise ValueError(f"{name} needs a last axis with at least one entry, but has shape {value.shape}")
    if not np.dtype(value.dtype).isnative:
        value = value.astype(value.dtype.newbyteorder())
    if isinstance(value, np.ma.MaskedArray):
        value = np.ma.filled(value.astype(np.result_type(value.dtype, np.float32)), np.nan)
    return untyped(value) if isinstance(value, Array) else value


def _stacked(value: Any) -> np.ndarray:
    """An array that keeps the masks of any masked arrays in a nested list."""
    nested = isinstance(value, list | tuple) and value and isinstance(value[0], list | tuple | np.ndarray)
    parts = [_stacked(part) for part in value] if nested else []
    return np.ma.stack(parts) if any(map(np.ma.isMaskedArray, parts)) else np.asanyarray(parts or value)


def _is_pinned(value: Any) -> bool:
    """An array placed on one CPU device cannot be spread over the others from inside `jit`."""
    concrete = isinstance(value, Array) and not isinstance(value, jax.core.Tracer)
    return concrete and value.committed and len(value.devices()) < len(cores())


def floats(name: str, value: Any, rank: int = 0, like: Array | None = None) -> Array:
    """`value` as floats: of the type of `like`, or else its own as JAX canonicalises it."""
    value = real_array(name, value, rank)
    return jnp.asarray(value, float_type(value) if like is None else like.dtype)


def float_type(array: Any) -> np.dtype:
    """The precision in which an array is worked on: at least float32."""
    own = jnp.promote_types(array.dtype, jnp.float32) if jnp.issubdtype(array.dtype, jnp.floating) else float
    return jax.dtypes.canonicalize_dtype(own)


def length(name: str, value: Array, expected: int, each: str) -> None:
    """Require one entry for `each` on the last axis."""
    if value.shape[-1:] != (expected,):
        raise ValueError(f"{name} must have one entry a {each}, {expected} in all, but has shape {value.shape}")


def whole(name: str, value: Any, least: int = 1, most: int | None = None) -> int:
    """`value` as an int within its range."""
    if isinstance(value, np.ndarray) and value.ndim == 0:
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise ValueError(f"{name} must be a whole number, not {value!r}")
    number = int(value)
    if number < least or (most is not None and number > most):
        span = f"at least {least}" if most is None else f"from {least} to {most:,}"
        raise ValueError(f"{name} must be {span}, not {number:,}")
    return number


def choice(name: str, value: Any, options: Collection[Any]) -> None:
    """Require one of `options`."""
    if value not in list(options):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, options))}, not {value!r}")


def keys(key: Any) -> Array:
    """A typed key, or an array of them; raw `PRNGKey` words are accepted too."""
    if isinstance(key, Array) and jnp.issubdtype(key.dtype, jax.dtypes.prng_key):
        return untyped(key)
    if getattr(key, "dtype", None) == np.uint32 and key.shape[-1:] == (2,):
        return untyped(jax.random.wrap_key_data(key))
    raise ValueError(f"key must be a JAX key, such as jax.random.key(0), not {type(key).__name__}")


def not_differentiated(name: str, *arguments: Any) -> Any:
    """A sampler's arguments, such that differentiating it is an error."""
    reason = (
        f"{name} cannot be differentiated: its draws are discrete, so its derivative would miss how the chance of each "
        "spike changes. jbg.inference.ep.posterior gives a posterior and an evidence that can be"
    )
    return derivatives.refused(reason, arguments)


def positive(name: str, value: Any) -> float:
    """`value` as a float that is finite and above 0."""
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < np.inf:
        raise ValueError(f"{name} must be a positive number, not {value!r}")
    return float(value)
