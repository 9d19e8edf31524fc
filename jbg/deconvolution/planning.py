"""What stays the same through a sweep: the size of its windows, their scanner, and their number of moves."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jbg._backend.compiling import single_kernel
from jbg._backend.devices import VECTOR
from jbg._numerics import arrays
from jbg.deconvolution import echoes, noise, population, tails, window
from jbg.deconvolution.model import MOST_ORDER, Problem, Rules, State
from jbg.deconvolution.proposals import CELLS, Scanner
from jbg.deconvolution.window import Medium

_TAPS_A_STRIDE = 32  # A window is about as wide as a smooth wavelet is long,
_CELL_TURN = 0.7  # provided that the whitened wavelet turns by no more radians than this in a cell.
# Free events get this many reshapings for each placing, if none of them is loose and if all are.
_LEAST_RESHAPINGS, _MOST_RESHAPINGS = 1.0, 4.0


class Manner(NamedTuple):
    """`anneals` and `greedy` are as in `moves.Setting`. `reluctance` adds to the events' repulsion."""

    anneals: Array
    greedy: Array
    reluctance: Array


class Plan(NamedTuple):
    """What stays the same through a sweep. Arrays are padded by `width`, so that a window may overhang the ends."""

    manner: Manner
    turns: Array  # moves in each window
    reshapings: Array  # how many of them, at the start, reshape an event
    width: int  # the most sites that a window can have
    reach: int  # the sites from which an event outside it can repel one inside
    samples: int  # that its sites can touch
    medium: Medium
    far_pulls: Array  # for each sample, the weighted innovations from there on against a decay, as they first were
    scanner: Scanner
    possible: Array
    site_count: Array
    potential: Array  # for each distance
    both_ways: Array  # and for each signed distance


def plan_of(rules: Rules, problem: Problem, state: State, errors: Array, manner: Manner, uniform: Array) -> Plan:
    """`errors` are the state's innovations, and `uniform` has two entries."""
    taps = len(state.wavelet)
    width = (CELLS + 1) * _most_stride(taps)
    reach = population.reach(rules, taps, len(problem.possible))
    samples = width + window.support(taps)
    medium = window.medium_of(state, samples, overhang=(width, 2 * width + VECTOR))
    pulls = medium.roots**2 * overhung(errors, taps, width)
    potential = population.pair_potential(rules, state, width + reach + 1, manner.reluctance)
    stride = stride_of(state)
    reshapings, turns = _turns(state, stride, uniform)
    return Plan(
        manner=manner,
        turns=turns,
        reshapings=reshapings,
        width=width,
        reach=reach,
        samples=samples,
        medium=medium,
        far_pulls=tails.accumulated(pulls[::-1], state.shapes.decay)[::-1],
        scanner=_scanner(medium, stride),
        possible=arrays.pad(problem.possible, width, width),
        site_count=problem.site_count,
        potential=potential,
        both_ways=jnp.concatenate([potential[:0:-1], potential]),
    )


def stride_of(state: State) -> Array:
    """The sites in a cell."""
    most = _most_stride(len(state.wavelet))
    if most == 1:
        return jnp.int32(1)
    whitened = noise.whitened_wavelet(state)
    steps = jnp.diff(whitened)
    turn = jnp.sqrt(arrays.matmul(steps, steps) / arrays.matmul(whitened, whitened))
    return jnp.clip(_CELL_TURN / turn, 1, most).astype(jnp.int32)


def _most_stride(taps: int) -> int:
    return max(taps // _TAPS_A_STRIDE, 1)


def overhung(samples: Array, taps: int, width: int) -> Array:
    return arrays.pad(echoes.by_span(samples, taps, MOST_ORDER), width, 2 * width + VECTOR)


def _scanner(medium: Medium, stride: Array) -> Scanner:
    def fill(cell: Array, rows: Array) -> Array:
        return arrays.put(rows, cell, window.copy_at(medium, cell * stride + lax.div(stride, jnp.int32(2))))

    blank = jnp.zeros((CELLS + 1, len(medium.copy) // 2), medium.copy.dtype)
    rows = lax.fori_loop(jnp.int32(0), jnp.int32(CELLS), fill, blank)
    columns = single_kernel(jnp.transpose)(rows)
    return Scanner(columns, columns**2, stride)


def _turns(state: State, stride: Array, uniform: Array) -> tuple[Array, Array]:
    """How many moves in each window reshape an event, and how many there are in all. Fractions round at random.

    There is a placing for each event that a window is expected to hold, and one more. A rigid event has no shape,
    and needs a reshaping only to move within its cell.
    """
    placings = 1 + state.tuning.rate * CELLS * stride
    free = _LEAST_RESHAPINGS + (_MOST_RESHAPINGS - _LEAST_RESHAPINGS) * state.tuning.loose_share
    reshapings = placings * jnp.where(state.rigid, stride > 1, free)
    placings, reshapings = (jnp.stack([placings, reshapings]) + uniform).astype(jnp.int32)
    return reshapings, placings + reshapings
