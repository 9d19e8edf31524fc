"""The blind search: anneal from many wavelets, and keep the run of greatest evidence.

One loop makes every run, so that XLA compiles a run once.
"""

import math
from enum import IntEnum
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jbg import _outcomes
from jbg._backend import streams
from jbg._backend.compiling import single_kernel
from jbg._numerics import arrays, toeplitz
from jbg.deconvolution import chain, density, noise, occam, population, schedule, starts, wavelet
from jbg.deconvolution.averaging import EVIDENCE
from jbg.deconvolution.chain import Wavelet
from jbg.deconvolution.model import Problem, Rules
from jbg.deconvolution.schedule import Stage
from jbg.status import Status


class Source(IntEnum):
    """Where a run's first wavelet comes from."""

    WINDOW = 0  # the data's k-th most energetic window
    SPECTRUM = 1  # the data's amplitude spectrum
    PRUNED = 2  # the data under the k strongest events so far
    BEST = 3  # the best wavelet so far


class Start(NamedTuple):
    """A run: its source, then a delay in samples and a phase in half turns, and its stage."""

    source: Any
    k: Any = 0
    delay: Any = 0.0
    phase: Any = 0.0
    width: Any = 1.0
    switches: Any = False
    stage: Stage = Stage()


class Round(NamedTuple):
    """Starts that are tried in turn, `laps` times at most, until `patience` of them confirm the best run.

    In a round of fresh starts a run confirms the best by matching it; in the others, by not beating it.
    """

    starts: tuple[Start, ...]
    laps: int = 1
    patience: int = 1
    fresh: bool = False


_RIGID = Stage(rigid=True, held=0)
ROUNDS = (
    Round((Start(Source.BEST, stage=schedule.NULL_MODEL),)),
    Round(
        (
            Start(Source.WINDOW, k=0, stage=_RIGID),
            Start(Source.SPECTRUM, width=0.3),
            Start(Source.WINDOW, k=0, stage=_RIGID._replace(white=0)),
            Start(Source.WINDOW, k=1, stage=_RIGID),
            Start(Source.WINDOW, k=0, width=0.5, stage=Stage(white=0)),
            Start(Source.SPECTRUM, stage=_RIGID),
            Start(Source.SPECTRUM, phase=0.5, stage=_RIGID),
            Start(Source.WINDOW, k=2, stage=_RIGID),
            Start(Source.WINDOW, k=1, width=0.4),
            Start(Source.SPECTRUM, phase=0.25, stage=_RIGID),
            Start(Source.WINDOW, k=3, stage=_RIGID._replace(white=0)),
            Start(Source.SPECTRUM, phase=0.75, stage=_RIGID),
        ),
        patience=2,
        fresh=True,
    ),
    Round(
        (
            Start(Source.BEST, switches=True),
            *(Start(Source.PRUNED, k=k) for k in (1, 2, 4, 32)),
            *(Start(Source.BEST, delay=delay) for delay in (1.0, -1.0, 0.5, -0.5)),
        ),
        laps=4,
        patience=9,
    ),
    Round((Start(Source.BEST, stage=Stage(cooling=1.2, settling=60)),)),
)
_SAME_EVIDENCE = 3.0
_LEAST_GAIN = 0.5  # so that rounding never chooses between equal runs
_SAME_SHAPE = 0.95  # a correlation
_WINDOWS_A_LAP, _PHASE_A_LAP = 5, 0.1  # With more effort the fresh starts come round again, moved on by these.


class Learned(NamedTuple):
    """An estimated wavelet of unit energy, and the search's `jbg.Status` for it."""

    wavelet: Any
    status: Any


class _Run(NamedTuple):
    evidence: Array
    wavelet: Array
    simplified: Array
    amplitudes: Array
    centred: Array
    innovations: Array
    coloured: Array
    rigid: Array


class _Search(NamedTuple):
    round: Array
    runs: Array  # in all
    tried: Array  # in this round
    confirmed: Array  # since the last real gain
    votes: Array  # runs from the data that ended with the best wavelet's shape
    best: _Run
    null: _Run


def find_wavelet(rules: Rules, taps: int, problem: Problem, key: Array, effort: Array) -> Learned:
    """Run the rounds on rows of cleaned data."""
    seed, dtype = streams.seed_of(key), problem.trace.dtype

    def attempt(search: _Search) -> _Search:
        start = _next_start(search, effort)
        state = chain.init(problem, _first_wavelet(rules, start, search), start.stage.rigid)
        state, _ = schedule.run(rules, Wavelet.MAXIMISE, problem, streams.fold_in(seed, search.runs), state, start.stage)
        simplified, cost = occam.simplified(state.wavelet, toeplitz.matrix(single_kernel(wavelet.information)(state)))
        run = _Run(
            evidence=single_kernel(partial(density.appraise, rules))(problem, state).log_evidence - cost,
            wavelet=state.wavelet,
            simplified=simplified,
            amplitudes=population.amplitudes(state),
            centred=noise.centred(problem, state),
            innovations=problem.seen.ravel() * noise.innovations(problem, state),
            coloured=start.stage.white == 0,
            rigid=state.rigid,
        )
        return _after(search, start, run, effort)

    impulse, samples, zero = jnp.eye(taps, dtype=dtype)[0], problem.trace.ravel(), jnp.int32(0)
    none = _Run(jnp.array(-jnp.inf, dtype), impulse, impulse, jnp.zeros(len(problem.possible), dtype), samples, samples, jnp.array(False), jnp.array(False))
    first = _Search(round=zero, runs=zero, tried=zero, confirmed=zero, votes=zero, best=none, null=none)
    search = lax.while_loop(lambda search: search.round < len(ROUNDS), attempt, first)
    status = _outcomes.first_status(
        (~(search.best.evidence > search.null.evidence + EVIDENCE), Status.NO_SPIKES),
        (search.votes < 2, Status.DISAGREEMENT),
    )
    return Learned(search.best.simplified, status)


def _round(search: _Search) -> Round:
    """The present round, with the number of its starts in place of them."""
    return schedule.row_of([row._replace(starts=len(row.starts)) for row in ROUNDS], search.round)


def _next_start(search: _Search, effort: Array) -> Start:
    now = _round(search)
    earlier = jnp.sum(jnp.array([len(row.starts) for row in ROUNDS]) * (jnp.arange(len(ROUNDS)) < search.round))
    lap, place = jnp.divmod(search.tried, now.starts)
    start = schedule.row_of([start for row in ROUNDS for start in row.starts], earlier + place)
    lap = jnp.where(now.fresh, lap, 0)
    # A round of one run spends more effort on that run, and a variation starts its noise as the best run did.
    start = start._replace(stage=start.stage._replace(held=jnp.where(now.fresh, start.stage.held, jnp.where(search.best.rigid & ~start.switches, 0, start.stage.held))))
    stage = schedule.with_effort(start.stage, jnp.where(now.starts == 1, effort, 1))
    return start._replace(
        k=start.k + _WINDOWS_A_LAP * lap,
        phase=start.phase + jnp.where(start.source == Source.SPECTRUM, _PHASE_A_LAP * lap, 0),
        stage=stage._replace(white=jnp.where(~now.fresh & search.best.coloured, 0, stage.white), rigid=jnp.where(now.fresh | ~stage.events, stage.rigid, search.best.rigid ^ start.switches)),
    )


def _first_wavelet(rules: Rules, start: Start, search: _Search) -> Array:
    best, values = search.best, search.null.centred
    taps = len(best.wavelet)

    def window() -> Array:
        plain = jnp.where(start.stage.white == 0, search.null.innovations, values)
        return arrays.cut(arrays.pad(values, 0, taps), starts.energetic_window(plain, taps, start.k), taps)

    sources = {
        Source.WINDOW: window,
        Source.SPECTRUM: lambda: starts.zero_phase(values, taps),
        Source.PRUNED: lambda: starts.stacked(best.centred, starts.strongest(best.amplitudes, start.k)),
        Source.BEST: lambda: starts.centred(best.simplified),
    }
    found = lax.switch(start.source, [sources[source] for source in Source])
    found = starts.turned(found, start.delay.astype(values.dtype), math.pi * start.phase.astype(values.dtype))
    found = starts.tapered(found, start.width)
    if rules.positive:  # Positive events skew the matched filter's output upward.
        found *= jnp.where(jnp.sum(arrays.back_project(values, found) ** 3) < 0, -1, 1)
    return found


def _after(search: _Search, start: Start, run: _Run, effort: Array) -> _Search:
    """The search once a run has ended."""
    now, best = _round(search), search.best
    gain = jnp.where(start.stage.events, run.evidence - best.evidence, -jnp.inf)
    # The last run is the slowest, so it wins ties. Chance moves the evidence by more, the more events there are.
    tie = _SAME_EVIDENCE * jnp.sqrt(1.0 + jnp.sum(run.amplitudes != 0))
    taken = gain > jnp.where(search.round == len(ROUNDS) - 1, -tie, _LEAST_GAIN)
    same_shape = starts.likeness(run.simplified, best.simplified) > _SAME_SHAPE
    votes = jnp.where(same_shape, search.votes + (start.source != Source.BEST), jnp.where(taken, 1, search.votes))
    confirmed = jnp.where(gain > _SAME_EVIDENCE, 0, search.confirmed + (~now.fresh | (gain > -_SAME_EVIDENCE)))
    tried = search.tried + 1
    exhausted = (tried >= effort * now.laps * now.starts) | (confirmed >= effort * now.patience)
    finished = (now.starts == 1) | (exhausted & (tried >= 2))
    return _Search(
        round=search.round + finished,
        runs=search.runs + 1,
        tried=jnp.where(finished, 0, tried),
        confirmed=jnp.where(finished, 0, confirmed),
        votes=votes,
        best=arrays.select(taken, run, best),
        null=arrays.select(start.stage.events, search.null, run),
    )
