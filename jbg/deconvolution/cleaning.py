"""Decide what each sample of a raw trace is evidence of, and bring the trace to zero mean and unit size."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jbg import _outcomes
from jbg._backend import batching, dispatch
from jbg._numerics import arrays
from jbg.deconvolution import defects
from jbg.deconvolution.model import WILDEST, Samples
from jbg.status import Status


class Defects(NamedTuple):
    """What `defects.py` finds. The last two have a row for a trace whose suspects are trusted, and one without them."""

    muted: Any
    suspect: Any
    rail: Any
    rounding_step: Any


DEFECT_RANKS = Defects(muted=1, suspect=1, rail=2, rounding_step=1)


class Cleaned(NamedTuple):
    """trace = offset + scale · samples.recorded. A failed trace is swapped for a short harmless one."""

    samples: Samples
    offset: Array
    scale: Array
    muted: Array
    status: Array


class Attempt(NamedTuple):
    """What was made of cleaned traces, its log evidence in their units, and the samples that it rests on."""

    result: Any
    evidence: Array
    samples: Samples


class _Best(NamedTuple):
    result: Any
    evidence: Array
    wary: Array
    done: Array


def survey(traces: Any, taps: int) -> Defects:
    """Each trace's defects. The search and the fit both need them, so they are a program of their own."""
    kernel = dispatch.heavy(_survey, (taps,))
    return batching.broadcast_call(kernel, traces=(traces, 1))


def _survey(taps: int, trace: Array) -> Defects:
    trace, _ = _usable(trace)
    muted = defects.mutes(trace, taps)
    suspect = defects.suspects(jnp.where(muted, jnp.nan, trace))

    def recorder(wary: Array) -> tuple[Array, Array]:
        tame, _ = _tamed(trace, muted | (wary & suspect))
        return defects.rails(tame).astype(jnp.int8), defects.rounding_step(tame)

    return Defects(muted, suspect, *lax.map(recorder, jnp.array([False, True])))


def _usable(trace: Array) -> tuple[Array, Array]:
    """The trace, or a short harmless one if it has failed; and its status."""
    status = _outcomes.first_status(
        (jnp.any(jnp.isinf(trace)), Status.NOT_FINITE),
        (jnp.sum(~jnp.isnan(trace)) < defects.FEWEST_SAMPLES, Status.TOO_FEW_SAMPLES),
        (jnp.nanmax(trace) == jnp.nanmin(trace), Status.CONSTANT),
    )
    index = jnp.arange(len(trace))
    harmless = jnp.where(index < 32, jnp.cos(index.astype(trace.dtype) ** 2), jnp.nan)
    return jnp.where(status == 0, trace, harmless), status


def _tamed(trace: Array, left_out: Array) -> tuple[Array, Array]:
    """The other samples, in a unit in which their squares cannot overflow; and that unit."""
    kept = jnp.where(left_out, jnp.nan, trace)
    unit = arrays.unit_of(jnp.nanmax(jnp.abs(kept)))
    return kept / unit, unit


def clean(trace: Array, found: Defects, noise_var: Array, wary: Array) -> Cleaned:
    """If `wary`, samples that may be wild are taken to be so at first. `noise_var` is 0 if it is not known."""
    trace, status = _usable(trace)
    muted = found.muted
    live = jnp.where(muted, jnp.nan, trace)
    suspect = wary & found.suspect
    tame, unit = _tamed(live, suspect)
    rail, step = (arrays.at(either, wary.astype(jnp.int32)) for either in (found.rail, found.rounding_step))

    seen = ~jnp.isnan(live)
    trusted = seen & ~suspect
    offset = jnp.nanmean(tame)
    values = jnp.where(trusted, tame - offset, 0)
    scale = jnp.sqrt(jnp.sum(values * values) / jnp.sum(trusted))
    between = arrays.divide(arrays.moving_sum(values, 1), arrays.moving_sum(trusted.astype(values.dtype), 1))
    samples = Samples(
        trace=jnp.where(suspect, between, values) / scale,
        recorded=jnp.where(suspect, jnp.clip((live / unit - offset) / scale, -WILDEST, WILDEST), values / scale),
        suspect=suspect.astype(trace.dtype),
        seen=seen.astype(trace.dtype),
        rail=rail.astype(trace.dtype),
        rounding_var=seen * (step / scale) ** 2 / 12,
        known_var=seen * (jnp.sqrt(noise_var) / unit / scale) ** 2,
        log_scale=seen * (jnp.log(scale) + jnp.log(unit)),
    )
    return Cleaned(samples, offset * unit, scale * unit, muted, status)


def either_way(attempt: Callable[[Array], Attempt], margin: float) -> Any:
    """The result of attempt(wary=True); or, if it has suspects and is better by `margin` with them trusted, that."""
    attempt = jax.jit(attempt)  # traced once, for the shapes and for the loop

    def try_next(best: _Best) -> _Best:
        result, evidence, samples = attempt(best.wary)
        # The priors of the two variances are in the cleaned trace's units, as each sample's density is.
        evidence -= jnp.sum(samples.log_scale) * (1 + 2 / jnp.sum(samples.seen))
        better = best.wary | (evidence > best.evidence + margin)
        return _Best(
            result=arrays.replace(better, result, best.result),
            evidence=evidence,
            wary=jnp.array(False),
            done=~jnp.any(samples.suspect > 0),
        )

    yes = jnp.array(True)
    result, evidence, _ = jax.tree.map(jnp.zeros_like, attempt.eval_shape(yes))  # type: ignore[attr-defined]
    return lax.while_loop(lambda best: ~best.done, try_next, _Best(result, evidence, wary=yes, done=~yes)).result
