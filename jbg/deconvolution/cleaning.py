"""Decide what each sample of a raw trace is evidence of, and bring the trace to zero mean and unit size."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jbg import _outcomes
from jbg._numerics import arrays
from jbg.deconvolution import defects
from jbg.deconvolution.model import WILDEST, Samples
from jbg.status import Status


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


def clean(trace: Array, noise_var: Array, wary: Array, taps: int) -> Cleaned:
    """If `wary`, samples that may be wild are taken to be so at first. `noise_var` is 0 if it is not known."""
    status = _outcomes.first_status(
        (jnp.any(jnp.isinf(trace)), Status.NOT_FINITE),
        (jnp.sum(~jnp.isnan(trace)) < defects.FEWEST_SAMPLES, Status.TOO_FEW_SAMPLES),
        (jnp.nanmax(trace) == jnp.nanmin(trace), Status.CONSTANT),
    )
    index = jnp.arange(len(trace))
    trace = jnp.where(status == 0, trace, jnp.where(index < 32, jnp.cos(index.astype(trace.dtype) ** 2), jnp.nan))
    muted = defects.mutes(trace, taps)
    live = jnp.where(muted, jnp.nan, trace)
    suspect = wary & defects.suspects(live)
    unit = arrays.unit_of(jnp.nanmax(jnp.where(suspect, 0, jnp.abs(live))))
    tame = jnp.where(suspect, jnp.nan, live / unit)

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
        rail=defects.rails(tame),
        rounding_var=seen * (defects.rounding_step(tame) / scale) ** 2 / 12,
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
            result=arrays.select(better, result, best.result),
            evidence=evidence,
            wary=jnp.array(False),
            done=~jnp.any(samples.suspect > 0),
        )

    yes = jnp.array(True)
    result, evidence, _ = jax.tree.map(jnp.zeros_like, attempt.eval_shape(yes))  # type: ignore[attr-defined]
    return lax.while_loop(lambda best: ~best.done, try_next, _Best(result, evidence, wary=yes, done=~yes)).result
