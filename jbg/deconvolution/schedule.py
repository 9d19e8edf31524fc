"""A stage of the chain: cool, settle, sample, climb. Schedules are tables of stages."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jbg._backend import streams
from jbg._backend.compiling import single_kernel
from jbg._numerics import arrays
from jbg.deconvolution import chain
from jbg.deconvolution.chain import Control, Phase, Wavelet
from jbg.deconvolution.model import Problem, Rules, State

# While a stage anneals, a free event asks this much more of a neighbour, so that it tries other shapes first. A
# thicket that imitates a shape hardly ever clears, whereas a shape that hides two events soon splits.
_RELUCTANCE = 25.0
_RELUCTANT_SHARE = 0.5  # of the settling, over which that falls to nothing
_FIRST_LEVELS = 3  # steps before the noise's level may vary, or the largest events would pass for bursts
_COLOUR_PERIOD, _BASELINE_PERIOD = 4, 2  # These change slowly, so they are not drawn at every step.
_MOST_STEPS = 5000  # of cooling, should the noise never stop falling
_STALL = 0.5  # Cooling has stalled when a step gains less than this power of the factor that it was allowed.

Keep = Callable[[Problem, Any, Array, State], Any]


class Stage(NamedTuple):
    """A stage starts as if the noise were strong, so that only the plainest events enter.

    Attributes:
        rigid: Whether the events that it starts from nothing with are rigid.
        events: Whether there are events at all. Without them this is the null model.
        cooling: The factor by which the events' signal-to-noise ratio may grow in a step.
        settling: Steps of annealing in which it has stopped growing.
        white: How many of those keep the noise's colour as it was, and the baseline level.
        held: Steps for which the wavelet is held, while the events find their shapes.
        reluctance: What is added to the free events' repulsion at first.
        draws: Steps that then sample, and are recorded.
        climbs: Steps that then climb to a local maximum.
    """

    rigid: Any = False
    events: Any = True
    cooling: Any = 1.4
    settling: Any = 10
    white: Any = 5
    held: Any = 0
    reluctance: Any = _RELUCTANCE
    draws: Any = 0
    climbs: Any = 2


NULL_MODEL = Stage(rigid=True, events=False, settling=4, white=0)


def row_of[Row](table: Sequence[Row], index: Array) -> Row:
    """A table's row, at an index that is only known at run time."""
    return jax.tree.map(lambda *column: jnp.array(column)[index], *table)


def with_effort(stage: Stage, effort: Array) -> Stage:
    """The stage, slower and longer in proportion."""
    settling, white, draws = (
        jnp.ceil(steps * effort).astype(jnp.int32) for steps in (stage.settling, stage.white, stage.draws)
    )
    return stage._replace(cooling=stage.cooling ** (1 / effort), settling=settling, white=white, draws=draws)


class _Run(NamedTuple):
    state: Any
    record: Any
    steps: Array
    drifted: Array  # whether the baseline has had the chance to drift
    settled: Array  # the steps that did not cool


def run(
    rules: Rules,
    mode: Wavelet,
    problem: Problem,
    seed: Array,
    state: State,
    stage: Stage,
    keep: Keep | None = None,
    record: Any = None,
) -> tuple[State, Any]:
    """The state after a stage, and `record` after keep(problem, record, number of the draw, state) at each draw."""
    stage = jax.tree.map(jnp.asarray, stage)
    stage = stage._replace(cooling=stage.cooling.astype(state.wavelet.dtype))

    def advance(run: _Run) -> _Run:
        control, step_seed = single_kernel(_control)(stage, seed, run._replace(state=None, record=None))
        state = chain.step(rules, mode, problem, step_seed, run.state, control)
        record = run.record
        if keep is not None:
            record = arrays.when(
                control.phase == Phase.SAMPLE,
                lambda record: keep(problem, record, run.settled - stage.settling, state),
                record,
            )
        cooled = (state.tuning.snr > run.state.tuning.snr * stage.cooling**_STALL) & (run.steps < _MOST_STEPS)
        cooled &= run.settled < stage.settling - 1
        return _Run(
            state,
            record,
            run.steps + 1,
            run.drifted | (control.drifts & control.baseline),
            run.settled + (~cooled).astype(jnp.int32),
        )

    start = _Run(state, record, steps=jnp.int32(0), drifted=jnp.array(False), settled=jnp.int32(0))
    length = stage.settling + stage.draws + stage.climbs
    end = single_kernel(partial(lax.while_loop, lambda run: run.settled < length, advance))(start)
    return end.state, end.record


def _control(stage: Stage, seed: Array, run: _Run) -> tuple[Control, Array]:
    """What the next step is to do, and its seed."""
    sampled = stage.settling + stage.draws
    annealing = run.settled < stage.settling
    sampling = (run.settled >= stage.settling) & (run.settled < sampled)
    coloured = run.settled >= stage.white
    every_part = (run.steps < _BASELINE_PERIOD) | (run.settled >= sampled) | ~stage.events
    control = Control(
        phase=jnp.select([annealing, sampling], [Phase.ANNEAL, Phase.SAMPLE], Phase.CLIMB).astype(jnp.int32),
        # Whatever heat is left when the annealing ends goes at once.
        cooling=jnp.where(run.settled < stage.settling - 1, stage.cooling, jnp.inf),
        events=jnp.asarray(stage.events),
        reluctance=(stage.reluctance * jnp.maximum(1 - run.settled / (_RELUCTANT_SHARE * stage.settling), 0)).astype(
            stage.cooling.dtype
        ),
        levels=(run.steps >= _FIRST_LEVELS) & stage.events,
        wavelet=run.steps >= stage.held,
        drifts=coloured,
        baseline=every_part | (run.steps % _BASELINE_PERIOD == 0),
        wild=(run.steps >= _FIRST_LEVELS) | ~stage.events,
        repairs=every_part | (run.steps % _COLOUR_PERIOD == 3),
        changes=run.drifted & (every_part | (run.steps % _COLOUR_PERIOD == 2)),
        # Drawn before the drift, the colour would take it for a unit root.
        colour=run.drifted & (every_part | (run.steps % _COLOUR_PERIOD == 1)),
    )
    return control, streams.fold_in(seed, run.steps)
