"""The model of `docs/model.md` in NumPy and SciPy: draws from its prior, and its density. Only constants are shared."""

import jax
import jax.numpy as jnp
import numpy as np
from scipy import linalg, special, stats

from jbg._backend.listing import listing
from jbg.deconvolution import baseline, chain, echoes, levels, model
from jbg.deconvolution.model import MOST_ORDER, Event, Kind, KnownColour, Repairs, Samples
from jbg.estimation.bayesian import Priors

PRIORS = Priors(rate=(2.0, 24.0), spike_var=(3.0, 4.0), noise_var=(3.0, 0.5), offset_var=0.5)
COLOURS = np.r_[
    np.exp(-model.ORDER_COST * np.arange(MOST_ORDER + 1)), [model.BACKGROUND_WEIGHT] * len(model.BACKGROUNDS)
]
COLOURS /= COLOURS.sum()
ALIKE = stats.norm(np.sqrt(2), np.sqrt(2) * model.ALIKE_DEVIATION)
STRETCH = stats.laplace(scale=model.STRETCH_SCALE)


def problem_of(trace, seen, taps, rail=0.0):
    trace, seen, rail, zeros = (jnp.array(values * seen, float)[None] for values in (trace, 1, rail, 0))
    rows = Samples(trace, trace, zeros, seen, rail, zeros, zeros, zeros)
    known = KnownColour(order=-1, whitener=jnp.zeros(MOST_ORDER + 1))
    return chain.problem_of(rows, taps, PRIORS, known)._replace(least_noise_var=jnp.zeros(()))


def background_whitener(wavelet, strength):
    """The best predictor of white noise plus a background through the wavelet, from the samples before."""
    lags = np.correlate(np.pad(wavelet, (0, MOST_ORDER)), wavelet) * strength + np.eye(MOST_ORDER + 1)[0]
    return np.r_[1, -linalg.solve_toeplitz(lags[:-1], lags[1:])]


def blank_state(problem, wavelet, rigid, decay=0.0, **tuning):
    """A state whose tuning is as sampling would find it: cold, and otherwise as given."""
    state = chain.init(problem, jnp.array(wavelet), rigid, decay)
    tuning = {"hot_var": 0.0, "least_spike_var": 0.0, "rate": 0.05, "loose_share": 0.3} | tuning
    return state._replace(
        tuning=state.tuning._replace(**{name: jnp.array(value, float) for name, value in tuning.items()})
    )


def completed(problem, state):
    """The state with everything that follows from its variables worked out."""
    kinds = state.events.kind
    state = state._replace(
        shapes=echoes.shapes_of(state.wavelet, state.shapes.geometry, state.shapes.decay),
        listed=listing(kinds != Kind.NONE),
        counts=jnp.bincount(jnp.minimum(kinds, Kind.LOOSE), 1.0 * (kinds != Kind.NONE), length=len(Kind)),
        noise=state.noise._replace(weights=levels.weights(state.tuning.weights, state.noise.levels)),
        baseline=state.baseline._replace(
            tangents=baseline.tangents_of(state.baseline.knots, problem.trace.shape[1], len(state.wavelet))
        ),
    )
    return state._replace(echoes=echoes.synthesise(state))


def draw_marks(rng, kinds, rigid):
    """Delays, stretches and sizes for an array of kinds."""
    limit = STRETCH.cdf([-model.MOST_STRETCH, model.MOST_STRETCH])
    delay = np.where(kinds >= Kind.TIMED, rng.uniform(-0.5, 0.5, kinds.shape), 0)
    stretch = np.where(kinds >= Kind.STRETCHED, STRETCH.ppf(rng.uniform(*limit, kinds.shape)), 0)
    size = rng.choice(len(model.SIZES), kinds.shape, p=model.SIZE_WEIGHTS) * (not rigid)
    return delay, stretch, size.astype(np.int32)


def draw_kinds(rng, shape, rigid):
    """Kinds for events along the last axis, which share their Dirichlet shares."""
    if rigid:
        return np.full(shape, Kind.ON_GRID, np.int32)
    shares = rng.dirichlet(model.KIND_COUNTS[Kind.TIMED :], shape[:-1])
    kinds = Kind.TIMED + np.sum(rng.random((*shape, 1)) > np.cumsum(shares, -1)[..., None, :-1], -1)
    return (kinds + (kinds == Kind.LOOSE) * rng.integers(len(model.LOOSENESS), size=shape)).astype(np.int32)


def log_interaction(rules, state, sites):
    """What the pairs of events take from the log prior."""
    geometry, gaps = state.shapes.geometry, np.subtract.outer(sites, sites)
    gaps = gaps[gaps > 0]
    near = gaps[gaps <= len(state.wavelet) // 2] if not state.rigid else gaps[:0]
    if np.any(gaps < rules.min_distance) or np.any(near * float(geometry.sharpness) < model.CORE_TURN):
        return -np.inf
    crowded = np.sum(near <= model.CROWDING_SPACINGS * float(geometry.spacing))
    return -float(state.tuning.repulsion) * crowded


def draw_state(rng, rules, blank):
    """Every variable from its prior. The state is still to be `completed`."""
    rigid, sites, taps = bool(blank.rigid), len(blank.events.kind), len(blank.wavelet)
    while True:
        present = rng.random(sites) < rng.beta(*PRIORS.rate)
        if np.log(rng.random()) < log_interaction(rules, blank, np.flatnonzero(present)):
            break
    while (spike_var := PRIORS.spike_var[1] / rng.gamma(PRIORS.spike_var[0])) < blank.tuning.least_spike_var:
        pass
    kinds = present * draw_kinds(rng, (sites,), rigid)
    delay, stretch, size = draw_marks(rng, kinds, rigid)
    alike = rng.random() < model.ALIKE_CHANCE
    standard = rng.normal(size=(sites, model.MODES))
    if rules.positive or not rigid:
        typical = alike & (rng.random(sites) < model.ALIKE_SHARE)
        standard[:, 0] = np.where(typical, ALIKE.rvs(sites, random_state=rng), rng.rayleigh(size=sites))
        standard[:, 0] *= 1 if rules.positive else rng.choice([-1, 1], sites)
    coefficients = standard * model.DEVIATIONS[kinds] * np.sqrt(spike_var * model.SIZES[size])[:, None]

    path = [0] * (len(blank.noise.levels) + 2)
    while not rigid:
        for block in range(1, len(path)):
            path[block] = rng.choice(len(model.LEVELS), p=model.LEVEL_STEPS[path[block - 1]])
        if path[-1] == 0:
            break
    colour = rng.choice(len(COLOURS), p=COLOURS)
    if colour <= MOST_ORDER:
        whitener = np.r_[1, rng.normal(size=colour), np.zeros(MOST_ORDER - colour)]
    else:
        whitener = background_whitener(blank.tuning.background_wavelet, model.BACKGROUNDS[colour - MOST_ORDER - 1])
    while True:
        wild = (rng.random(len(blank.tuning.weights)) < model.WILD_RATE) & (blank.tuning.weights > 0)
        if np.all(np.diff(np.flatnonzero(wild)) > model.WILD_REACH):
            break
    drift = rng.choice(len(model.DRIFT_VARS), p=model.DRIFT_WEIGHTS)
    steps = rng.normal(size=blank.baseline.knots.shape[1])
    steps *= np.sqrt([PRIORS.offset_var, *[model.DRIFT_VARS[drift]] * (len(steps) - 1)])
    return blank._replace(
        events=Event(kinds, delay, stretch, size, coefficients),
        spike_var=spike_var,
        alike=np.array(alike),
        repairs=Repairs(blank.repairs.values + wild * rng.normal(size=len(wild)), wild),
        wavelet=rng.normal(0, taps**-0.5, taps),
        noise=blank.noise._replace(
            whitener=whitener,
            colour=np.int32(colour),
            variance=PRIORS.noise_var[1] / rng.gamma(PRIORS.noise_var[0]),
            levels=np.array(path[1:-1], np.int32),
        ),
        baseline=blank.baseline._replace(knots=np.cumsum(steps)[None], drift=np.int32(drift)),
    )


def predicted(state, trace, sample):
    """A sample's mean given those before it, where `trace` has `MOST_ORDER` zeros in front and 0 for the missing."""
    block = baseline.block_length(len(state.wavelet))
    knots = state.baseline.knots[0]
    slope = (knots[sample // block + 1] - knots[sample // block]) / block
    level = knots[sample // block] + slope * (sample % block)
    lags = np.arange(1, MOST_ORDER + 1)
    earlier = trace[MOST_ORDER + sample - lags] - state.echoes[MOST_ORDER + sample - lags] - (level - lags * slope)
    return level + state.echoes[MOST_ORDER + sample] - jnp.sum(state.noise.whitener[1:] * earlier)


def noise_std(state, sample):
    level = jnp.array(model.LEVELS)[state.noise.levels[sample // model.LEVEL_BLOCK]]
    return jnp.sqrt(state.noise.variance * level / state.tuning.weights[sample])


def draw_wild(key, count):
    side = jax.random.uniform(key, (count,), minval=-1)
    return jnp.sign(side) * jnp.expm1(jnp.abs(side) * np.log1p(model.WILDEST))


def draw_trace(key, state, seen):
    """The true values, less the baseline's jumps."""
    normal, trace = jax.random.normal(key, seen.shape), jnp.zeros(MOST_ORDER + len(seen))
    for sample in np.flatnonzero(seen):
        trace = trace.at[MOST_ORDER + sample].set(
            predicted(state, trace, sample) + noise_std(state, sample) * normal[sample]
        )
    return trace[MOST_ORDER:]


def log_density(rules, state, trace, seen):
    """ln p(trace, state), less a constant, in the measure that `density.py` states."""
    events, normal = state.events, lambda values: -np.sum(np.square(values)) / 2
    wild = np.abs(trace[state.repairs.wild])
    trace = state.repairs.values - state.tuning.jumps
    padded = np.r_[np.zeros(MOST_ORDER), trace * seen]
    total = sum(
        stats.norm.logpdf(trace[k], predicted(state, padded, k), noise_std(state, k)) for k in np.flatnonzero(seen)
    )

    total += np.sum(special.logit(model.WILD_RATE) - np.log(2 * np.log1p(model.WILDEST) * (1 + wild)))
    total += np.log(model.ALIKE_CHANCE if state.alike else 1 - model.ALIKE_CHANCE)

    sites = np.flatnonzero(events.kind)
    total += special.betaln(PRIORS.rate[0] + len(sites), PRIORS.rate[1] + len(events.kind) - len(sites))
    total += log_interaction(rules, state, sites)
    counts = model.KIND_COUNTS.copy()
    for site in sites:
        kind, size = events.kind[site], events.size[site]
        used = model.DEVIATIONS[kind] > 0
        standard = (
            events.coefficients[site, used]
            / model.DEVIATIONS[kind, used]
            / np.sqrt(state.spike_var * model.SIZES[size])
        )
        total += normal(standard)
        if rules.positive or not state.rigid:
            share = state.alike * model.ALIKE_SHARE
            total += (
                np.log((1 - share) * stats.rayleigh.pdf(abs(standard[0])) + share * ALIKE.pdf(abs(standard[0])))
                - (not rules.positive) * np.log(2)
                - stats.norm.logpdf(standard[0])
            )
        if not state.rigid:
            family = min(kind, Kind.LOOSE)
            total += np.log(counts[family] / counts.sum() * model.SIZE_WEIGHTS[size])
            total -= (family == Kind.LOOSE) * np.log(len(model.LOOSENESS))
            counts[family] += 1
        if kind >= Kind.STRETCHED:
            total += STRETCH.logpdf(events.stretch[site]) - np.log(2 * STRETCH.cdf(model.MOST_STRETCH) - 1)

    for variance, (shape, scale) in [(state.spike_var, PRIORS.spike_var), (state.noise.variance, PRIORS.noise_var)]:
        total += stats.invgamma.logpdf(variance, shape, scale=scale) + np.log(variance)
    total += np.log(COLOURS[state.noise.colour]) + (state.noise.colour <= MOST_ORDER) * normal(state.noise.whitener[1:])
    if not state.rigid:
        path = np.r_[0, state.noise.levels, 0]
        total += np.log(model.LEVEL_STEPS[path[:-1], path[1:]]).sum()
    knots, drift = state.baseline.knots[0], state.baseline.drift
    total += np.log(model.DRIFT_WEIGHTS[drift]) + normal(knots[0]) / PRIORS.offset_var
    return total + (normal(np.diff(knots)) / model.DRIFT_VARS[drift] if drift else 0)
