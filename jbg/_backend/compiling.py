"""Ask XLA's CPU back end to compile a function, loops and all, as one kernel.

By default each operation in a loop is a separate call of 50 ns or more, which is most of the time in a
recursion over small arrays. XLA joins tiny loops by itself, by marking them; this marks larger ones in
the same way. The mark changes speed, never results.
"""

import functools
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_batching import custom_vmap
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params

from jbg._backend.devices import on_cpu, on_host

# XLA hands reductions from this size on to a library, which a single kernel cannot call.
LIBRARY_SIZE = 4096
_NEEDS_LIBRARY = (
    "derivative",
    "scatter",
    "sort",
    "fft",
    "cholesky",
    "triangular_solve",
    "conv_general",
    "threefry",
    "random_",
)
# These take long over a program of many small loops, and do not make it any faster.
_IDLE_PASSES = (
    "cpu-parallel-task-assigner",
    "simplify-while-loops",
    "tree_reduction_rewriter",
    "while-loop-invariant-code-motion",
    "while-loop-trip-count-annotator",
)
_QUICK_OPTIONS = {
    "xla_cpu_use_fusion_emitters": False,  # The older emitters are quicker, where they still exist.
    "xla_backend_optimization_level": 1,
    "xla_cpu_enable_concurrency_optimized_scheduler": False,
    "xla_disable_hlo_passes": ",".join(_IDLE_PASSES),
}


def single_kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` as one kernel where that is possible. `vmap` and `grad` see the plain function.

    It may close over traced values.
    """
    plain = jax.jit(function)
    trace = jax.make_jaxpr(function, return_shape=True)

    def call(*args: Any) -> Any:
        if not (on_cpu() and _takes_the_mark()):
            return plain(*args)
        closed, like = trace(*args)
        results = _kernel_of(closed.jaxpr)([*closed.consts, *jax.tree.leaves(args)])
        return jax.tree.unflatten(jax.tree.structure(like), results)

    return call


@functools.lru_cache(512)
def _kernel_of(jaxpr: Jaxpr) -> Callable[[list], list]:
    """A kernel copies its results, so it gets only the arguments that it reads and the results that it makes."""
    names: list[Any] = [*jaxpr.constvars, *jaxpr.invars]
    operands = {id(operand) for equation in jaxpr.eqns for operand in equation.invars}
    places = {id(name): place for place, name in enumerate(names)}
    passed_on = [places.get(id(result)) for result in jaxpr.outvars]

    @jax.jit
    def compute(arguments: list) -> list:
        constants = len(jaxpr.constvars)
        results = jax.core.eval_jaxpr(jaxpr, arguments[:constants], *arguments[constants:])
        return [result if place is None else None for result, place in zip(results, passed_on, strict=True)]

    empty = any(name.aval.size == 0 for name in names)
    kernel = compute if empty or any(map(_needs_library, equations(jaxpr))) else _marked(compute)

    def call(arguments: list) -> list:
        read = [value if id(name) in operands else None for name, value in zip(names, arguments, strict=True)]
        pairs = zip(kernel(read), passed_on, strict=True)
        return [result if place is None else arguments[place] for result, place in pairs]

    return call


def _marked(plain: Callable[[list], list]) -> Callable[[list], list]:
    @jax.jit
    def kernel(arguments: list) -> Any:
        # XLA aborts on a marked call with an unused argument, so a bit of each is a result too.
        bits = [lax.slice(leaf, [0] * leaf.ndim, [1] * leaf.ndim) for leaf in jax.tree.leaves(arguments)]
        return lax.optimization_barrier((plain(arguments), bits))

    @custom_vmap
    def marked(arguments: list) -> list:
        # It would also fold a constant argument into the kernel, and so leave it unused.
        outputs = kernel(lax.optimization_barrier(arguments))
        return set_xla_metadata(outputs, xla_cpu_small_call="true", inlineable="false")[0]

    @marked.def_vmap
    def unmarked(size: int, is_batched: Any, arguments: list) -> tuple[Any, Any]:
        axes = jax.tree.map(lambda batched: 0 if batched else None, tuple(is_batched))
        out = jax.vmap(plain, axes, axis_size=size)(arguments)
        return out, jax.tree.map(lambda _: True, out)

    differentiable = jax.custom_jvp(marked)
    differentiable.defjvp(lambda primals, tangents: jax.jvp(plain, primals, tangents))
    return differentiable


def sum_needs_library(values: jax.Array) -> bool:
    """Whether a reduction of these values would keep a function from being one kernel."""
    return on_cpu() and values.size >= LIBRARY_SIZE


@functools.cache
def quick_options() -> dict[str, Any]:
    """Those of the settings that compile a large program sooner on a CPU which the installed XLA has."""
    if _computes(lambda values: values, _QUICK_OPTIONS):
        return _QUICK_OPTIONS
    return {name: value for name, value in _QUICK_OPTIONS.items() if _computes(lambda values: values, {name: value})}


@functools.cache
def _takes_the_mark() -> bool:
    """The mark is not a documented interface, so it is tried on a small loop first."""
    rotated = _marked(jax.jit(lambda values: [lax.fori_loop(0, 3, lambda _, x: jnp.roll(x, 1), values[0])]))
    return _computes(lambda values: rotated([values])[0], {})


def _computes(identity: Callable[[jax.Array], jax.Array], options: dict[str, Any]) -> bool:
    """Whether XLA compiles a function that should leave three numbers as they are, and it does."""
    values = np.arange(3, dtype=np.float32)

    def attempt() -> bool:
        try:
            with on_host(precise=False):
                return np.array_equal(jax.jit(identity).lower(values).compile(options)(values), values)
        except jax.errors.JaxRuntimeError:
            return False

    return outside_any_trace(attempt)


def outside_any_trace(function: Callable[[], Any]) -> Any:
    """The function's result, from a new thread. That is outside any mesh too."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function).result()


def equations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    for equation in jaxpr.eqns:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from equations(inner)


def _needs_library(equation: JaxprEqn) -> bool:
    name = equation.primitive.name
    operands: list[Any] = [operand.aval for operand in equation.invars]
    if name == "dot_general" and max(operand.ndim for operand in operands) > 1:
        return min(operand.ndim for operand in operands) > 1
    if name.startswith(("reduce", "dot_general")):
        return operands[0].size >= LIBRARY_SIZE
    return name.startswith(_NEEDS_LIBRARY)
