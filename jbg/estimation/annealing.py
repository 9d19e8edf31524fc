"""Stochastic EM on the full model: baseline + wavelet * signal + autoregressive noise.

A run starts as if the noise were strong, so that only the plainest spikes enter, and cools from there.
The data are rows that share a wavelet: one trace, or pieces of several. Rows are laid end to end, so
each must end in enough missing samples to keep the next one out of reach.
"""

import math
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import cho_factor, cho_solve

from jbg.core import arrays, streams
from jbg.core.compiling import single_kernel
from jbg.estimation import noise
from jbg.estimation.noise import MOST_ORDER, Colour
from jbg.estimation.tally import Tally, arrivals
from jbg.inference import gml, sliding
from jbg.inference.problem import Observed
from jbg.inference.window import Prior, Rules
from jbg.model import Params

# "Contrast" is spike_var · ‖whitened wavelet‖² / noise_var: how plain a typical spike is.
LEAST_CONTRAST = 10.0
EVIDENCE = 5.0  # how far ln p must rise above that of noise alone
_GREEDY_ITERATIONS = 2
_MOST_COOLING = 5000
_PRIOR_SITES = 30  # the rate's prior is worth one spike in this many sites


class State(NamedTuple):
    """Every array but the wavelet is flat over the rows. `weights` are the rows' relative precisions."""

    signal: Array
    wavelet: Array
    weights: Array
    baseline: Array
    drift_cost: Array
    colour: Colour
    innovations: Array
    rate: Array
    spike_var: Array
    contrast: Array


class Stage(NamedTuple):
    """How one iteration runs. The contrast that it uses may be at most `cooling` times the last one's."""

    cooling: Array
    most_order: Array
    greedy: Array


class Plan(NamedTuple):
    """A run cools by the factor `cooling` an iteration until the estimated noise is reached, takes
    `settling` iterations there, tallies `draws` more, and ends with a greedy climb. Unless it is
    `coloured` from the start, the noise stays white until half way through settling."""

    coloured: Array
    cooling: Array | float
    settling: int
    draws: Array | int


def run(rules: Rules, learn: bool, data: Observed, seed: Array, number: Array, state: State, plan: Plan) -> tuple[State, Tally]:
    """Carry out a plan, learning the wavelet or not. Runs with different numbers draw independently."""
    seed = jnp.stack(streams.words(seed, number, jnp.uint32(0)))
    sampled = plan.settling + plan.draws

    def advance(carry: tuple) -> tuple:
        state, total, step, settled = carry
        coloured = plan.coloured | (settled >= plan.settling // 2)
        stage = Stage(jnp.asarray(plan.cooling, state.rate.dtype), coloured * jnp.int32(MOST_ORDER), settled >= sampled)
        new = iterate(rules, learn, data, seed, step, state, stage)
        if not learn:
            total = single_kernel(partial(_added, rules))(total, new, (settled >= plan.settling) & (settled < sampled))
        cold = (new.contrast < 0.99 * stage.cooling * state.contrast) | (settled >= plan.settling) | (step > _MOST_COOLING)
        return new, total, step + 1, settled + cold

    total = jax.tree.map(jnp.zeros_like, jax.eval_shape(partial(tally, rules), state))
    start = (state, total, jnp.int32(0), jnp.int32(0))
    return lax.while_loop(lambda carry: carry[3] < sampled + _GREEDY_ITERATIONS, advance, start)[:2]


def tally(rules: Rules, state: State) -> Tally:
    signal = state.signal
    found = arrivals(signal, state.wavelet, (rules.min_distance or 0) > 1)
    noise_model = (state.baseline, state.colour.whitener, state.rate, state.spike_var, state.colour.variance)
    return Tally(signal, signal * signal, (signal != 0).astype(signal.dtype), found, *noise_model)


def _added(rules: Rules, total: Tally, state: State, counts: Array) -> Tally:
    return jax.tree.map(lambda old, new: old + counts * new, total, tally(rules, state))


def most_contrast(dtype: jnp.dtype) -> float:
    """Past this, rounding decides which spikes are needed."""
    return 1e5 if dtype == jnp.float32 else 1e11


def blank(data: Observed, wavelet: Array, most_order: Array) -> State:
    """No spikes, and whatever baseline and noise explain the data alone."""
    flat, zero = jnp.zeros(data.trace.size, wavelet.dtype), jnp.zeros((), wavelet.dtype)
    colour = Colour(jnp.eye(MOST_ORDER + 1, dtype=flat.dtype)[0], jnp.int32(0), _power(data), flat > 0)
    signal = arrays.pad(flat, 0, len(wavelet) - 1)
    state = State(signal, wavelet, data.weights.ravel(), flat, zero, colour, flat, zero, zero, zero + LEAST_CONTRAST)
    return refit(data, state, most_order)


def iterate(rules: Rules, learn: bool, data: Observed, seed: Array, step: Array, state: State, stage: Stage) -> State:
    """Redraw the spikes, then refit the rest to them."""
    state = _redrawn(rules, seed, step, state, stage)
    if learn:
        state = state._replace(**_better_wavelet(data, state))
    return refit(data, state, stage.most_order)


def whitened_wavelet(state: State) -> Array:
    return noise.whiten(arrays.pad(state.wavelet, 0, MOST_ORDER), state.colour.whitener)


def score(data: Observed, state: State) -> Array:
    """The generalized marginal likelihood ln p(y, q), less the price of the noise model's freedom."""
    wavelet, weights = whitened_wavelet(state), state.weights * state.colour.usable
    variance = jnp.maximum(state.colour.variance, state.spike_var * jnp.sum(wavelet**2) / most_contrast(wavelet.dtype))
    whitened = noise.whiten(centred(data, state), state.colour.whitener)
    spikes = arrays.pad(state.signal != 0, MOST_ORDER, 0)
    params = Params(wavelet, state.rate, state.spike_var, 0.0, variance)
    used, count = jnp.sum(weights > 0, dtype=variance.dtype), jnp.sum(data.weights > 0, dtype=variance.dtype)
    cost = noise.overhead(state.colour.order, used, count, 2 * math.pi * math.e * _power(data)) + state.drift_cost
    # Sites that touch no sample are not part of the model.
    absent = (len(spikes) - _site_count(data, state)) * jnp.log1p(-state.rate)
    return gml.log_joint(whitened, spikes, params, weights) - absent - cost / 2


def _power(data: Observed) -> Array:
    return jnp.sum(data.weights * data.trace**2) / jnp.sum(data.weights > 0)


def _site_count(data: Observed, state: State) -> Array:
    return jnp.sum(data.weights > 0) + len(data.trace) * (len(state.wavelet) - 1)


def centred(data: Observed, state: State) -> Array:
    return jnp.where(state.weights > 0, data.trace.ravel() - state.baseline, 0)


def _redrawn(rules: Rules, seed: Array, step: Array, state: State, stage: Stage) -> State:
    def redraw(seed: Array, step: Array, state: State, stage: Stage) -> tuple[Array, Array]:
        wavelet = whitened_wavelet(state)
        strength = state.spike_var * jnp.sum(wavelet * wavelet)
        ceiling = jnp.minimum(state.contrast * stage.cooling, most_contrast(wavelet.dtype))
        contrast = jnp.minimum(strength / state.colour.variance, ceiling)
        ends = (len(state.wavelet) - 1, len(wavelet) - 1)
        weights = arrays.pad(state.weights * state.colour.usable * (contrast / strength), *ends)
        prior = Prior(jnp.log(state.rate / (1 - state.rate)), state.spike_var, stage.greedy)
        residual = arrays.pad(state.innovations, *ends)
        return sliding.sweep(rules, seed, step, state.signal, residual, weights, wavelet, prior), contrast

    signal, contrast = single_kernel(redraw)(seed, step, state, stage)
    return state._replace(signal=signal, contrast=contrast)


def _better_wavelet(data: Observed, state: State) -> dict[str, Array]:
    """One step toward the least-squares wavelet, in O(nL): exact along its direction, which comes from the
    Toeplitz matrix that the normal equations have but for the ends and the gaps."""
    taps = len(state.wavelet)

    def normal_equations(data: Observed, state: State) -> tuple[Array, Array, Array, Array]:
        weights, whitener = state.weights * state.colour.usable, state.colour.whitener
        residual = centred(data, state) - arrays.convolve(state.signal, state.wavelet)
        signal = noise.whiten(state.signal, whitener)
        gradient = arrays.lagged_products(signal, weights * noise.whiten(residual, whitener))[::-1]
        # Each site counts as much as the sample under the wavelet's peak.
        seen = lax.dynamic_slice_in_dim(arrays.pad(weights, taps - 1, taps - 1), jnp.argmax(jnp.abs(state.wavelet)), len(signal))
        counted = noise.whiten(state.signal * jnp.sqrt(seen), whitener)
        lags = arrays.lagged_products(arrays.pad(counted, 0, taps - 1), counted)
        lags += (jnp.arange(taps) == 0) * (1e-4 * lags[0] + 1e-12)
        return arrays.sliding(jnp.concatenate([lags[:0:-1], lags]), taps)[::-1], gradient, signal, weights

    def advance(state: State, direction: Array, gradient: Array, signal: Array, weights: Array) -> dict[str, Array]:
        curvature = jnp.sum(weights * arrays.convolve(signal, direction) ** 2)
        wavelet = state.wavelet + arrays.divide(jnp.sum(gradient * direction), curvature) * direction
        norm = jnp.sqrt(jnp.sum(wavelet * wavelet))
        return {"wavelet": wavelet / norm, "signal": state.signal * norm}

    matrix, gradient, signal, weights = single_kernel(normal_equations)(data, state)
    direction = cho_solve(cho_factor(matrix, lower=True), gradient)
    return single_kernel(advance)(state, direction, gradient, signal, weights)


def refit(data: Observed, state: State, most_order: Array) -> State:
    """The baseline, the noise and the spikes' prior that suit the state's spikes and wavelet."""
    return state._replace(**single_kernel(_refitted)(data, state, most_order))


def _refitted(data: Observed, state: State, most_order: Array) -> dict[str, Array]:
    rows, taps, power = len(data.trace), len(state.wavelet), _power(data)
    residual = data.trace - arrays.convolve(state.signal, state.wavelet).reshape(rows, -1)
    slow_power = state.colour.variance / jnp.sum(state.colour.whitener) ** 2
    baseline, drift_cost = noise.fit_baseline(residual, state.weights.reshape(rows, -1), taps, slow_power)
    residual = jnp.where(data.weights > 0, residual - baseline, 0).ravel()
    floor = power * jnp.finfo(power.dtype).eps ** 2
    colour = noise.fit_colour(residual, state.weights, most_order, power, floor)
    innovations = noise.whiten(residual, colour.whitener)
    fitted = {"baseline": baseline.ravel(), "drift_cost": drift_cost, "colour": colour, "innovations": innovations}
    if rows > 1:
        usable = data.weights * colour.usable.reshape(rows, -1)
        squares = jnp.sum(usable * innovations.reshape(rows, -1) ** 2, 1)
        variances = (squares + 8 * colour.variance) / (jnp.sum(usable > 0, 1) + 8)
        variances = jnp.maximum(variances, jnp.mean(variances) / 100)
        fitted["weights"] = (data.weights * (jnp.exp(jnp.mean(jnp.log(variances))) / variances)[:, None]).ravel()
        fitted["colour"] = colour = colour._replace(variance=jnp.sum(fitted["weights"] * colour.usable * innovations**2) / jnp.sum(colour.usable) + floor)

    count = jnp.sum(state.signal != 0, dtype=power.dtype)
    gain = jnp.sum(whitened_wavelet(state._replace(colour=colour)) ** 2)
    least = LEAST_CONTRAST * colour.variance / gain
    fitted["rate"] = (count + 1) / (_site_count(data, state) + _PRIOR_SITES)
    fitted["spike_var"] = jnp.maximum((jnp.sum(state.signal**2) + least) / (count + 1), least)
    return fitted
