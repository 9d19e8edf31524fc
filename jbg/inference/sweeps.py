"""One sweep of each of the paper's Gibbs samplers (section 3.1.1), with replicates on the last axis."""

import functools
import operator
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jbg._backend import batching, folding, streams
from jbg._backend.compiling import single_kernel
from jbg._backend.devices import CPU_LANES, unrolling
from jbg._backend.elementary import log
from jbg._numerics import arrays
from jbg.inference import banded, problem, rings
from jbg.inference.problem import Observed
from jbg.model import Params, site_variances

_MOST_UNROLLED = 24  # colours. Unrolled whole, a sweep needs no transposes; but each colour is slower to compile.


class Chain(NamedTuple):
    """A sampler's state. The collapsed sampler draws no amplitudes: its `signal` is a conditional mean."""

    signal: Array
    spikes: Array


class Expected(NamedTuple):
    """Each site's conditional moments when the sweep visited it. Their averages vary less than the draws'."""

    mean: Array
    square: Array
    probability: Array


def collapsed(seed: Array, step: Array, chain: Chain, observed: Observed, params: Params) -> tuple[Chain, Expected]:
    """M1: draw each indicator given the others, with all the amplitudes integrated out."""
    uniform, _ = streams.draws(seed, step, chain.spikes.shape[:1], observed.trace.dtype)
    return _flip(chain.spikes, observed, params, single_kernel(_logit)(uniform))


def best_flips(spikes: Array, observed: Observed, params: Params) -> Array:
    """M1 without chance: each site in turn takes its more probable state."""
    return _flip(spikes, observed, params, jnp.zeros(spikes.shape, observed.trace.dtype))[0].spikes


def _flip(spikes: Array, observed: Observed, params: Params, least_log_odds: Array) -> tuple[Chain, Expected]:
    trace, weights, wavelet, unit = problem.normalise(observed, params.wavelet, params.noise_var)
    variances, others = (site_variances(state, params) / unit / unit for state in (spikes, ~spikes))
    prior_odds = jnp.where(spikes, -1, 1) * jnp.log(params.rate / (1 - params.rate))
    flips = banded.Flips(others, least_log_odds - prior_odds)
    pivots = banded.eliminate(trace, weights, wavelet, variances)
    mean, lags, gain, _ = banded.substitute(pivots, variances, 1, flips)
    probability = jax.nn.sigmoid(jnp.where(spikes, -1, 1) * (gain + prior_odds))
    expected = Expected(mean * unit, (lags[:, 0] + mean * mean) * unit * unit, probability)
    return Chain(expected.mean, spikes ^ (gain > flips.thresholds)), expected


def joint(seed: Array, step: Array, chain: Chain, observed: Observed, params: Params) -> tuple[Chain, Expected]:
    """M2, equation (7): draw each indicator and amplitude given all the other amplitudes.

    Sites L apart share no sample, so a sweep is L vector steps, one for each site index modulo L.
    """
    trace, weights, wavelet, unit = problem.normalise(observed, params.wavelet, params.noise_var)
    (sites, width), taps = chain.signal.shape, len(wavelet)
    blocks = -(-sites // taps)
    spike_var, background_var = params.spike_var / unit / unit, params.background_var / unit / unit

    def by_colour(values: Array, lead: int, count: int) -> Array:
        padded = arrays.pad(values, lead, count * taps - len(values) - lead)
        return padded.reshape(count, taps, width).swapaxes(0, 1)

    signal = chain.signal / unit
    residual = by_colour(weights * (trace - arrays.convolve(signal, wavelet)), taps - 1, blocks + 1)
    d = by_colour(arrays.back_project(weights, wavelet * wavelet), 0, blocks)
    uniform, normal = streams.draws(seed, step, (taps, blocks), trace.dtype)
    inputs = (by_colour(signal, 0, blocks), d, uniform, normal)
    new, b, p = single_kernel(_visit_colours)(
        (residual, by_colour(weights, taps - 1, blocks + 1)), wavelet, (spike_var, background_var, params.rate), inputs
    )
    t1, t0 = spike_var / (1 + spike_var * d), background_var / (1 + background_var * d)
    t = t0 + p * (t1 - t0)
    square = t + (p * t1 * t1 + (1 - p) * t0 * t0) * b * b
    out = Chain(new * unit, uniform < p), Expected(t * b * unit, square * unit * unit, p)
    return jax.tree.map(lambda values: values.swapaxes(0, 1).reshape(-1, width)[:sites], out)


def _visit_colours(
    samples: tuple[Array, Array], wavelet: Array, prior: tuple[Array, ...], sites: tuple[Array, ...]
) -> tuple[Array, ...]:
    """Each site's new amplitude, its correlation with the data, and its chance of being a spike.

    `samples` are the weighted residual and the weights, by colour. A site sees one sample of every colour:
    in its own block from its own colour on, and in the next block before that.
    """
    (residual, weights), taps, twice = samples, len(wavelet), jnp.concatenate([wavelet, wavelet])

    @single_kernel
    def match(residual: Array, twice: Array, colour: Array) -> Array:
        rows = (jnp.where(i < colour, row[1:], row[:-1]) for i, row in enumerate(residual))
        return functools.reduce(operator.add, map(operator.mul, rows, rings.turned(twice, colour), strict=True))

    def visit(residual: Array, colour: Array) -> tuple[Array, tuple[Array, ...]]:
        new, b, probability, fall = single_kernel(_draw_sites)(match(residual, twice, colour), colour, sites, prior)
        fall = jnp.where((jnp.arange(taps) < colour)[:, None, None], fall[:-1], fall[1:])
        return residual + weights * fall * rings.turned(twice, colour)[:, None], (new, b, probability)

    return lax.scan(visit, residual, jnp.arange(taps, dtype=jnp.int32), unroll=unrolling(min(taps, _MOST_UNROLLED)))[1]


def _draw_sites(match: Array, colour: Array, sites: tuple[Array, ...], prior: tuple[Array, ...]) -> tuple[Array, ...]:
    """Equation (7) for the sites of one colour. The last result is how far each amplitude fell, between zeros."""
    (old, d, uniform, normal), (spike_var, background_var, rate) = (arrays.at(a, colour) for a in sites), prior
    b, on, off = match + d * old, 1 + spike_var * d, 1 + background_var * d
    evidence = (spike_var - background_var) / (on * off) * b * b / 2
    probability = rate / (rate + (1 - rate) * jnp.sqrt(on / off) * jnp.exp(-folding.lesser(80, evidence)))
    variance = jnp.where(uniform < probability, spike_var, background_var)
    t = variance / (1 + variance * d)
    new = t * b + jnp.sqrt(t) * normal
    return new, b, probability, arrays.pad(old - new, 1, 1)


SWEEPS = {"collapsed": collapsed, "joint": joint}


def chunk_width(sampler: str, signal: Array, taps: int) -> int:
    if sampler == "collapsed":
        return rings.chunk_width(signal.shape[-1], taps, signal.dtype)
    return batching.chunk_width(32 * signal.shape[-1], CPU_LANES)


def _logit(probability: Array) -> Array:
    return log(probability / (1 - probability))
