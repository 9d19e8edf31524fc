"""Random numbers as plain elementwise arithmetic, so that XLA vectorises them into the code that uses them.

The generator is Threefry-2x32 with 20 rounds (Salmon, Moraes, Dror and Shaw, 2011), the same one as
JAX's, whose own CPU version is a loop over whole arrays and takes half as long again.
"""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jbg._backend.compiling import single_kernel
from jbg._backend.devices import VECTOR

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_GROUPS = 5  # of four rounds
Pair = tuple[Array, Array]
Shapes = dict[str, tuple[int, ...]]
_PARITY = np.uint32(0x1BD11BDA)


def seed_of(key: Array) -> Array:
    """The two words that name a key's stream, on a new first axis."""
    return jnp.moveaxis(jax.random.key_data(key)[..., -2:], -1, 0)


def words(seed: Array, step: Array | int, index: Array) -> Pair:
    """Two random 32-bit words for each pair of counters."""
    keys, pair = _keyed(seed, step, index)
    for group in range(1, _GROUPS + 1):
        for bits in _ROTATIONS[(group - 1) % 2]:
            pair = _round(pair, np.uint32(bits))
        pair = pair[0] + keys[group % 3], pair[1] + keys[(group + 1) % 3] + np.uint32(group)
    return pair


def _looped_words(seed: Array, step: Array | int, index: Array) -> Array:
    """`words` for one pair of counters. As a loop it leaves XLA far less to compile."""
    keys, pair = _keyed(seed, step, index)
    ring = jnp.stack([*keys, keys[0]])

    def advance(pair: Array, turn: tuple[Array, Array]) -> tuple[Array, None]:
        bits, group = turn
        key = lax.dynamic_slice_in_dim(ring, lax.rem(group, np.uint32(3)), 2) + group * np.arange(2, dtype=np.uint32)
        return jnp.stack(_round((pair[0], pair[1]), bits)) + jnp.where(group > 0, key, 0), None

    rotations = np.resize(np.array(_ROTATIONS, np.uint32), 4 * _GROUPS)
    ends_group = np.outer(np.arange(1, _GROUPS + 1), [0, 0, 0, 1]).astype(np.uint32)
    return lax.scan(advance, jnp.stack(pair), (jnp.asarray(rotations), jnp.asarray(ends_group.ravel())))[0]


def _keyed(seed: Array, step: Array | int, index: Array) -> tuple[tuple[Array, ...], Pair]:
    keys = (seed[0], seed[1], seed[0] ^ seed[1] ^ _PARITY)
    return keys, (jnp.asarray(step).astype(jnp.uint32) + keys[0], index.astype(jnp.uint32) + keys[1])


def _round(pair: Pair, bits: Any) -> Pair:
    left = pair[0] + pair[1]
    return left, ((pair[1] << bits) | (pair[1] >> (32 - bits))) ^ left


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


def uniforms(seed: Array, step: Array | int, size: int) -> Array:
    """Two rows of independent uniforms, in float32."""
    pairs = single_kernel(partial(_pairs, size))(seed, step)
    return jnp.stack([pairs.real, pairs.imag])


def named_draws(
    seed: Array, step: Array | int, uniforms: Shapes, normals: Shapes, dtype: DTypeLike
) -> dict[str, Array]:
    """An independent array of each name and shape, from one call of the generator."""
    size = max(sum(map(math.prod, shapes.values())) for shapes in (uniforms, normals))
    named = {}
    for shapes, pool in zip((uniforms, normals), draws(seed, step, (size + -size % VECTOR,), dtype), strict=True):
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
    return single_kernel(_looped_words)(seed, number, jnp.uint32(0xFFFFFFFF))


def uniform_at(seed: Array, step: Array | int, index: Array) -> Array:
    """One uniform of a stream, without those before it."""
    return _open_unit(single_kernel(_looped_words)(seed, step, index)[0])
