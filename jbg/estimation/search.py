"""The blind search: anneal from many wavelets, and keep the run of greatest marginal likelihood."""

import math
import os
from enum import IntEnum
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jbg.core import arrays, streams
from jbg.estimation import annealing, full_model, starts, student_t
from jbg.estimation.annealing import Plan
from jbg.estimation.full_model import State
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


class _Run(NamedTuple):
    state: State
    score: Array
    unruly: Array


def find_wavelet(rules: Rules, taps: int, key: Array, data: Observed, effort: Array) -> Found:
    seed, dtype = streams.seed_of(key), data.trace.dtype
    table = jax.tree.map(lambda *column: jnp.array(column), Start(B, coloured=True), *_FRESH, *_VARIED)
    fresh, varied = 1 + len(_FRESH), len(_VARIED)

    def first_wavelet(start: Start, best: State, null: State) -> Array:
        values = full_model.centred(data, null)

        def window() -> Array:
            place = starts.energetic_window(jnp.where(start.coloured, null.innovations, values), taps, start.k)
            wavelet = lax.dynamic_slice_in_dim(arrays.pad(values, 0, taps), place, taps)
            return lax.cond(start.source == Source.RELAXED, relaxed, lambda wavelet: wavelet, wavelet) if K("ST", 1) else wavelet

        def relaxed(wavelet: Array) -> Array:
            flat = Observed(values, data.weights.ravel())
            return student_t.iterate(flat, student_t.start_from(wavelet, flat), 10, ("alpha",)).params.wavelet

        def pruned() -> Array:
            return starts.stacked(full_model.centred(data, best), starts.strongest(best.signal, start.k))

        sources = [window, lambda: starts.zero_phase(values, taps), lambda: best.wavelet, pruned]
        base = lax.switch(jnp.maximum(start.source - 1, 0), sources)
        wavelet = starts.turned(base, start.delay.astype(dtype), math.pi * start.phase.astype(dtype))
        if rules.positive:
            wavelet *= jnp.where(jnp.sum(arrays.correlate(arrays.pad(values, 0, taps), wavelet) ** 3) < 0, -1, 1)
        return wavelet

    def attempt(carry: tuple) -> tuple:
        number, row, best, null, idle, log = carry
        start = jax.tree.map(lambda column: column[row], table)
        unruly = jnp.where(row < fresh, start.coloured, best.unruly)
        plan = Plan(number == 0, unruly, jnp.asarray(K("COOL", 1.4), dtype), K("SETTLE", 10), 0)
        state = full_model.blank(data, first_wavelet(start, best.state, null.state))
        state, _ = annealing.run(rules, True, data, seed, number, state, plan)
        run = _Run(state, full_model.score(data, state) - _wavelet_cost(state), unruly)
        log = log.at[number].set(jnp.array([row, run.score, jnp.sum(state.signal != 0), state.colour.order], dtype))
        idle = jnp.where((run.score > best.score + 3) | (row < fresh), 0, idle + 1)
        best = arrays.select((number > 0) & (run.score > best.score + _MARGIN), run, best)
        row = jnp.where(row + 1 == fresh + varied, fresh, row + 1)
        return number + 1, row, best, arrays.select(number == 0, run, null), idle, log

    def unfinished(carry: tuple) -> Array:
        return (carry[4] < varied) & (carry[0] < fresh + 4 * varied)

    zero = jnp.int32(0)
    none = _Run(full_model.blank(data, jnp.eye(taps, dtype=dtype)[0]), jnp.array(-jnp.inf, dtype), jnp.array(False))
    _, _, best, null, _, log = lax.while_loop(unfinished, attempt, (zero, zero, none, none, zero, jnp.zeros((100, 4), dtype)))
    status = arrays.first_status((~(best.score > null.score + full_model.EVIDENCE), Status.NO_SPIKES))
    return Found(best.state.wavelet, status, log)


def _wavelet_cost(state: State) -> Array:
    """What the freedom of the wavelet takes from ln p (Laplace's approximation, taps of variance 1 / L)."""
    taps = len(state.wavelet)
    precision = jnp.sum(state.signal**2) / state.colour.variance
    return (taps - 1) / 2 * jnp.log1p(precision / taps)
