"""The model's variables and the constants of its priors. `docs/model.md` states it, and `density.py` evaluates it.

    trace = baseline + the events' echoes + the background's + autoregressive noise

The data are rows that share a wavelet: one trace, or pieces of several, each of about unit power. Rows are laid end
to end, so each must end in enough missing samples to keep the next out of reach. An event sits at a site, and site k
starts its wavelet at sample k − (L − 1).
"""

from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from jbg._backend.listing import Listing
from jbg.estimation.bayesian import Priors
from jbg.limits import MOST_ORDER as MOST_ORDER


class Kind(IntEnum):
    """How far an event may depart from the wavelet. Each kind has the freedoms of those before it."""

    NONE = 0
    ON_GRID = 1
    TIMED = 2  # between samples
    STRETCHED = 3
    LOOSE = 4  # and on from here, a kind for each of `LOOSENESS`


# An echo is a sum of modes: the wavelet; its slopes in time, stretch, phase and attenuation; and a cloud of copies.
WAVELET_MODE, DELAY_MODE, STRETCH_MODE, PHASE_MODE, ATTENUATION_MODE, FIRST_CLOUD_MODE = range(6)
MODES = 16
# The slopes' deviation, as a share of the echo. They also let a fit follow small errors of time and stretch.
SLOPE_DEVIATION = 0.15
# The cloud's expected share of an echo's energy: none, then from what shows at 50 dB to another shape altogether.
LOOSENESS = (0.0, 1e-5, 1e-4, 1e-3, 1e-2, 1e-1)
# Where the cloud's copies lie, in spacings. One more is late than early, as codas are.
CLOUD_PLACES = np.arange(MODES - FIRST_CLOUD_MODE) - 4.5
CLOUD_WIDTH = 2.0  # of its bell, in spacings
KINDS = Kind.LOOSE + len(LOOSENESS)

# Dirichlet counts for the shares of each free `Kind`, small enough that a trace's own events soon outweigh them.
# A loose event is as likely to have one looseness as another.
KIND_COUNTS = np.array([0, 0, 0.6, 0.2, 0.2])
# Free events closer than this many radians of the wavelet's frequency would only imitate one of another shape.
CORE_TURN = 1.5
# Within this many of the cloud's spacings they repel each other, as far as the echoes depart from the wavelet.
CROWDING_SPACINGS = 10
GROUP_DURATIONS = 3.5  # Events are a group within this many of the wavelet's root-mean-square durations.
FADED = 0.02  # A decay is over when this share of it is left.
STRETCH_SCALE = 0.2  # of a Laplace prior on the logarithm of the stretch
MOST_STRETCH = 1.0  # in that logarithm; wider echoes would not fit their span

# An event's variance is `spike_var` times one of these sizes: a Gaussian core, and tails as heavy as Cauchy's.
TAIL_WEIGHT = 0.02
SIZES = 10.0 ** np.arange(6)
SIZE_WEIGHTS = np.array([1, *TAIL_WEIGHT * SIZES[:-1] ** -0.5])
SIZE_WEIGHTS /= SIZE_WEIGHTS.sum()
# In some traces most events are alike in size: this share of them, within this deviation of the typical one.
ALIKE_SHARE = 0.9
ALIKE_DEVIATION = 0.15
ALIKE_CHANCE = 0.1  # that a trace is such a one
# The least ratio of a typical event's energy to the noise variance. A haze of fainter ones would be noise.
LEAST_SNR = 10.0

ORDER_COST = 1.0  # what each order of the autoregression takes from the log prior
# The variances that a background of dense small amplitudes may have over that of white noise, and each one's prior
# over that of white noise alone.
BACKGROUNDS = 10.0 ** np.arange(-1, 4.5, 0.5)
BACKGROUND_WEIGHT = 0.1
LENT_WEIGHT = 20.0  # the same for the colour of the trace's gather
LEAST_NOISE = 1e-8  # as a share of the largest squared sample: interpolation is no more exact than that

# What the noise variance may be multiplied by in a block of samples.
LEVEL_BLOCK = 8
LEVELS = 4.0 ** np.arange(8)
BURST_RATE = 2e-3  # the chance that a block leaves the lowest level
# An echo may raise the noise around it by this share of its own power. Each rung beyond that takes `BURST_COST` from
# the log prior, or a burst of coloured noise would be as good as the echo itself.
BURST_SHARE = 0.1
BURST_COST = 10.0

# What it may be multiplied by for a longer time, and what each change takes from the log prior, at the least.
REGIME_BLOCK = 16
REGIMES = 2.0 ** np.arange(-7, 9)
REGIME_COST = 7.0

WILD_RATE = 1e-3  # the chance that a sample has nothing to do with the trace
WILD_REACH = 2  # None has another this near, unless it is a suspect: a run of them would be an echo or a burst.
WILDEST = 1e6  # the greatest size of a wild sample

JUMP_COST = 12.0  # what a jump of the baseline takes from the log prior, at the least
# Samples between knots, however short the wavelet. With closer ones a smooth drift would be likelier as noise.
LEAST_KNOT_SPACING = 32
# The variances that the baseline's step from knot to knot may have, and their prior. Most traces do not drift.
DRIFT_VARS = np.array([0, *np.logspace(-7.5, 0, 7)])
DRIFT_WEIGHTS = np.array([0.93, *[0.01] * 7])


def _deviations() -> np.ndarray:
    """For each kind, each mode's prior deviation in an event of unit variance; 0 where it has no such mode."""
    bell = np.exp(-((CLOUD_PLACES / CLOUD_WIDTH) ** 2) / 2)
    table = np.zeros((KINDS, MODES))
    table[Kind.ON_GRID :, WAVELET_MODE] = 1
    table[Kind.TIMED :, DELAY_MODE] = SLOPE_DEVIATION
    table[Kind.STRETCHED :, STRETCH_MODE] = SLOPE_DEVIATION
    table[Kind.LOOSE :, [PHASE_MODE, ATTENUATION_MODE]] = SLOPE_DEVIATION
    table[Kind.LOOSE :, FIRST_CLOUD_MODE:] = np.sqrt(np.outer(LOOSENESS, bell / bell.sum()))
    return table


def _level_steps() -> np.ndarray:
    """The chance of each level after each. A raised one keeps half its chance for each rung away, or ends."""
    rungs = np.arange(len(LEVELS))
    steps = 0.4 ** np.abs(rungs[:, None] - rungs)
    steps[1:, 0] += 0.2
    steps[0] = [1 - BURST_RATE, *[BURST_RATE / rungs[-1]] * rungs[-1]]
    return steps / steps.sum(1, keepdims=True)


LEVEL_STEPS = _level_steps()
DEVIATIONS = _deviations()
MODE_COUNTS = np.count_nonzero(DEVIATIONS, 1).astype(np.int32)


class Rules(NamedTuple):
    """What only the user knows about the events. It is static."""

    positive: bool = False
    min_distance: int = 1


class Samples(NamedTuple):
    """Cleaned data. Each field has an entry a sample, which is 0 where the sample is missing.

    Attributes:
        trace: The values, with a guess in place of each suspect.
        recorded: The values.
        suspect: 1 where a sample is taken for wild at first.
        seen: 1 where it is observed.
        rail: 1 where it is on the upper rail, and −1 where it is on the lower.
        rounding_var: The variance of its rounding.
        known_var: That of the noise's innovations, if the user knows it.
        log_scale: The logarithm of what the raw value was divided by.
    """

    trace: Array
    recorded: Array
    suspect: Array
    seen: Array
    rail: Array
    rounding_var: Array
    known_var: Array
    log_scale: Array


class KnownColour(NamedTuple):
    """The noise's order, or −1; and a whitener that the trace's gather has lent, or zeros."""

    order: Any
    whitener: Any


class Problem(NamedTuple):
    """What a chain is given.

    Attributes:
        trace, seen: As in `Samples`, a row for each piece.
        recorded, rail: The same, with the rows end to end.
        suspect: Whether a sample starts wild.
        possible: For each site, whether its wavelet reaches an observed sample.
        sample_count, site_count: How many samples are observed, and how many sites are possible.
        peak_power: The largest squared sample.
        least_noise_var: Where the noise variance's prior is cut off.
        known_var: The variance of the noise's innovations, or 0 if it is not known.
    """

    trace: Array
    seen: Array
    recorded: Array
    suspect: Array
    rail: Array
    possible: Array
    sample_count: Array
    site_count: Array
    peak_power: Array
    priors: Priors
    least_noise_var: Array
    known_var: Array
    known: KnownColour


class Event(NamedTuple):
    """One event, or one for each site. Where the kind is NONE, the other fields mean nothing.

    Attributes:
        delay: Its time after its site, within half a sample. 0 on the grid.
        stretch: The logarithm of its stretch about the wavelet's peak. 0 unless its kind is stretched.
        size: An index into `SIZES`.
        coefficients: One for each mode; 0 for those that its kind lacks.
    """

    kind: Any
    delay: Any
    stretch: Any
    size: Any
    coefficients: Any


class Geometry(NamedTuple):
    """The scales of the modes. They are read off a chain's first wavelet, and then held.

    Attributes:
        peak: The tap about which echoes stretch.
        frequency: The norm of the wavelet's slope in time: its root-mean-square frequency, in radians a sample.
        pole: Its decay from sample to sample, if it is a rise and a decay, and else 0.
        sharpness: Its frequency with that decay undone.
        duration: Its root-mean-square duration, with that decay undone too.
        stretch_gain: The norm of its slope in stretch.
        spacing: Samples between the cloud's copies.
    """

    peak: Array
    frequency: Array
    pole: Array
    sharpness: Array
    duration: Array
    stretch_gain: Array
    spacing: Array


class Shapes(NamedTuple):
    """What it takes to draw any echo of one wavelet: fine tables of it and of its Hilbert transform, a row each.

    Past the wavelet's last tap, each sample is `decay` times the one before.
    """

    tables: Array
    geometry: Geometry
    decay: Array


class Transient(NamedTuple):
    """The part of a searched wavelet that is a rise and a decay, with these time constants. Most have no height."""

    height: Any
    rise: Any
    fall: Any


class Noise(NamedTuple):
    """Autoregressive noise.

    Attributes:
        whitener: 1, −a₁, ..., −aₚ for noise[k] = Σ aᵢ noise[k − i] + innovation, padded with zeros.
        colour: Its order; or past `MOST_ORDER`, one of the colours that have no coefficients to fit.
        variance: That of the innovations, at the lowest level.
        excess: That over the variance of the noise's own, where the colour has a background.
        levels: For each block, an index into `LEVELS`.
        log_volume: The posterior volume of the coefficients, as in `Regression`.
        weights: Each innovation's relative precision. From the levels and the tuning's weights.
    """

    whitener: Array
    colour: Array
    variance: Array
    excess: Array
    levels: Array
    log_volume: Array
    weights: Array


class Baseline(NamedTuple):
    """A random walk on evenly spaced knots, joined by straight lines.

    Attributes:
        knots: A row of levels for each row of data.
        drift: An index into `DRIFT_VARS`.
        log_volume: The posterior volume of the knots, as in `Regression`.
        tangents: Its level and its slope at each sample. From the knots.
    """

    knots: Array
    drift: Array
    log_volume: Array
    tangents: Array


class Repairs(NamedTuple):
    """Each sample's true value, which is the recorded one unless it is `wild` or on a rail."""

    values: Array
    wild: Array


class Tuning(NamedTuple):
    """What a chain sets from the data while it anneals, and holds while it samples.

    Attributes:
        weights: Each innovation's relative precision, with the rows end to end.
        least_spike_var: Where the prior of `spike_var` is cut off.
        regimes, jumps: At each sample, the regime's share in that weight, and the sum of the baseline's jumps.
        regime_cost, jump_cost: What those take from the log prior.
        ceilings: For each block, the rung of `LEVELS` that the echoes there account for.
        background_wavelet: The wavelet that the background passes through.
        repulsion: What each crowded pair of free events takes from the log prior.
        hot_var: The moves see at least this much noise. It falls to 0 as the chain cools.
        snr: The ratio of a typical event's energy to the noise that the moves see.
        rate: Events a site, which sets the number of moves.
        loose_share: The share of events that are loose, which sets the number that reshape.
    """

    weights: Array
    least_spike_var: Array
    hot_var: Array
    snr: Array
    rate: Array
    loose_share: Array
    repulsion: Array
    regimes: Array
    regime_cost: Array
    jumps: Array
    jump_cost: Array
    background_wavelet: Array
    ceilings: Array


class State(NamedTuple):
    """A chain's state. The rate and the kinds' shares are integrated out.

    A `rigid` trace is the papers' own case: every event is on the grid, has the wavelet's shape and the first size,
    and the noise has no bursts. In a free one, no event is on the grid. A step leaves this choice as it is.

    A search takes the wavelet for its `transient`, plus anything in its first `free_taps`.

    `alike` says that most events are of one size, where they are not the papers' normal ones.

    The tables of `shapes` follow from the wavelet. `listed`, `counts` and `echoes` follow from the events: their
    sites, their number of each `Kind`, and their sum at each sample from `MOST_ORDER` before the first.
    """

    rigid: Array
    events: Event
    spike_var: Array
    alike: Array
    wavelet: Array
    transient: Transient
    free_taps: Array
    shapes: Shapes
    noise: Noise
    baseline: Baseline
    repairs: Repairs
    tuning: Tuning
    listed: Listing
    counts: Array
    echoes: Array
