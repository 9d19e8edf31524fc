"""Ask XLA's CPU back end to compile a function, loops and all, as one kernel.

By default each operation in a loop is a separate call of 50 ns or more, which is most of the time in a
recursion over small arrays. XLA joins tiny loops by itself, by marking them; this marks larger ones in
the same way. The mark changes speed, never results.
"""

from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax import lax
from jax.custom_batching import custom_vmap
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params

from jbg._backend.devices import on_cpu

# The mark is not a documented interface, so it is used only on releases that pass our tests with it.
_TESTED_RELEASES = ((0, 10), (0, 12))

# XLA hands reductions from this size on to a library, which a single kernel cannot call.
LIBRARY_SIZE = 4096
_NEEDS_LIBRARY = ("scatter", "sort", "fft", "cholesky", "triangular_solve", "conv_general", "threefry", "random_")


def single_kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` as one kernel where that is possible. `vmap` and `grad` see the plain function.

    It must take every traced value as an argument.
    """
    plain = jax.jit(function)

    @custom_vmap
    def marked(*args: Any) -> Any:
        traced = plain.trace(*args)
        leaves = jax.tree.leaves(args)
        if any(map(_needs_library, equations(traced.jaxpr.jaxpr))) or any(leaf.size == 0 for leaf in leaves):
            return plain(*args)

        @jax.jit
        def kernel(*args: Any) -> Any:
            # XLA aborts on a marked call with an unused argument, so a bit of each is a result too.
            return lax.optimization_barrier(
                (plain(*args), [leaf[(slice(1),) * leaf.ndim] for leaf in jax.tree.leaves(args)])
            )

        # It would also fold a constant argument into the kernel, and so leave it unused.
        return set_xla_metadata(kernel(*lax.optimization_barrier(args)), xla_cpu_small_call="true", inlineable="false")[
            0
        ]

    @marked.def_vmap
    def unmarked(size: int, is_batched: Any, *args: Any) -> tuple[Any, Any]:
        axes = jax.tree.map(lambda batched: 0 if batched else None, tuple(is_batched))
        out = jax.vmap(plain, axes, axis_size=size)(*args)
        return out, jax.tree.map(lambda _: True, out)

    differentiable = jax.custom_jvp(marked)
    differentiable.defjvp(lambda primals, tangents: jax.jvp(plain, primals, tangents))
    return lambda *args: (differentiable if on_cpu() and jax.__version_info__[:2] in _TESTED_RELEASES else plain)(*args)


def sum_needs_library(values: jax.Array) -> bool:
    """Whether a reduction of these values would keep a function from being one kernel."""
    return on_cpu() and values.size >= LIBRARY_SIZE


def quick_options() -> dict[str, Any]:
    """Settings that compile a large program sooner on a CPU. JAX 0.10 still has XLA's older, quicker emitters."""
    if jax.__version_info__[:2] != (0, 10):
        return {}
    return {
        "xla_cpu_use_fusion_emitters": False,
        "xla_backend_optimization_level": 1,
        # These go over nested loops again and again, and gain nothing here.
        "xla_disable_hlo_passes": "while-loop-invariant-code-motion,simplify-while-loops",
    }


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
