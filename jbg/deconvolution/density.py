"""The model's log joint density, and the evidence by which runs are ranked.

Gaussian variables are measured in their prior deviations, against the standard normal's own normalisation, so that
a block's integral is its density at the mode plus its `log_volume`.
"""

import math

import jax.numpy as jnp
from jax import Array

from jbg._backend.elementary import log_gamma
from jbg._numerics import arrays, regression, toeplitz
from jbg.deconvolution import colour, echoes, levels, model, noise, population, repairs, window
from jbg.deconvolution.model import Event, Kind, Problem, Rules, State

SAME_EVIDENCE = 3.0  # Runs that end this close have found the same thing.
_LEAST_EVIDENCE = 5.0  # by which events must beat the null model
_FEW_EVENTS = 5  # Noise can pass for this many, so they must beat it on Laplace's evidence alone.
# What an explanation must gain for each event. A rigid one pays less, as its normal prior keeps more faint events,
# but starts behind: with few events, chance alone can put them near the grid.
_EVENT_COST = 2.0
_EVENT_ENTROPY = 0.5  # about what Laplace's method misses of a faint event: the other places that it could have
_BURST_ENTROPY = 0.5  # and what it misses besides, of one among positive decays
_MOST_BURST_SNR = 2000.0
_MOST_FORFEIT = 0.5  # of the gain over the null model, or many faint events would lose to none
_RIGID_SHARE = 0.8
_RIGID_COST = 2.0
_GROUPING_SCORE = 3.0  # Events that come in more groups than this many deviations of chance are parts of larger ones.
_LONG_ORDER = 31
_RIDGE = 1e-4  # keeps its equations positive definite in float32


def log_joint(rules: Rules, problem: Problem, state: State) -> Array:
    """ln p(trace, state | wavelet), less a constant. Variances are measured by their logarithms."""
    priors = problem.priors
    return (
        log_likelihood(problem, state)
        + _log_count_prior(problem, state)
        + echoes.over_events(state, lambda _, event, total: total + _log_event_prior(rules, state, event), _zero(state))
        + population.log_variance_prior(state.spike_var, priors.spike_var, 0)
        + population.log_variance_prior(state.noise.variance, priors.noise_var, problem.least_noise_var)
        + arrays.at(colour.log_prior(problem), state.noise.colour)
        - jnp.where(state.noise.colour < colour.ORDERS, jnp.sum(state.noise.whitener[1:] ** 2) / 2, 0)
        + jnp.where(state.rigid, 0, levels.log_prior(state))
        + repairs.log_prior(problem, state)
        + population.log_alike_prior(state.alike)
        - state.tuning.regime_cost
        - state.tuning.jump_cost
        - _repulsion(rules, state)
        + _log_baseline_prior(problem, state)
    )


def log_likelihood(problem: Problem, state: State) -> Array:
    precision = state.noise.weights / state.noise.variance
    squares = precision * noise.innovations(problem, state) ** 2
    return jnp.sum(arrays.times_log(noise.counted(state), precision / math.tau) - squares) / 2


def log_evidence(rules: Rules, problem: Problem, state: State) -> Array:
    """ln p(trace, the events' sites and kinds | wavelet), by Laplace's method about a state at a local maximum.

    Each event's volume is taken as if it stood alone, but for the tail of the one before, which errs against events
    that overlap. Colour that the whitener is too short for is allowed for, or a haze of events would be evident as a
    longer one.
    """
    samples = window.support(len(state.wavelet))
    medium = window.medium_of(state, samples)
    workspace = regression.workspace(samples, model.MODES, state.spike_var.dtype)
    empty = regression.start(workspace, jnp.zeros(samples, workspace.dtype))
    # The slopes carry the uncertainty of the time and the stretch, so these can vary as far as the slopes reach.
    reach = math.sqrt(math.tau) * model.SLOPE_DEVIATION
    log_delay_width = jnp.log(jnp.minimum(reach / state.shapes.geometry.frequency, 1))
    log_stretch_width = jnp.log(reach / state.shapes.geometry.stretch_gain)

    def add_volume(site: Array, event: Event, total: Array) -> Array:
        total += window.add_event(window.cut(medium, site), empty, window.Placed(jnp.int32(0), event)).log_volume
        return total + (event.kind >= Kind.TIMED) * log_delay_width + (event.kind >= Kind.STRETCHED) * log_stretch_width

    volume = echoes.over_events(state, add_volume, state.noise.log_volume + state.baseline.log_volume)
    volume += _shared_tails(state)
    return (
        log_joint(rules, problem, state) + volume + repairs.log_volume(problem, state) + _missed_colour(problem, state)
    )


def merit(rules: Rules, log_evidence: Array, null_evidence: Array | float, state: State) -> Array:
    """What ranks explanations. Laplace's method leaves out the shapes that a free event could also have had, and a
    thicket of rigid events can imitate any shape, so between near equals the one with fewer events wins.

    Positive decays cannot cancel, so they imitate little; and they do come in bursts, which can be split many ways
    unless the noise is slight.
    """
    count = jnp.sum(state.counts)
    hoped = log_evidence + _EVENT_ENTROPY * count
    cost = (_EVENT_ENTROPY + _EVENT_COST * jnp.where(state.rigid, _RIGID_SHARE, 1)) * count
    forfeit = jnp.clip(_MOST_FORFEIT * (hoped - null_evidence), 0, cost)
    adds_up = rules.positive & (state.shapes.decay > 0) & (state.tuning.snr < _MOST_BURST_SNR)
    return hoped + jnp.where(adds_up, _BURST_ENTROPY * count, -forfeit) - _RIGID_COST * state.rigid


def support(log_evidence: Array, event_count: Array) -> Array:
    """The evidence, with the other places that a crowd of events could have."""
    return log_evidence + _EVENT_ENTROPY * jnp.maximum(event_count.astype(log_evidence.dtype) - _FEW_EVENTS, 0)


def is_evident(support: Array, null_evidence: Array) -> Array:
    """Whether events explain the data clearly better than the null model does."""
    return support > null_evidence + _LEAST_EVIDENCE


def chance_spread(event_count: Array) -> Array:
    """How far chance moves the evidence between runs that find the same explanation."""
    return SAME_EVIDENCE * jnp.sqrt(1.0 + event_count)


def _has_groups(state: State, score: float) -> Array:
    """Whether more events closely follow another than a Poisson process has, by this many deviations."""
    count = jnp.sum(state.counts)
    reach = jnp.floor(model.GROUP_DURATIONS * state.shapes.geometry.duration)
    gaps, listed = _gaps(state)
    chance = -jnp.expm1(-reach * count / jnp.sum(noise.counted(state)))
    plausible = count * chance + score * jnp.sqrt(1 + count * chance * (1 - chance))
    return jnp.sum(listed & (gaps <= reach), dtype=count.dtype) > plausible


def has_overlaps(state: State) -> Array:
    """Whether any echo starts before the one before it has ended."""
    gaps, listed = _gaps(state)
    return jnp.any(listed & ((gaps < len(state.wavelet)) | (state.shapes.decay**gaps > model.FADED)))


def is_strained(problem: Problem, state: State, score: float = _GROUPING_SCORE) -> Array:
    """Whether the events come in groups, or need faults of the noise that the trace did not show at first.

    Rigid events that do so have not shown that free ones would do no better.
    """
    faulty = jnp.any(state.repairs.wild & ~problem.suspect) | (state.tuning.regime_cost > 0)
    return faulty | _has_groups(state, score)


def _gaps(state: State) -> tuple[Array, Array]:
    """The sites from each event to the next, and which of those entries mean anything."""
    gaps = jnp.diff(state.listed.places).astype(state.wavelet.dtype)
    return gaps, jnp.arange(1, len(gaps) + 1) < state.listed.length


def _shared_tails(state: State) -> Array:
    """What the volume gains where amplitudes can be traded, as each event's decay overlaps the next one's."""
    decay = state.shapes.decay
    whitened = noise.whitened_wavelet(state)
    peak = jnp.argmax(jnp.abs(state.wavelet))
    far = arrays.divide((whitened[-1] * decay) ** 2, 1 - decay**2)
    energy = arrays.matmul(whitened, whitened) + far
    # A whitener leaves an onset, which no other event shares, and a tail. That starts a sample after the peak.
    falling = jnp.sum(jnp.where(jnp.arange(len(whitened)) > peak, whitened**2, 0)) + far
    shared = falling / (energy + state.noise.variance / state.spike_var)
    gaps, listed = _gaps(state)
    apart = listed & (gaps > 1)  # Neighbours on the grid are one event between them, and get no credit.
    correlations = shared * decay ** jnp.maximum(gaps - 2, 0)
    return -jnp.sum(jnp.where(apart & (decay > 0), jnp.log1p(-(correlations**2)), 0)) / 2


def _missed_colour(problem: Problem, state: State) -> Array:
    """What a long autoregression of the innovations would gain, less Schwarz's price for it; or else 0."""
    scaled = jnp.sqrt(state.noise.weights) * noise.innovations(problem, state)
    lags = arrays.autocorrelation(scaled, _LONG_ORDER + 1)
    first = jnp.eye(len(lags), dtype=lags.dtype)[0]
    # Nothing is gained below the least noise.
    lags += first * (_RIDGE * lags[0] + problem.sample_count * problem.least_noise_var)
    reduction = toeplitz.solve(lags / lags[0], first)[0]
    gain = problem.sample_count * jnp.log(reduction) - _LONG_ORDER * jnp.log(problem.sample_count)
    return jnp.maximum(gain, 0) / 2


def _repulsion(rules: Rules, state: State) -> Array:
    reach = max(population.reach(rules, len(state.wavelet), len(state.events.kind)), 1)
    potential = population.pair_potential(rules, state, reach + 1)[1:]
    present = arrays.pad(state.events.kind != Kind.NONE, 0, reach).astype(potential.dtype)

    def add_later(site: Array, _: Event, total: Array) -> Array:
        return total + arrays.matmul(potential, arrays.cut(present, site + 1, reach))

    return echoes.over_events(state, add_later, _zero(state))


def _zero(state: State) -> Array:
    return jnp.zeros_like(state.spike_var)


def _log_count_prior(problem: Problem, state: State) -> Array:
    """The sites and the kinds, with the rate and the shares integrated out, over the prior of no event at all."""
    events, gaps = problem.priors.rate
    count = jnp.sum(state.counts)
    room = problem.site_count + gaps
    weights = jnp.asarray(model.KIND_COUNTS[Kind.TIMED :], count.dtype)
    starts = jnp.append(weights, jnp.stack([events, jnp.sum(weights)]))
    steps = jnp.append(state.counts[Kind.TIMED :], jnp.stack([count, jnp.sum(state.counts[Kind.TIMED :])]))
    rises = log_gamma(starts + steps) - log_gamma(starts)
    # The falling product of `count` terms from `room`, by Stirling's series: its gamma functions would round badly.
    left = room - count
    fall = count * (jnp.log(room) - 1) - (left - 0.5) * jnp.log1p(-count / room) + (1 / room - 1 / left) / 12
    return jnp.sum(rises[:-1]) - rises[-1] - fall


def _log_event_prior(rules: Rules, state: State, event: Event) -> Array:
    standardised = arrays.divide(event.coefficients, population.deviations(event, state.spike_var))
    total = arrays.at(population.log_size_weights(state.rigid, standardised.dtype), event.size)
    total += jnp.where(event.kind >= Kind.STRETCHED, population.log_stretch_prior(event.stretch), 0)
    total -= (event.kind >= Kind.LOOSE) * math.log(len(model.LOOSENESS))
    total += population.log_amplitude_factor(rules, state.rigid, state.alike, standardised[model.WAVELET_MODE])
    return total - jnp.sum(standardised**2) / 2


def _log_baseline_prior(problem: Problem, state: State) -> Array:
    knots = state.baseline.knots
    drift = state.baseline.drift
    drift_var, weight = (
        arrays.at(jnp.asarray(values, knots.dtype), drift) for values in (model.DRIFT_VARS, model.DRIFT_WEIGHTS)
    )
    energy = jnp.sum(knots[:, 0] ** 2) / problem.priors.offset_var + arrays.divide(
        jnp.sum(jnp.diff(knots) ** 2), drift_var
    )
    return jnp.log(weight) - energy / 2
