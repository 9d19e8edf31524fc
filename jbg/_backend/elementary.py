"""Functions as plain arithmetic, where XLA's own is slow on a CPU: its float64 logarithm is not even vectorised."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

_STIRLING = [1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188]
_GAMMA_SHIFT = 8  # From here on the series is right to 1e-12.


def bits_of(values: Array) -> Array:
    """Floats as signed integers. Those that are not negative keep their order."""
    return lax.bitcast_convert_type(values, np.dtype(f"int{8 * values.dtype.itemsize}"))


def _polynomial(coefficients: list[float], x: Array) -> Array:
    """Horner's rule, with the constant term first."""
    value = jnp.full_like(x, coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        value = value * x + coefficient
    return value


@jax.custom_jvp
@jax.jit
def log(values: Array) -> Array:
    """The logarithm of positive finite numbers, to a few roundings. For others it is finite, and wrong."""
    info = jnp.finfo(values.dtype)
    root_half = np.array(0.5**0.5, info.dtype).view(f"int{info.bits}")
    shifted = bits_of(values) - root_half
    mantissa = lax.bitcast_convert_type((shifted & (1 << info.nmant) - 1) + root_half, info.dtype)
    exponent = (shifted >> info.nmant).astype(jnp.int32).astype(info.dtype)
    # ln m = 2 artanh((m − 1) / (m + 1)), and with m between √½ and √2 that series is short.
    ratio = (mantissa - 1) / (mantissa + 1)
    series = _polynomial([2 / (2 * k + 1) for k in range(5 if info.bits == 32 else 10)], ratio * ratio)
    return exponent * math.log(2) + ratio * series


log.defjvps(lambda tangent, _, values: tangent / values)


def log_near_one(values: Array, less_one: Array) -> Array:
    """The logarithm of `values`, using `less_one` = values − 1 to restore what rounding took from them."""
    return log(values) + jnp.where(values > 0.5, (less_one - (values - 1)) / values, 0)


def log_gamma(values: Array) -> Array:
    """For positive numbers, by Stirling's series. Newer JAX calls a library for its own, which a kernel cannot."""
    large = values + _GAMMA_SHIFT
    series = _polynomial(_STIRLING, 1 / large**2) / large
    stirling = (large - 0.5) * jnp.log(large) - large + math.log(math.tau) / 2 + series
    return stirling - sum(jnp.log(values + step) for step in range(_GAMMA_SHIFT))
