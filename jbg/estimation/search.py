"""The blind search: anneal from many wavelets, and keep the run of greatest marginal likelihood."""

import math
import os
from enum import IntEnum
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jbg.core import arrays, streams
from jbg.estimation import annealing, starts, student_t
from jbg.estimation.annealing import Plan, State
from jbg.estimation.noise import MOST_ORDER
from jbg.inference.problem import Observed
from jbg.inference.window import Rules
from jbg.status import Status

K = lambda name, default: eval(os.environ.get(name, repr(default)))


class Source(IntEnum):
    """Where a run's first wavelet comes from."""

    WINDOW = 0  # the data's k-th most energetic window
    RELAXED = 1  # that window after Student-t EM
    SPECTRUM = 2  # the data's amplitude spectrum
    BEST = 3  # the best wavelet so far
    PRUNED = 4  # the data under the k strongest spikes so far


class Start(NamedTuple):
    """A source, then a delay in samples and a phase in half turns. A `coloured` run first lets the noise
    model explain all that it can."""

    source: int
    k: int = 0
    delay: float = 0.0
    phase: float = 0.0
    coloured: bool = False


W, R, S, B, P = Source
_FRESH = K("FRESH", 0) or (
    *(Start(W, k) for k in range(3)),
    *(Start(R, k) for k in range(3, 5)),
    *(Start(W, k, coloured=True) for k in range(3)),
    *(Start(S, phase=k / 4) for k in range(4)),
)
_VARIED = K("VARIED", 0) or (
    *(Start(P, k) for k in (1, 2, 4, 32)),
    *(Start(B, delay=delay) for delay in (1, -1, 0.5, -0.5, 0.25, -0.25)),
    *(Start(B, phase=phase) for phase in (0.25, -0.25)),
)
_WINDOWS = 12
_MARGIN = 0.5  # a run must beat the best by more than rounding to replace it


class Found(NamedTuple):
    wavelet: Array
    status: Array
    log: Array


def find_wavelet(rules: Rules, taps: int, key: Array, data: Observed, effort: Array) -> Found:
    seed, dtype = streams.seed_of(key), data.trace.dtype
    table = jax.tree.map(lambda *column: jnp.array(column), *(_FRESH + _VARIED))
    fresh, varied = len(_FRESH), len(_VARIED)
    null = annealing.blank(data, jnp.eye(taps, dtype=dtype)[0], jnp.int32(MOST_ORDER))
    values = annealing.centred(data, null)
    windows = jnp.stack([starts.energetic_windows(v, taps, _WINDOWS) for v in (values, null.innovations)])
    spectral = starts.zero_phase(values, taps)

    def first_wavelet(start: Start, best: State) -> Array:
        def window() -> Array:
            place = windows[start.coloured.astype(int), start.k % _WINDOWS]
            return lax.dynamic_slice_in_dim(arrays.pad(values, 0, taps), place, taps)

        def relaxed() -> Array:
            flat = Observed(values, null.weights)
            return student_t.iterate(flat, student_t.start_from(starts.turned(window(), 0, 0), flat), 10).params.wavelet

        def pruned() -> Array:
            return starts.stacked(annealing.centred(data, best), starts.strongest(best.signal, start.k))

        base = lax.switch(start.source, [window, relaxed, lambda: spectral, lambda: best.wavelet, pruned])
        return starts.turned(base, start.delay.astype(dtype), math.pi * start.phase.astype(dtype))

    def attempt(carry: tuple) -> tuple:
        run, row, best, top, idle, log = carry
        start = jax.tree.map(lambda column: column[row], table)
        coloured = jnp.where(row < fresh, start.coloured, best.colour.order > 0)
        wavelet = first_wavelet(start, best)
        if rules.positive:
            wavelet *= jnp.where(jnp.sum(arrays.correlate(arrays.pad(values, 0, taps), wavelet) ** 3) < 0, -1, 1)
        plan = Plan(coloured, K("COOL", 1.4), K("SETTLE", 10), 0)
        state = annealing.run(rules, True, data, seed, run, annealing.blank(data, wavelet, coloured * MOST_ORDER), plan)[0]
        value = annealing.score(data, state) - _wavelet_cost(state)
        better = value > top + _MARGIN
        log = log.at[run].set(jnp.array([row, value, jnp.sum(state.signal != 0), state.colour.order], dtype))
        idle = jnp.where((value > top + 3) | (row < fresh), 0, idle + 1)
        row = jnp.where(row + 1 == fresh + varied, fresh, row + 1)
        return run + 1, row, arrays.select(better, state, best), jnp.where(better, value, top), idle, log

    def unfinished(carry: tuple) -> Array:
        return (carry[4] < varied) & (carry[0] < fresh + 4 * varied)

    zero = jnp.int32(0)
    _, _, best, top, _, log = lax.while_loop(unfinished, attempt, (zero, zero, null, jnp.array(-jnp.inf, dtype), zero, jnp.zeros((100, 4), dtype)))
    nothing = annealing.score(data, null)
    status = arrays.first_status((~(top > nothing + annealing.EVIDENCE), Status.NO_SPIKES))
    return Found(best.wavelet, status, log.at[-1].set(nothing))


def _wavelet_cost(state: State) -> Array:
    """What the freedom of the wavelet takes from ln p (Laplace's approximation, taps of variance 1 / L)."""
    taps = len(state.wavelet)
    precision = jnp.sum(state.signal**2) / state.colour.variance
    return (taps - 1) / 2 * jnp.log1p(precision / taps)
