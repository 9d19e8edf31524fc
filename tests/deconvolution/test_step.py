"""The whole step, and the density that it keeps."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jbg._backend import streams
from jbg.deconvolution import chain, density, model
from jbg.deconvolution.model import Kind, Rules
from tests import oracles
from tests.conftest import quick_jit
from tests.deconvolution import prior

pytestmark = pytest.mark.inner

WAVELET = np.array([0.3, 0.8, 0.5, -0.1]) / np.linalg.norm([0.3, 0.8, 0.5, -0.1])
SEEN = (np.arange(20) != 9).astype(float)
TUNING = {
    "weights": SEEN * np.linspace(0.5, 2, 20),
    "repulsion": 0.7,
    "jumps": 0.7 * (np.arange(20) > 12),
    "least_spike_var": 0.8,
}
RULES = [Rules(), Rules(positive=True, min_distance=3)]


@pytest.fixture
def eventful(monkeypatch):
    """Priors under which rare things are common, so that few draws try them. Nothing compiled may outlive it."""
    monkeypatch.setattr(model, "DRIFT_WEIGHTS", np.array([0.3, 0.05, 0.05, 0.05, 0.05, 0.1, 0.2, 0.2]))
    monkeypatch.setattr(model, "LEVEL_STEPS", np.vstack([[0.79, *[0.03] * 7], model.LEVEL_STEPS[1:]]))
    monkeypatch.setattr(model, "WILD_RATE", 0.04)
    monkeypatch.setattr(model, "ALIKE_CHANCE", 0.5)
    jax.clear_caches()
    yield
    jax.clear_caches()


def prior_states(rules, rigid, count):
    problem = prior.problem_of(np.cos(np.arange(20)), SEEN, len(WAVELET))
    blank = jax.device_get(prior.blank_state(problem, WAVELET, rigid, decay=0.7 * rules.positive, **TUNING))
    rng = np.random.default_rng(rigid)
    return problem, [prior.draw_state(rng, rules, blank) for _ in range(count)]


def features(state):
    """Bounded functions of every variable, and of pairs that a faulty update would tie together."""
    events, present = state.events, state.events.kind != Kind.NONE
    amplitude = jnp.where(present, jnp.tanh(events.coefficients[:, 0] / jnp.sqrt(state.spike_var)), 0)
    by_event = [
        present,
        amplitude,
        amplitude**2,
        events.delay**2,
        jnp.abs(events.stretch),
        events.stretch,
        events.size > 0,
    ]
    by_event += [events.kind == kind for kind in range(Kind.TIMED, model.KINDS)]
    by_event += [jnp.tanh(events.coefficients[:, mode] ** 2 * 40) for mode in (1, 2, 3, 10)]
    by_event += [jnp.roll(present, gap) for gap in (1, 2, 3)]
    logs = jnp.log(jnp.stack([state.spike_var, state.noise.variance, jnp.sum(state.wavelet**2)]))
    values = [
        state.wavelet,
        state.noise.whitener[1:3],
        state.baseline.knots[0],
        jnp.diff(state.baseline.knots[0]),
        logs,
    ]
    values = jnp.concatenate(values)
    colour, drift = state.noise.colour, state.baseline.drift
    choices = jnp.array(
        [colour == 0, colour, colour > model.MOST_ORDER, drift == 0, drift, state.alike, jnp.sum(state.repairs.wild)]
    )
    sums = jnp.stack([jnp.sum(present * values) for values in by_event])
    return jnp.concatenate([sums, sums[:1] ** 2, values, values**2, logs[:1] * logs[2], choices, state.noise.levels])


@pytest.mark.parametrize(
    "rules",
    [RULES[0], pytest.param(RULES[1], marks=pytest.mark.long)],
    ids=["plain", "positive, apart and with a tail"],
)
def test_the_step_passes_geweke_s_test(x64, eventful, rules):
    """Start from the prior, and alternate fresh data with a step: the prior must stay as it is."""

    @quick_jit
    def run(problem, states, keys):
        def alternate(state, key):
            values = SEEN * (prior.draw_trace(jax.random.fold_in(key, 1), state, SEEN) + state.tuning.jumps)
            recorded = jnp.where(state.repairs.wild, prior.draw_wild(jax.random.fold_in(key, 2), len(SEEN)), values)
            return chain.step(
                rules,
                chain.Wavelet.DRAW,
                problem._replace(recorded=recorded),
                streams.seed_of(key),
                state._replace(repairs=state.repairs._replace(values=values)),
                chain.Control(),
            ), None

        def change(inputs):
            start = prior.completed(problem, inputs[0])
            return features(lax.scan(alternate, start, inputs[1])[0]) - features(start)

        return lax.map(change, (states, keys))

    for rigid in (True, False):
        problem, states = prior_states(rules, rigid, 4000)
        stacked = jax.tree.map(lambda *fields: np.stack(fields), *states)
        changes = np.asarray(run(problem, stacked, jax.random.split(jax.random.key(0), (4000, 20))))
        oracles.assert_mean_is(changes, 0)
        # A step that did nothing would pass too.
        changed = np.count_nonzero(changes, 0)
        assert changed[0] > 1000 and (rigid or changed.min() > 10)


@pytest.mark.parametrize("rules", RULES, ids=["plain", "positive, apart and with a tail"])
def test_the_log_joint_is_the_model_s(x64, eventful, rules):
    gaps, complete, log_joint = [], jax.jit(prior.completed), jax.jit(density.log_joint, static_argnums=0)
    for rigid in (True, False):
        problem, states = prior_states(rules, rigid, 15)
        for state in states:
            state = jax.device_get(complete(problem, state))
            gaps.append(
                log_joint(rules, problem, state) - prior.log_density(rules, state, np.asarray(problem.trace[0]), SEEN)
            )
    np.testing.assert_allclose(gaps, gaps[0], atol=1e-4)
