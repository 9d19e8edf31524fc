"""The blind search: anneal from many wavelets, and keep the run of greatest merit.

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
from jbg._numerics import arrays
from jbg.deconvolution import chain, density, noise, population, schedule, starts, wavelet, wavelet_prior
from jbg.deconvolution.chain import Wavelet
from jbg.deconvolution.model import Problem, Rules, State
from jbg.deconvolution.schedule import Stage
from jbg.estimation.student_t import energetic_window
from jbg.status import Status


class Source(IntEnum):
    """Where a run's first wavelet comes from."""

    WINDOW = 0  # the data's k-th most energetic window
    SPECTRUM = 1  # the data's amplitude spectrum
    PRUNED = 2  # the data under the parent's k strongest events
    PARENT = 3  # the parent's wavelet


class Parent(IntEnum):
    """The earlier run that a start builds on."""

    BEST = 0
    FREE = 1  # the best with free events


class Start(NamedTuple):
    """A run.

    Attributes:
        delay, phase, width: The source is delayed by these samples, turned by these half turns, and tapered to this
            share of the length.
        inherits: The run is rigid or free as its parent was, whatever its stage says.
        white: It starts with white noise even if its parent, whose wavelet it takes, did not.
    """

    source: Any
    stage: Stage
    k: Any = 0
    delay: Any = 0.0
    phase: Any = 0.0
    width: Any = 1.0
    parent: Any = Parent.BEST
    inherits: Any = False
    white: Any = False


class Round(NamedTuple):
    """Starts that are tried in turn, `laps` times at most, until `patience` runs in a row have confirmed the parent.

    A fresh start confirms it by matching it, and any other by not beating it. A round for the `rival` is skipped
    where free events are clearly no match for rigid ones.
    """

    starts: Any
    laps: int = 1
    patience: int = 1
    fresh: bool = False
    rival: bool = False


_RIGID = Stage(rigid=True, cooling=1.5, settling=8, white=3, held=0)
_FREE = Stage(cooling=1.5, settling=10, white=5, held=10, climbs=3)
_PATIENT = _FREE._replace(cooling=1.35, settling=24, white=12)
_QUICK = _RIGID._replace(cooling=1.7, settling=6, white=2)
_SLOW = _RIGID._replace(cooling=1.3, settling=50)

ROUNDS = (
    Round([Start(Source.PARENT, schedule.NULL_MODEL)]),
    Round(
        [
            Start(Source.WINDOW, _RIGID, k=0),
            Start(Source.WINDOW, _RIGID._replace(white=0), k=0),
            Start(Source.SPECTRUM, _RIGID),
            Start(Source.WINDOW, _RIGID, k=1),
            Start(Source.SPECTRUM, _RIGID, phase=0.5),
            Start(Source.WINDOW, _RIGID, k=2),
            Start(Source.WINDOW, _RIGID, k=0, width=0.5),
            Start(Source.SPECTRUM, _RIGID, phase=0.25),
            Start(Source.WINDOW, _RIGID._replace(white=0), k=1),
            Start(Source.WINDOW, _RIGID._replace(white=0), k=3),
            Start(Source.SPECTRUM, _RIGID, phase=0.75),
            Start(Source.WINDOW, _RIGID, k=4),
        ],
        patience=2,
        fresh=True,
    ),
    Round(
        [
            *(Start(Source.PRUNED, _QUICK, k=k) for k in (1, 2, 4, 32)),
            *(Start(Source.PARENT, _QUICK, delay=delay) for delay in (1.0, -1.0, 0.5, -0.5)),
        ],
        laps=4,
        patience=8,
    ),
    Round([Start(Source.PARENT, _FREE)]),
    Round(
        [
            Start(Source.PARENT, _PATIENT, parent=Parent.FREE),
            Start(Source.SPECTRUM, _PATIENT, parent=Parent.FREE, width=0.3),
            Start(Source.PARENT, _PATIENT, parent=Parent.FREE, width=0.6, white=True),
            Start(Source.WINDOW, _PATIENT._replace(white=0), parent=Parent.FREE, k=0, width=0.5),
            Start(Source.WINDOW, _PATIENT, parent=Parent.FREE, k=1, width=0.4),
            Start(Source.PRUNED, _PATIENT, parent=Parent.FREE, k=32, width=0.5, white=True),
            Start(Source.PARENT, _RIGID, parent=Parent.FREE),
        ],
        laps=3,
        patience=7,
        rival=True,
    ),
    Round([Start(Source.PARENT, _SLOW, inherits=True)]),
)
_PARSIMONY = 0.8  # the share of the rigid events below which free ones are rivals
_SMOOTH = 0.85  # Under a wavelet smoother than this, rigid events imitate any shape cheaply, so free ones always are.
_LEAST_GAIN = 0.5  # so that rounding never chooses between equal runs
_SAME_SHAPE = 0.95  # a correlation
_WINDOWS_A_LAP, _PHASE_A_LAP = 5, 0.1  # With more effort the fresh starts come round again, moved on by these.


class Learned(NamedTuple):
    """An estimated wavelet of unit energy, and the search's `jbg.Status` for it.

    `rigid_odds` are the log odds that the search found for rigid events on the grid, over free ones, and
    `coloured` says that it did best to take the noise for coloured from the start.
    """

    wavelet: Any
    status: Any
    rigid_odds: Any
    coloured: Any


LEARNED_RANKS = Learned(wavelet=1, status=0, rigid_odds=0, coloured=0)


class _Run(NamedTuple):
    """What later starts need of a run. `delay` is what would put its events on the grid."""

    evidence: Array
    merit: Array
    wavelet: Array
    delay: Array
    amplitudes: Array
    event_count: Array
    centred: Array
    innovations: Array
    rigid: Array
    coloured: Array


class _Search(NamedTuple):
    round: Array
    runs: Array  # in all
    tried: Array  # in this round
    confirmed: Array  # since the last real gain
    votes: Array  # runs from the data that ended with the best wavelet's shape
    rigid_merit: Array  # the best of a rigid run
    best: _Run
    free: _Run
    null: _Run


def find_wavelet(rules: Rules, taps: int, problem: Problem, key: Array, effort: Array) -> Learned:
    """Run the rounds on rows of cleaned data."""
    seed = streams.seed_of(key)
    dtype = problem.trace.dtype

    def attempt(search: _Search) -> _Search:
        start, parent = _next_start(search, effort)
        state = chain.init(problem, _first_wavelet(rules, start, parent, search.null), start.stage.rigid)
        state, _ = schedule.run(
            rules, Wavelet.MAXIMISE, problem, streams.fold_in(seed, search.runs), state, start.stage
        )
        return _after(search, start, parent, _appraised(rules, problem, state, start.stage), effort)

    zero = jnp.int32(0)
    no = jnp.array(False)
    lowest = jnp.array(-jnp.inf, dtype)
    none = _Run(
        evidence=lowest,
        merit=lowest,
        wavelet=jnp.eye(taps, dtype=dtype)[0],
        delay=jnp.zeros((), dtype),
        amplitudes=jnp.zeros(len(problem.possible), dtype),
        event_count=zero,
        centred=problem.trace.ravel(),
        innovations=problem.trace.ravel(),
        rigid=no,
        coloured=no,
    )
    first = _Search(
        round=zero,
        runs=zero,
        tried=zero,
        confirmed=zero,
        votes=zero,
        rigid_merit=lowest,
        best=none,
        free=none,
        null=none,
    )
    search = lax.while_loop(lambda search: search.round < len(ROUNDS), attempt, first)
    status = _outcomes.first_status(
        (~(search.best.evidence > search.null.evidence + density.LEAST_EVIDENCE), Status.NO_SPIKES),
        (search.votes < 2, Status.DISAGREEMENT),
    )
    return Learned(search.best.wavelet, status, search.rigid_merit - search.free.merit, search.best.coloured)


def _appraised(rules: Rules, problem: Problem, state: State, stage: Stage) -> _Run:
    simplified, cost = wavelet_prior.simplified(state.wavelet, single_kernel(wavelet.information)(state))
    evidence = single_kernel(partial(density.log_evidence, rules))(problem, state) - cost
    amplitudes = population.amplitudes(state)
    turns = math.tau * state.events.delay
    return _Run(
        evidence=evidence,
        merit=density.merit(evidence, state),
        wavelet=simplified,
        delay=jnp.arctan2(arrays.matmul(amplitudes**2, jnp.sin(turns)), arrays.matmul(amplitudes**2, jnp.cos(turns)))
        / math.tau,
        amplitudes=amplitudes,
        event_count=state.listed.length,
        centred=noise.centred(problem, state),
        innovations=problem.seen.ravel() * noise.innovations(problem, state),
        rigid=state.rigid,
        coloured=stage.white == 0,
    )


def _round(index: Array) -> Round:
    """A round, with the number of its starts in place of them."""
    return schedule.row_of([row._replace(starts=len(row.starts)) for row in ROUNDS], index)


def _next_start(search: _Search, effort: Array) -> tuple[Start, _Run]:
    """The next start, and its parent."""
    now = _round(search.round)
    earlier = schedule.row_of(
        [sum(len(row.starts) for row in ROUNDS[:index]) for index in range(len(ROUNDS))], search.round
    )
    lap, place = jnp.divmod(search.tried, now.starts)
    start = schedule.row_of([start for row in ROUNDS for start in row.starts], earlier + place)
    parent = arrays.select(start.parent == Parent.FREE, search.free, search.best)

    stage = arrays.select(start.inherits & ~parent.rigid, _PATIENT._replace(settling=start.stage.settling), start.stage)
    stage = stage._replace(
        white=jnp.where((start.source >= Source.PRUNED) & parent.coloured & ~start.white, 0, stage.white)
    )
    lap = jnp.where(now.fresh, lap, 0)
    start = start._replace(
        # A round of one run spends more effort on that run, and the others on more runs.
        stage=schedule.with_effort(stage, jnp.where(now.starts == 1, effort, 1)),
        k=start.k + _WINDOWS_A_LAP * lap,
        phase=start.phase + jnp.where(start.source == Source.SPECTRUM, _PHASE_A_LAP * lap, 0),
        delay=start.delay + jnp.where((start.source == Source.PARENT) & stage.rigid, parent.delay, 0),
    )
    return start, parent


def _first_wavelet(rules: Rules, start: Start, parent: _Run, null: _Run) -> Array:
    values = null.centred
    taps = len(parent.wavelet)

    def window() -> Array:
        plain = jnp.where(start.stage.white == 0, null.innovations, values)
        return arrays.cut(
            arrays.pad(values, 0, taps), energetic_window(arrays.pad(plain, 0, taps - 1), taps, start.k), taps
        )

    sources = {
        Source.WINDOW: window,
        Source.SPECTRUM: lambda: starts.zero_phase(values, taps),
        Source.PRUNED: lambda: starts.stacked(parent.centred, starts.strongest(parent.amplitudes, start.k)),
        Source.PARENT: lambda: starts.centred(parent.wavelet),
    }
    found = lax.switch(start.source, [sources[source] for source in Source])
    found = starts.turned(found, start.delay.astype(values.dtype), math.pi * start.phase.astype(values.dtype))
    found = starts.tapered(found, start.width.astype(values.dtype))
    if rules.positive:  # Positive events skew the matched filter's output upward.
        found *= jnp.where(jnp.sum(arrays.back_project(values, found) ** 3) < 0, -1, 1)
    return found


def _after(search: _Search, start: Start, parent: _Run, run: _Run, effort: Array) -> _Search:
    """The search once a run has ended."""
    now = _round(search.round)
    null = ~start.stage.events
    merit = jnp.where(null, -jnp.inf, run.merit)
    # The last run is the slowest, so it wins ties.
    tie = density.chance_spread(run.event_count)
    taken = merit > search.best.merit + jnp.where(search.round == len(ROUNDS) - 1, -tie, _LEAST_GAIN)
    best = arrays.select(taken, run, search.best)
    free = arrays.select(~run.rigid & (merit > search.free.merit), run, search.free)

    same_shape = starts.likeness(run.wavelet, search.best.wavelet) > _SAME_SHAPE
    votes = jnp.where(same_shape, search.votes + (start.source != Source.PARENT), jnp.where(taken, 1, search.votes))
    gain = merit - jnp.where(run.rigid & (start.parent == Parent.FREE), search.best.merit, parent.merit)
    confirmed = jnp.where(
        gain > density.SAME_EVIDENCE, 0, search.confirmed + (~now.fresh | (gain > -density.SAME_EVIDENCE))
    )
    tried = search.tried + 1
    exhausted = (tried >= effort * now.laps * now.starts) | (confirmed >= effort * now.patience)
    finished = (now.starts == 1) | (exhausted & (tried >= 2))
    following = search.round + finished
    unrivalled = (
        best.rigid
        & (free.event_count >= _PARSIMONY * best.event_count - 1)
        & (starts.smoothness(best.wavelet) < _SMOOTH)
    )
    return _Search(
        round=following + (finished & _round(jnp.minimum(following, len(ROUNDS) - 1)).rival & unrivalled),
        runs=search.runs + 1,
        tried=jnp.where(finished, 0, tried),
        confirmed=jnp.where(finished, 0, confirmed),
        votes=votes,
        rigid_merit=jnp.where(run.rigid, jnp.maximum(merit, search.rigid_merit), search.rigid_merit),
        best=best,
        free=free,
        null=arrays.select(null, run, search.null),
    )
