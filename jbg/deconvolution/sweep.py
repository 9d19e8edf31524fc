"""A sweep of moves over the whole trace, window by window, from a random start."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jbg._backend.compiling import single_kernel
from jbg._numerics import arrays
from jbg.deconvolution import echoes, planning, screening, visiting
from jbg.deconvolution.model import Event, Problem, Rules, State
from jbg.deconvolution.planning import Manner, Plan
from jbg.deconvolution.visiting import Part, View


class Swept(NamedTuple):
    """The events, their counts, and the innovations that they leave."""

    events: Event
    counts: Array
    errors: Array


class _Progress(NamedTuple):
    """`residual` is padded by the width, and `events.kind` by the width and the reach.

    From the window's last sample on, `residual` is as it first was. The moves have since added a decay to the
    innovations there, which starts at `far_change`.
    """

    events: Event
    counts: Array
    residual: Array
    far_change: Array


def sweep(
    rules: Rules, problem: Problem, state: State, errors: Array, seed: Array, uniform: Array, manner: Manner
) -> Swept:
    """Move the events. `errors` are the state's innovations, and `uniform` has three entries."""
    plan = planning.plan_of(rules, problem, state, errors, manner, uniform[1:])
    taps = len(state.wavelet)
    sites = len(problem.possible)
    active = plan.scanner.sites
    first = plan.width - (uniform[0] * active).astype(jnp.int32)
    windows = lax.div(plan.width + sites - first + active - 1, active)
    due, chances = screening.due_windows(rules, state, plan, errors, first, windows, seed)

    def visit(index: Array, now: _Progress) -> _Progress:
        def leave(passed: Array, now: _Progress) -> _Progress:
            return _moved_on(plan, now, first + passed * active + plan.samples - 1, active)

        number = arrays.at(due.places, index)
        view = visiting.view_of(plan, first + number * active, arrays.at(chances, number))
        # A kernel of its own, since newer XLA drops the mark from the loop over a long trace's arrays.
        moved = single_kernel(partial(visiting.visit, rules, problem, state, plan))
        now = _with_part(now, view, moved(view, _part_of(plan, now, view), seed, number))
        following = jnp.where(index + 1 < due.length, arrays.at(due.places, index + 1), windows)
        return lax.fori_loop(number, jnp.where(state.shapes.decay > 0, following, number), leave, now)

    lead = plan.width + plan.reach
    start = _Progress(
        events=state.events._replace(kind=arrays.pad(state.events.kind, lead, lead)),
        counts=state.counts,
        residual=plan.medium.roots * planning.overhung(errors, taps, plan.width),
        far_change=jnp.zeros((), errors.dtype),
    )
    end = lax.fori_loop(jnp.int32(0), due.length, visit, start)
    first_sample = plan.width + taps - 1 + echoes.margin(taps)
    errors = arrays.divide(end.residual, plan.medium.roots)[first_sample:][: len(errors)]
    return Swept(end.events._replace(kind=end.events.kind[lead:][:sites]), end.counts, errors)


def _part_of(plan: Plan, now: _Progress, view: View) -> Part:
    marks = now.events._replace(kind=None)
    events = jax.tree.map(lambda field: arrays.cut(field, view.rows, min(plan.width, len(field))), marks)
    far = view.far_residual + view.medium.roots[-1] * now.far_change
    return Part(
        events=events._replace(kind=arrays.cut(now.events.kind, view.start, plan.width + 2 * plan.reach)),
        counts=now.counts,
        residual=arrays.put(arrays.cut(now.residual, view.start, plan.samples), plan.samples - 1, far),
    )


def _with_part(now: _Progress, view: View, part: Part) -> _Progress:
    starts = Event(kind=view.start, delay=view.rows, stretch=view.rows, size=view.rows, coefficients=view.rows)
    return _Progress(
        events=jax.tree.map(arrays.paste, now.events, starts, part.events),
        counts=part.counts,
        residual=arrays.paste(now.residual, view.start, part.residual[:-1]),
        far_change=arrays.divide(part.residual[-1] - view.far_residual, view.medium.roots[-1]),
    )


def _moved_on(plan: Plan, now: _Progress, last: Array, step: Array) -> _Progress:
    """The progress for a window that ends `step` samples after this `last` one."""
    powers = jnp.append(1, plan.medium.fading[plan.samples :][: plan.width - 1])
    change = jnp.where(jnp.arange(plan.width) < step, now.far_change * powers, 0)
    return now._replace(
        residual=arrays.add_at(now.residual, last, change * arrays.cut(plan.medium.roots, last, plan.width)),
        far_change=now.far_change * arrays.at(powers, step),
    )
