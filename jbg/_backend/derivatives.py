"""Derivatives that are programs of their own, and derivatives that are refused."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

Function = Callable[..., Any]


class Derivatives(NamedTuple):
    """push(arguments, tangents) and pull(arguments, cotangents), on lists of arrays."""

    push: Function
    pull: Function


def derivatives_of(forward: Function, reverse: Function, moving: list[bool]) -> Derivatives:
    """Of a function of a list, given in a form for each mode: from its `moving` arguments to its floating results."""

    def restricted(function: Function, arguments: list) -> tuple[Function, list]:
        def of_moving(values: list) -> list:
            return _floating(function(_merged(moving, values, arguments)))

        return of_moving, _chosen(moving, arguments)

    def push(arguments: list, tangents: list) -> list:
        function, point = restricted(forward, arguments)
        return jax.jvp(function, (point,), (tangents,))[1]

    def pull(arguments: list, cotangents: list) -> list:
        return jax.vjp(*restricted(reverse, arguments))[1](cotangents)[0]

    return Derivatives(push, pull)


def with_derivatives(function: Function, derive: Callable[[list[bool]], Derivatives]) -> Function:
    """A function of a list of arrays, whose derivatives are derive(which of them move).

    JAX lets a function choose its forward or its reverse mode, but not both. Reverse mode keeps only the arguments.
    """
    differentiable = jax.custom_jvp(function)

    def jvp(primals: tuple[list], tangents: tuple[list]) -> tuple[Any, Any]:
        (arguments,), (tangents_in,) = primals, tangents
        moving = [not isinstance(tangent, SymbolicZero) and _is_floating(tangent) for tangent in tangents_in]
        results = differentiable(arguments)
        leaves, structure = jax.tree.flatten(results)
        blanks = [jnp.zeros_like(leaf) for leaf in _floating(leaves)]
        found = _linear.bind(
            *arguments,
            *_chosen(moving, tangents_in),
            *blanks,
            derivatives=derive(moving),
            counts=(len(arguments), sum(moving)),
        )
        none = [np.zeros(leaf.shape, jax.dtypes.float0) for leaf in leaves]
        return results, jax.tree.unflatten(structure, _merged([_is_floating(leaf) for leaf in leaves], found, none))

    differentiable.defjvp(jvp, symbolic_zeros=True)
    return differentiable


def refused(reason: str, arguments: Any) -> Any:
    """The arguments, such that differentiating with respect to any of them raises an error with this reason."""

    @jax.custom_jvp
    def guarded(value: jax.Array) -> jax.Array:
        return value

    @guarded.defjvp
    def refuse(*_: Any) -> Any:
        raise TypeError(f"{reason}. To hold its result constant, apply jax.lax.stop_gradient to its arguments")

    def guard(leaf: Any) -> Any:
        return guarded(leaf) if isinstance(leaf, jax.core.Tracer) and _is_floating(leaf) else leaf

    traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(arguments))
    return jax.tree.map(guard, arguments) if traced else arguments


def _is_floating(value: Any) -> bool:
    return jnp.issubdtype(value.dtype, jnp.floating)


def _floating(values: Any) -> list:
    return [leaf for leaf in jax.tree.leaves(values) if _is_floating(leaf)]


def _chosen(mask: list[bool], values: list) -> list:
    return [value for chosen, value in zip(mask, values, strict=True) if chosen]


def _merged(mask: list[bool], chosen: list, others: list) -> list:
    remaining = iter(chosen)
    return [next(remaining) if is_chosen else other for is_chosen, other in zip(mask, others, strict=True)]


# push(arguments, tangents), whose transpose is pull. Its last operands are blanks that give the results' types.
_linear = Primitive("derivative")
_linear.multiple_results = True


def _parts(operands: Any, counts: tuple[int, int]) -> tuple[list, list, list]:
    operands = list(operands)
    return operands[: counts[0]], operands[counts[0] : sum(counts)], operands[sum(counts) :]


def _push(*operands: Any, derivatives: Derivatives, counts: tuple[int, int]) -> list:
    arguments, tangents, _ = _parts(operands, counts)
    return derivatives.push(arguments, tangents)


def _pull(cotangents: list, *operands: Any, derivatives: Derivatives, counts: tuple[int, int]) -> list:
    arguments, tangents, blanks = _parts(operands, counts)
    pulled = derivatives.pull(arguments, [ad.instantiate_zeros(cotangent) for cotangent in cotangents])
    wanted = [
        slope if ad.is_undefined_primal(tangent) else None for slope, tangent in zip(pulled, tangents, strict=True)
    ]
    return [None] * len(arguments) + wanted + [None] * len(blanks)


def _push_jvp(operands: tuple, tangents: tuple, **params: Any) -> tuple[list, list]:
    moving = [not isinstance(tangent, ad.Zero) for tangent in tangents]

    def push(operands: list) -> list:
        return _push(*operands, **params)

    second = derivatives_of(push, push, moving).push(list(operands), _chosen(moving, list(tangents)))
    return _linear.bind(*operands, **params), second


def _push_batched(operands: tuple, axes: tuple, derivatives: Derivatives, counts: tuple[int, int]) -> tuple[list, list]:
    size = next(operand.shape[axis] for operand, axis in zip(operands, axes, strict=True) if axis is not None)
    leading = [
        jnp.broadcast_to(operand, (size, *operand.shape)) if axis is None else jnp.moveaxis(operand, axis, 0)
        for operand, axis in zip(operands, axes, strict=True)
    ]
    results = _linear.bind(*leading, derivatives=Derivatives(*map(jax.vmap, derivatives)), counts=counts)
    return results, [0] * len(results)


_linear.def_impl(_push)
_linear.def_abstract_eval(lambda *types, derivatives, counts: _parts(types, counts)[2])
mlir.register_lowering(_linear, mlir.lower_fun(_push, multiple_results=True))
ad.primitive_jvps[_linear] = _push_jvp
ad.primitive_transposes[_linear] = _pull
batching.primitive_batchers[_linear] = _push_batched
