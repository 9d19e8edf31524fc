"""The blind search: anneal from many wavelets, and keep the run of greatest marginal likelihood.

One loop makes every run, so that XLA compiles a run once. It fits noise alone, tries fresh starts until
enough agree, varies the best wavelet until no variation gains, and ends with one slow run from the best.
"""

import math
from enum import IntEnum
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jbg import _outcomes
from jbg._backend import streams
from jbg._numerics import arrays
from jbg.estimation import annealing, full_model, occam, starts, student_t
from jbg.estimation.annealing import Plan
from jbg.estimation.full_model import State
from jbg.inference.problem import Observed
from jbg.inference.window import Rules
from jbg.status import Status


class Source(IntEnum):
    """Where a run's first wavelet comes from."""

    RELAXED = 0  # a WINDOW, after Student-t EM
    WINDOW = 1  # the data's k-th most energetic window
    SPECTRUM = 2  # the data's amplitude spectrum
    PRUNED = 3  # the data under the k strongest spikes so far
    BEST = 4  # the best wavelet so far


class Start(NamedTuple):
    """A source, then a delay in samples and a phase in half turns, and the kind of noise to start with."""

    source: Any
    k: Any = 0
    delay: Any = 0.0
    phase: Any = 0.0
    unruly: Any = False


_FRESH = (
    Start(Source.WINDOW, 0),
    Start(Source.WINDOW, 0, unruly=True),
    Start(Source.SPECTRUM),
    Start(Source.WINDOW, 1),
    Start(Source.SPECTRUM, phase=0.5),
    Start(Source.RELAXED, 2),
    Start(Source.WINDOW, 1, unruly=True),
    Start(Source.SPECTRUM, phase=0.25),
    Start(Source.WINDOW, 3),
    Start(Source.SPECTRUM, phase=0.75),
    Start(Source.WINDOW, 2, unruly=True),
    Start(Source.WINDOW, 4),
)
_VARIED = (
    *(Start(Source.PRUNED, k) for k in (1, 2, 4, 32)),
    *(Start(Source.BEST, delay=delay) for delay in (1, -1, 0.5, -0.5)),
)
_STARTS = (*_FRESH, *_VARIED, Start(Source.BEST))
_COOLING, _SETTLING = 1.4, 10
_SLOW_COOLING, _SLOW_SETTLING = 1.2, 60
_SAME_SCORE = 3.0
_SAME_SHAPE = 0.95
_AGREEING_STARTS = 3


class _Step(IntEnum):
    NOISE_ALONE = 0
    FRESH = 1
    VARIED = 2
    SLOW = 3
    DONE = 4


class Learned(NamedTuple):
    """A wavelet, and the search's advice about it."""

    wavelet: Any
    status: Any


class _Run(NamedTuple):
    state: State
    trimmed: Array
    score: Array
    unruly: Array


class _Search(NamedTuple):
    step: Array
    number: Array  # runs made in all
    tried: Array  # runs made in this step
    streak: Array  # runs since the last real gain: that matched the best score if fresh, or any if varied
    votes: Array  # runs from the data that ended with the best wavelet's shape
    capped: Array
    best: _Run
    null: _Run


def find_wavelet(rules: Rules, taps: int, key: Array, data: Observed, effort: Array) -> Learned:
    """A wavelet of unit energy for rows of cleaned data."""
    seed, dtype = streams.seed_of(key), data.trace.dtype

    def attempt(search: _Search) -> _Search:
        start, slow = _next_start(search), search.step == _Step.SLOW
        cooling = jnp.where(slow, _SLOW_COOLING ** (1 / effort), _COOLING).astype(dtype)
        settling = jnp.where(slow, jnp.ceil(_SLOW_SETTLING * effort), _SETTLING).astype(jnp.int32)
        plan = Plan(search.step == _Step.NOISE_ALONE, start.unruly, cooling, settling, 0)
        state = full_model.blank(data, _first_wavelet(rules, start, data, search.best.state, search.null.state))
        state, _ = annealing.run(rules, True, data, seed, search.number, state, plan)
        trimmed, cost = occam.simplified(state.wavelet, full_model.wavelet_information(data, state))
        return _after(search, start, _Run(state, trimmed, full_model.score(data, state) - cost, start.unruly), effort)

    wavelet, zero, no = jnp.eye(taps, dtype=dtype)[0], jnp.int32(0), jnp.array(False)
    none = _Run(full_model.blank(data, wavelet), wavelet, jnp.array(-jnp.inf, dtype), no)
    search = lax.while_loop(
        lambda s: s.step < _Step.DONE, attempt, _Search(zero, zero, zero, zero, zero, no, none, none)
    )
    status = _outcomes.first_status(
        (search.capped, Status.PRECISION_LIMITED),
        (~(search.best.score > search.null.score + full_model.EVIDENCE), Status.NO_SPIKES),
        (search.votes < 2, Status.DISAGREEMENT),
    )
    return Learned(search.best.trimmed, status)


def _next_start(search: _Search) -> Start:
    fresh, varied = search.step == _Step.FRESH, search.step == _Step.VARIED
    row = jnp.where(fresh, search.tried % len(_FRESH), jnp.where(varied, len(_FRESH) + search.tried % len(_VARIED), -1))
    start = jax.tree.map(lambda *column: jnp.array(column)[row], *_STARTS)
    # With more effort the fresh starts come round again, on other windows and phases.
    lap = jnp.where(fresh, search.tried // len(_FRESH), 0)
    return start._replace(
        k=start.k + 5 * lap,
        phase=start.phase + jnp.where(start.source == Source.SPECTRUM, 0.1 * lap, 0),
        unruly=jnp.where(fresh, start.unruly, search.best.unruly | (search.step == _Step.NOISE_ALONE)),
    )


def _first_wavelet(rules: Rules, start: Start, data: Observed, best: State, null: State) -> Array:
    values, taps = full_model.centred(data, null), len(best.wavelet)

    def window() -> Array:
        place = starts.energetic_window(jnp.where(start.unruly, null.innovations, values), taps, start.k)
        wavelet = lax.dynamic_slice_in_dim(arrays.pad(values, 0, taps), place, taps)
        return arrays.when(start.source == Source.RELAXED, relaxed, wavelet)

    def relaxed(wavelet: Array) -> Array:
        flat = Observed(values, data.weights.ravel())
        return student_t.iterate(flat, student_t.start_from(wavelet, flat), 10, ("alpha",)).params.wavelet

    def pruned() -> Array:
        return starts.stacked(full_model.centred(data, best), starts.strongest(best.signal, start.k))

    sources = [window, lambda: starts.zero_phase(values, taps), pruned, lambda: best.wavelet]
    wavelet = lax.switch(jnp.maximum(start.source - 1, 0), sources)
    wavelet = starts.turned(wavelet, start.delay.astype(values.dtype), math.pi * start.phase.astype(values.dtype))
    if rules.positive:  # Positive spikes skew the matched filter's output upward.
        wavelet *= jnp.where(jnp.sum(arrays.back_project(values, wavelet) ** 3) < 0, -1, 1)
    return wavelet


def _after(search: _Search, start: Start, run: _Run, effort: Array) -> _Search:
    step, best = search.step, search.best
    gain = jnp.where(step == _Step.NOISE_ALONE, -jnp.inf, run.score - best.score)
    # A margin, so that rounding never chooses between equal runs. The slow run wins ties.
    taken = gain > jnp.where(step == _Step.SLOW, -_SAME_SCORE * (1 + jnp.sum(run.state.signal != 0)) ** 0.5, 0.5)
    same_shape = starts.likeness(run.trimmed, best.trimmed) > _SAME_SHAPE
    votes = jnp.where(same_shape, search.votes + (start.source != Source.BEST), jnp.where(taken, 1, search.votes))
    streak = jnp.where(gain > _SAME_SCORE, 0, search.streak + ((step == _Step.VARIED) | (gain > -_SAME_SCORE)))
    tried = search.tried + 1
    finished = jnp.select(
        [step == _Step.FRESH, step == _Step.VARIED],
        [
            (tried >= jnp.maximum(effort * len(_FRESH), 2)) | (streak + 1 >= _AGREEING_STARTS * effort) & (tried >= 2),
            (tried >= 4 * effort * len(_VARIED)) | (streak >= effort * len(_VARIED)),
        ],
        True,
    )
    return _Search(
        step + finished,
        search.number + 1,
        jnp.where(finished, 0, tried),
        jnp.where(finished, 0, streak),
        votes,
        search.capped | full_model.needs_float64(run.state),
        arrays.select(taken, run, best),
        arrays.select(step == _Step.NOISE_ALONE, run, search.null),
    )
