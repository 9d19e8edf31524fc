"""The estimators that classify each sample: MGML, and the GL estimator that Figure 3 compares it with."""

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jbg import _outcomes
from jbg._backend import folding
from jbg._backend.compiling import single_kernel
from jbg._backend.entry import public
from jbg._numerics import arrays, checks
from jbg.mixture import model, splitting
from jbg.mixture.cuts import Cut, cut_at
from jbg.mixture.model import Classified, Params
from jbg.status import Status, failed


class Classes(NamedTuple):
    """The share of samples in each class, and their mean squares."""

    rate: Array
    rest: Array
    wide_var: Array
    narrow_var: Array


@public
def mgml(z: Any, min_spikes: int = 0) -> Classified:
    """The exact maximum of the generalized marginal likelihood, over N_e = `min_spikes`..N − 1.

    Derivatives hold the spikes fixed.

    Args:
        z: (..., N), with the samples on the last axis.
        min_spikes: 0 gives the global maximum, of section 2.4.2, and 1 the range of section 4.1.

    Returns:
        `spikes` shaped like `z`, and the rest (...).
    """
    return _on_samples(_mgml, checks.floats("z", z, 1), checks.whole("min_spikes", min_spikes, 0, 1))


@public
def gl(z: Any) -> Classified:
    """A local maximum of the joint likelihood, amplitudes included, which has no global one.

    It alternates the parameters and the threshold, from MGML's spikes with `min_spikes=1`. The status is
    NO_ESTIMATE if that runs to no spikes or to all.

    Args:
        z: (..., N), with the samples on the last axis.

    Returns:
        `spikes` shaped like `z`, and the rest (...).
    """
    return _on_samples(_gl, checks.floats("z", z, 1), 1)


def mgml_params(classes: Classes) -> Params:
    """Equations (2) to (4), or (12) in the limit."""
    spike_var = jnp.where(classes.rate > 0, jnp.maximum(classes.wide_var - classes.narrow_var, 0), 0)
    return Params(classes.rate, spike_var, classes.narrow_var)


def gl_params(classes: Classes, unit: Array) -> tuple[Params, Array, Array]:
    """GL's stationary parameters, its next threshold, and whether they exist.

    GL is not scale invariant, so it needs the `unit` of z in which the variances are given.
    """
    rate, rest, wide_var, narrow_var = classes
    ratio = rest * narrow_var / wide_var
    discriminant = 1 - 4 * (1 + rate) * ratio
    exists = (discriminant > 0) & (rate > 0) & (rest > 0)
    noise_share = 2 * ratio / (1 + jnp.sqrt(jnp.where(exists, discriminant, 1)))
    spike_var = (1 - noise_share) ** 2 * wide_var
    noise_var = rest * narrow_var + noise_share**2 * rate * wide_var
    log_odds = jnp.log(2 * math.pi * spike_var) + 2 * jnp.log(unit * rest / rate)
    return Params(rate, spike_var, noise_var), noise_var * (1 + noise_var / spike_var) * log_odds, exists


@partial(jax.jit, static_argnums=(0, 2))
def _on_samples(kernel: Any, z: Array, least: int) -> Classified:
    return model.on_samples(single_kernel(partial(kernel, least)), z)


def _classes(size: int, cut: Cut) -> Classes:
    count, rest = cut.spikes.astype(cut.above.dtype), (size - cut.spikes).astype(cut.above.dtype)
    return Classes(count / size, rest / size, arrays.divide(cut.above, count), arrays.divide(cut.below, rest))


def _result(params: Params, threshold: Array, spikes: Array, unit: Array, status: Array) -> Classified:
    numbers = model.rescaled(params, unit), threshold * unit * unit
    params, threshold, status = _outcomes.with_status(status, *numbers)
    return Classified(params, threshold, spikes & ~failed(status), status)


def _mgml(least: int, z: Array) -> Classified:
    values, unit, status = model.squares(z)
    count, cutoff = splitting.best_split(lax.stop_gradient(values), least)
    spikes, cut = values >= cutoff, cut_at(values, cutoff)
    if least:  # Only in this range can the best split part equal squares.
        tied = values == cutoff
        spikes &= ~tied | (jnp.cumsum(tied, 0) <= count - jnp.sum(values > cutoff, 0))
        cut = Cut(cutoff, count, *(folding.total(jnp.where(side, values, 0)) for side in (spikes, ~spikes)))
    params = mgml_params(_classes(len(values), cut))
    status = _outcomes.first_status(
        (status != 0, status),
        (count < least, Status.TOO_FEW_SAMPLES),
        (count == 0, Status.NO_SPIKES),
        (params.spike_var == 0, Status.BOUNDARY),
    )
    return _result(params, model.decision_threshold(params), spikes, unit, status)


def _gl(least: int, z: Array) -> Classified:
    values, unit, status = model.squares(z)
    held = lax.stop_gradient(values)

    def alternate(carry: tuple[Cut, Array, Array, Array]) -> tuple[Cut, Array, Array, Array]:
        cut, heading, moving, exists = carry
        _, proposed, possible = gl_params(_classes(len(held), cut), unit)
        new = cut_at(held, proposed)
        exists &= possible | ~moving
        # A turn back means that the threshold straddles one value, which is as near as it can come.
        direction = jnp.sign(new.spikes - cut.spikes)
        moving &= possible & (direction != 0) & (direction != -heading)
        return arrays.select(moving, new, cut), direction, moving, exists

    cut = cut_at(held, splitting.best_split(held, least).cutoff)
    start = (cut, jnp.zeros_like(cut.spikes), status == 0, status == 0)
    cut, _, _, exists = lax.while_loop(lambda carry: jnp.any(carry[2]), alternate, start)
    spikes, classes = held >= cut.threshold, _classes(len(values), cut_at(values, cut.threshold))
    harmless = Classes(*(jnp.full_like(unit, value) for value in (0.5, 0.5, 100, 1)))
    params, threshold, _ = gl_params(arrays.select(exists, classes, harmless), unit)
    status = _outcomes.first_status((status != 0, status), (~exists, Status.NO_ESTIMATE))
    return _result(params, threshold, spikes, unit, status)
