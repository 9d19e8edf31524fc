"""The one place that decides how a batch runs.

A kernel says how to compute one chunk of replicates. `lanes` and `rows` turn it into a function
of a flat batch that bounds its memory and uses every core. `vmap` of that function merges the new axis
into the batch, so a user's `vmap` runs the same program as a batched call. Derivatives are batched in the same way.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_batching import custom_vmap
from jax.custom_derivatives import SymbolicZero

from jbg._backend import derivatives
from jbg._backend.compiling import single_kernel
from jbg._backend.devices import CPU_LANES, on_cpu, shard, spreading_mesh
from jbg._backend.entry import standard_promotion

Kernel = Callable[..., Any]

# Numbers that one chunk may hold at a time.
_CPU_BUDGET = 1 << 24
_ACCELERATOR_BUDGET = 1 << 29
# Bytes that the largest array of a study's chunk may take. On a CPU it should stay in the cache.
_CACHED_BYTES = 1 << 23
_CPU_BYTES = 1 << 26
_ACCELERATOR_BYTES = 1 << 29
_MOST_PADDING_BYTES = 1 << 24  # of copies that would only give every device a share of a few long traces
_THREEFRY = "threefry2x32"
_FEWEST_LANES = 12


def chunk_width(footprint: int, cpu_width: int) -> int:
    """Replicates a chunk, for a kernel that holds `footprint` numbers for each and likes `cpu_width`."""
    if on_cpu():
        width = min(cpu_width, _CPU_BUDGET // footprint)
        return width if width >= CPU_LANES else 1
    return max(1, _ACCELERATOR_BUDGET // footprint)


def fitting_share(largest: int) -> int:
    """Replicates a device, as a power of two, from the bytes of the largest array that one of them makes."""
    share = min(max(_CACHED_BYTES // largest, 64), _CPU_BYTES // largest) if on_cpu() else _ACCELERATOR_BYTES // largest
    return 1 << max(share, 1).bit_length() - 1


def lanes(kernel: Kernel, width: int, reverse: Kernel | None = None) -> Kernel:
    """Batch a kernel whose arrays have replicates on the last axis, where the CPU vectorises them.

    `reverse` is the same function in a form for reverse mode.
    """

    def run_chunk(kernel: Kernel, *args: Any) -> Any:
        out = kernel(*jax.tree.map(lambda leaf: _moved(leaf, 0, -1), args))
        return jax.tree.map(lambda leaf: _moved(leaf, -1, 0), out)

    forward, backward = (functools.partial(run_chunk, form) for form in (kernel, reverse or kernel))
    return _batched(forward, backward, width, whole=on_cpu())


def scalar_lanes(kernel: Kernel, width: int, gradient_width: int) -> Kernel:
    """`lanes` for a kernel that gives one number a replicate. Its gradient, too, runs in chunks and on every core."""

    @single_kernel
    def with_gradient(*args: Any) -> tuple[Array, Any]:
        value, pull_back = jax.vjp(kernel, *args)
        # A failed replicate has no slope, or it would spoil that of a parameter which it shares.
        slopes = pull_back(jnp.ones_like(value))
        return value, jax.tree.map(lambda slope: jnp.where(jnp.isfinite(value), slope, 0), slopes)

    @standard_promotion
    def jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
        value, gradient = lanes(with_gradient, gradient_width)(*primals)
        pairs = zip(jax.tree.leaves(gradient), jax.tree.leaves(tangents), strict=True)
        terms = (slope * tangent for slope, tangent in pairs if not isinstance(tangent, SymbolicZero))
        return value, sum((jnp.sum(term, range(1, term.ndim)) for term in terms), jnp.zeros_like(value))

    batched = jax.custom_jvp(lambda *args: lanes(kernel, width)(*args))
    batched.defjvp(jvp, symbolic_zeros=True)
    return batched


def rows(kernel: Kernel, width: int) -> Kernel:
    """Batch a kernel written for one replicate. At width 1 its loops keep their own trip counts."""

    def run_chunk(*args: Any) -> Any:
        if _batch_size(args) > 1:
            return jax.vmap(kernel)(*args)
        return jax.tree.map(lambda leaf: leaf[None], kernel(*jax.tree.map(lambda leaf: leaf[0], args)))

    return _batched(run_chunk, run_chunk, width, whole=False)


def each(function: Kernel, *args: Any) -> Any:
    """`function` on each entry of the first axis: in turn on a CPU, and all at once on an accelerator."""
    return lax.map(lambda entry: function(*entry), args) if on_cpu() else jax.vmap(function)(*args)


def broadcast_call(batched: Kernel, key: Array | None = None, /, **named: tuple[Any, Any]) -> Any:
    """Call a batched kernel on arguments whose leading axes broadcast.

    Each named argument is a pair: a pytree, and how many trailing axes of each leaf belong to one
    replicate. The kernel gets them in order, after one key a replicate if `key` is given.
    """
    args = tuple(value for value, _ in named.values())
    ranks = tuple(rank for _, rank in named.values())
    shape = batch_shape(key, **named)

    def flatten(leaf: Any, rank: int) -> Any:
        core = leaf.shape[leaf.ndim - rank :]
        xp = jnp if isinstance(leaf, Array) else np
        return xp.broadcast_to(leaf, shape + core).reshape(math.prod(shape), *core)

    flat = jax.tree.map(flatten, args, ranks)
    if key is not None:
        flat = (replicate_keys(key, shape).reshape(-1), *flat)
    return jax.tree.map(lambda leaf: leaf.reshape(shape + leaf.shape[1:]), batched(*flat))


def batch_shape(key: Array | None = None, /, **named: tuple[Any, Any]) -> tuple[int, ...]:
    """The broadcast leading axes of the arguments of `broadcast_call`."""
    shapes = {} if key is None else {"key": key.shape}
    for name, (value, ranks) in named.items():
        for (path, leaf), rank in zip(jax.tree.leaves_with_path(value), jax.tree.leaves(ranks), strict=True):
            shapes[name + jax.tree_util.keystr(path)] = leaf.shape[: leaf.ndim - rank]
    try:
        return np.broadcast_shapes(*shapes.values())
    except ValueError:
        listed = ", ".join(f"{name} has {shape}" for name, shape in shapes.items() if shape)
        raise ValueError(f"leading axes must broadcast, but {listed}") from None


def replicate_keys(key: Array, shape: tuple[int, ...]) -> Array:
    """One Threefry key a replicate: from `fold_in(key, i)` of a single key, or from the given keys."""
    if key.shape or not shape:
        keys = jnp.broadcast_to(key, shape)
    else:
        keys = fold_in_each(key, jnp.arange(math.prod(shape))).reshape(shape)
    if _is_threefry(keys):
        return keys
    return jax.random.wrap_key_data(jax.random.key_data(keys)[..., -2:], impl=_THREEFRY)


@jax.jit
def fold_in_each(key: Array, indices: Any) -> Array:
    return over_keys(key, functools.partial(jax.random.fold_in, key), indices)


def over_keys(key: Array, function: Kernel, values: Array) -> Any:
    """`vmap` of a function that uses keys like this one. There, other generators draw from the first key alone."""
    return jax.vmap(function)(values) if _is_threefry(key) else lax.map(function, values)


def _is_threefry(key: Array) -> bool:
    return jax.random.key_impl(key) == _THREEFRY


def _moved(leaf: Array, source: int, destination: int) -> Array:
    """A transpose is a kernel of its own. XLA would otherwise fuse it into its neighbours, and not vectorise them."""
    move = functools.partial(jnp.moveaxis, source=source, destination=destination)
    return move(leaf) if leaf.shape[source] in (1, leaf.size) else single_kernel(move)(leaf)


def _batched(run_chunk: Kernel, reverse: Kernel, width: int, whole: bool) -> Kernel:
    def call(*args: Any) -> Any:
        leaves, structure = jax.tree.flatten(args)
        forward, backward = (functools.partial(_on_leaves, form, structure) for form in (run_chunk, reverse))

        def derive(moving: list[bool]) -> derivatives.Derivatives:
            push, pull = derivatives.derivatives_of(forward, backward, moving)
            push = standard_promotion(push)
            pull = functools.partial(_only_used, pull)

            def pull_in_chunks(arguments: list, cotangents: list) -> list:
                narrower = min(width, chunk_width(_reverse_footprint(backward, arguments), width))
                return _batched(pull, pull, narrower, whole)(arguments, cotangents)

            return derivatives.Derivatives(_batched(push, push, width, whole), pull_in_chunks)

        return derivatives.with_derivatives(_merging(forward, width, whole), derive)(leaves)

    return call


@standard_promotion
def _on_leaves(run_chunk: Kernel, structure: Any, leaves: list) -> Any:
    return run_chunk(*jax.tree.unflatten(structure, leaves))


def _reverse_footprint(run_chunk: Kernel, leaves: list) -> int:
    """The numbers that reverse mode keeps for one replicate."""
    one = [jax.ShapeDtypeStruct((1, *leaf.shape[1:]), leaf.dtype) for leaf in leaves]
    kept = jax.eval_shape(lambda leaves: jax.vjp(run_chunk, leaves)[1], one)
    return 1 + sum(leaf.size for leaf in jax.tree.leaves(kept))


@standard_promotion
def _only_used(pull: Kernel, arguments: list, cotangents: list) -> list:
    """A replicate whose results are not used has no slope, even if it has failed."""
    used = functools.reduce(jnp.logical_or, (jnp.any(leaf != 0, range(1, leaf.ndim)) for leaf in cotangents))
    return [
        jnp.where(jnp.isfinite(slope) | jnp.expand_dims(used, range(1, slope.ndim)), slope, 0)
        for slope in pull(arguments, cotangents)
    ]


def _merging(run_chunk: Kernel, width: int, whole: bool) -> Kernel:
    """Run in chunks on every core, and under `vmap` merge the new axis into the batch."""
    spread = _in_whole_chunks if whole else _in_chunks

    @custom_vmap
    @jax.jit  # This holds the kernel's constants. A batched `cond` would batch them, which `custom_vmap` refuses.
    def run(*args: Any) -> Any:
        return _across_cores(lambda *share: spread(run_chunk, width, share), args)

    @run.def_vmap
    def merge_axis(size: int, is_batched: Any, *args: Any) -> tuple[Any, Any]:
        def merge(leaf: Array, batched: bool) -> Array:
            return lax.collapse(leaf if batched else jnp.broadcast_to(leaf, (size, *leaf.shape)), 0, 2)

        merged = jax.tree.map(merge, args, tuple(is_batched))
        inner = _batch_size(merged) // max(size, 1)
        out = jax.tree.map(lambda leaf: leaf.reshape(size, inner, *leaf.shape[1:]), run(*merged))
        return out, jax.tree.map(lambda _: True, out)

    return run


def _batch_size(args: Any) -> int:
    return jax.tree.leaves(args)[0].shape[0]


def _across_cores(run: Kernel, args: Any) -> Any:
    size = _batch_size(args)
    mesh = spreading_mesh(args)
    # Outside `shard`, arrays that name a mesh in their type would not mix with those that a kernel makes.
    if mesh is None or size < (1 if mesh.explicit_axes else 2):
        return run(*args)
    padding = -size % mesh.size
    replicate_bytes = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(args)) // size
    if padding > size and padding * replicate_bytes > _MOST_PADDING_BYTES and not mesh.explicit_axes:
        return run(*args)
    return _padded_to(size + padding, shard(run, mesh), args)


def _padded_to(padded: int, run: Kernel, args: Any) -> Any:
    """`run` on a longer batch, in which the last replicate repeats."""
    size = _batch_size(args)
    if padded == size:
        return run(*args)
    args = jax.tree.map(lambda leaf: leaf[np.minimum(np.arange(padded), size - 1)], args)
    return jax.tree.map(lambda leaf: leaf[:size], run(*args))


def _in_whole_chunks(run_chunk: Kernel, width: int, args: Any) -> Any:
    """XLA leaves a few lanes unvectorised, so a small batch is filled up, or taken one replicate at a time."""
    size = _batch_size(args)
    if size < _FEWEST_LANES:
        return _in_chunks(run_chunk, 1, args)
    return _padded_to(max(size, min(width, CPU_LANES)), lambda *args: _in_chunks(run_chunk, width, args), args)


def _in_chunks(run_chunk: Kernel, width: int, args: Any) -> Any:
    size = _batch_size(args)
    if 0 < size <= width:
        return run_chunk(*args)
    count = -(-size // width)
    if size and not on_cpu():  # There chunks are few and wide, so an overlap would be much of the work.
        width = -(-size // count)
    run_chunk = jax.jit(run_chunk)  # traced once, for the shapes and for the loop
    like = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct((width, *leaf.shape[1:]), leaf.dtype), args)
    out = jax.tree.map(lambda leaf: jnp.zeros((size, *leaf.shape[1:]), leaf.dtype), run_chunk.eval_shape(*like))

    def fill(index: Array, out: Any) -> Any:
        # The last chunk overlaps the one before, which needs neither padding nor a second compilation.
        start = jnp.minimum(index * width, size - width)
        chunk = jax.tree.map(lambda leaf: lax.dynamic_slice_in_dim(leaf, start, width), args)
        return jax.tree.map(lambda a, b: lax.dynamic_update_slice_in_dim(a, b, start, 0), out, run_chunk(*chunk))

    return lax.fori_loop(0, count, fill, out) if size else out
