"""Random numbers as plain elementwise arithmetic, so that XLA vectorises them into the code that uses them.

The generator is Threefry-2x32 with 20 rounds (Salmon, Moraes, Dror and Shaw, 2011), the same one as
JAX's, whose own CPU version is a loop over whole arrays and takes half as long again.
"""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jbg._backend.compiling import single_kernel

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_LANES = 8
Shapes = dict[str, tuple[int, ...]]
_PARITY = np.uint32(0x1BD11BDA)


def seed_of(key: Array) -> Array:
    """The two words that name a key's stream, on a new first axis."""
    return jnp.moveaxis(jax.random.key_data(key)[..., -2:], -1, 0)


def words(seed: Array, step: Array | int, index: Array) -> tuple[Array, Array]:
    """Two random 32-bit words for each pair of counters."""
    schedule = (seed[0], seed[1], seed[0] ^ seed[1] ^ _PARITY)
    left = jnp.asarray(step).astype(jnp.uint32) + schedule[0]
    right = index.astype(jnp.uint32) + schedule[1]
    for group in range(1, 6):
        for bits in _ROTATIONS[(group - 1) % 2]:
            left = left + right
            right = ((right << bits) | (right >> (32 - bits))) ^ left
        left = left + schedule[group % 3]
        right = right + schedule[(group + 1) % 3] + np.uint32(group)
    return left, right


def draws(seed: Array, step: Array | int, shape: tuple[int, ...], dtype: DTypeLike) -> tuple[Array, Array]:
    """Independent uniform and standard normal arrays of `shape`, followed by the seed's own axes.

    Uniforms have 23 random bits, whatever the type, so normal draws end at 5.8 deviations.
    """
    size = math.prod(shape)
    pairs = single_kernel(partial(_pairs, size + size % 2))(seed, step)
    uniform = pairs.real
    normal = single_kernel(_box_muller)(*jnp.split(pairs.imag, 2))
    uniform, normal = (values[:size].reshape(shape + seed.shape[1:]).astype(dtype) for values in (uniform, normal))
    return uniform, normal


def named_draws(
    seed: Array, step: Array | int, uniforms: Shapes, normals: Shapes, dtype: DTypeLike
) -> dict[str, Array]:
    """An independent array of each name and shape, from one call of the generator."""
    size = max(sum(map(math.prod, shapes.values())) for shapes in (uniforms, normals))
    named = {}
    for shapes, pool in zip((uniforms, normals), draws(seed, step, (size + -size % _LANES,), dtype), strict=True):
        for name, shape in shapes.items():
            named[name] = pool[: math.prod(shape)].reshape(shape)
            pool = pool[math.prod(shape) :]
    return named


def _box_muller(first: Array, second: Array) -> Array:
    """Two normals from two uniforms. XLA's sine is not vectorised, so this is its series at a quarter of the angle."""
    angle = math.pi / 2 * (second - 0.5)
    sine = angle * sum((-angle * angle) ** k * (1 / math.factorial(2 * k + 1)) for k in range(5))
    radius = jnp.sqrt(-2 * jnp.log(first))
    half_cosine = 1 - 2 * sine * sine
    half_sine = 2 * sine * jnp.sqrt(1 - sine * sine)
    return jnp.concatenate([radius * 2 * half_sine * half_cosine, radius * (1 - 2 * half_sine * half_sine)])


def _pairs(size: int, seed: Array, step: Array) -> Array:
    """A loop has one output, so two uniforms travel as a complex number rather than being made twice."""
    index = lax.iota(jnp.uint32, size).reshape(size, *[1] * (seed.ndim - 1))
    return lax.complex(*map(_open_unit, words(seed, step, index)))


def _open_unit(word: Array) -> Array:
    return ((word >> 9).astype(jnp.int32).astype(jnp.float32) + 0.5) * 2.0**-23


def fold_in(seed: Array, number: Array | int) -> Array:
    """The seed of another stream, independent for each number."""
    return jnp.stack(words(seed, number, jnp.uint32(0xFFFFFFFF)))


def uniform_at(seed: Array, step: Array | int, index: Array) -> Array:
    """One uniform of a stream, without those before it."""
    return _open_unit(words(seed, step, index)[0])
