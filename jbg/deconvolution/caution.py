"""Two terms of the events' prior that are set from a pilot run, to allow for what the model leaves out.

Each is what a false event could gain from that, and so what the prior then asks of every event.
"""

import jax.numpy as jnp
from jax import Array

from jbg._numerics import arrays, regression
from jbg.deconvolution import echoes, model, noise, window
from jbg.deconvolution.model import WAVELET_MODE, Event, Kind, Problem, State

MOST_REPULSION = 35.0
_MISFIT_WEIGHT = 3.0  # The pilot has already split some of the departures into events, which hides them.
_DETECTION = 7.0  # what an event must gain, in the log likelihood, to be about as likely as not
_CHANCE_EXCESS = 0.1  # In a short trace this much more noise can pass the matched filter by chance.
_MOST_EXCESS = 1.5  # Any more is for the noise's colour to explain.


def cautious(problem: Problem, state: State) -> State:
    """A state at a local maximum, with the tuning that it calls for."""
    return state._replace(tuning=state.tuning._replace(repulsion=repulsion(state), clutter=clutter(problem, state)))


def repulsion(state: State) -> Array:
    """The log likelihood in the echoes' departures from a stretched wavelet: its mean, weighted by their heights."""
    # A raised noise level under an echo hides its departure.
    medium = window.medium_of(state._replace(noise=state.noise._replace(weights=state.tuning.weights)))
    samples = echoes.span(len(state.wavelet)) + model.MOST_ORDER
    workspace = regression.workspace(samples, model.MODE_COUNTS[Kind.STRETCHED], state.spike_var.dtype)
    first = jnp.int32(0)

    def add_event(site: Array, event: Event, totals: Array) -> Array:
        def departure(_: Array) -> Array:
            near = window.cut(medium, site, samples)
            loose = jnp.where(jnp.arange(model.MODES) > model.STRETCH_MODE, event.coefficients, 0)
            shape = echoes.echo(state.shapes, event._replace(coefficients=loose))
            alone = regression.start(workspace, window.whitened(near, first, shape))
            left = window.add_event(
                near, alone, window.Placed(first, event._replace(kind=jnp.int32(Kind.STRETCHED)))
            ).residual[:samples]
            return arrays.matmul(left, left) / 2

        gain = arrays.when(event.kind >= Kind.LOOSE, departure, jnp.zeros_like(state.spike_var))
        return totals + jnp.abs(event.coefficients[WAVELET_MODE]) * jnp.stack([gain, 1])

    gains, heights = echoes.over_events(state, add_event, jnp.zeros(2, state.spike_var.dtype))
    return jnp.minimum(_MISFIT_WEIGHT * arrays.divide(gains, heights), MOST_REPULSION)


def clutter(problem: Problem, state: State) -> Array:
    """What a false event gains because more noise passes the matched filter than white innovations would.

    Scatterers too faint to be events do this, like the background of the paper's Model 1.
    """
    whitened = noise.whitened_wavelet(state)
    matched = arrays.back_project(state.noise.weights * noise.innovations(problem, state), whitened)
    expected = state.noise.variance * jnp.sum(state.noise.weights) * arrays.matmul(whitened, whitened)
    excess = jnp.clip(arrays.matmul(matched, matched) / expected - _CHANCE_EXCESS, 1, _MOST_EXCESS)
    return _DETECTION * (excess - 1)
