"""How far free events repel each other. It is set from a pilot run, to allow for the shapes that the model leaves out.

It is what a false neighbour could gain from those, and so what the prior then asks of every neighbour.
"""

import jax.numpy as jnp
from jax import Array

from jbg._numerics import arrays, regression
from jbg.deconvolution import echoes, model, noise, window
from jbg.deconvolution.model import WAVELET_MODE, Event, Kind, Problem, State

MOST_REPULSION = 35.0
_MISFIT_WEIGHT = 3.0  # The pilot has already split some of the departures into events, which hides them.
_PLAIN_SQUARE = 9.0  # Noise seldom has a greater squared score.
_UNEXPLAINED_SHARE = 0.25  # about what one more event could take of what is left under an echo


def cautious(problem: Problem, state: State) -> State:
    """A state at a local maximum, with the repulsion that it calls for."""
    return state._replace(tuning=state.tuning._replace(repulsion=repulsion(problem, state)))


def repulsion(problem: Problem, state: State) -> Array:
    """The log likelihood in the echoes' departures from a stretched wavelet: its mean, weighted by their heights."""
    samples = window.support(len(state.wavelet))
    # A raised noise level under an echo hides its departure.
    medium = window.medium_of(state._replace(noise=state.noise._replace(weights=state.tuning.weights)), samples)
    workspace = regression.workspace(samples, model.MODE_COUNTS[Kind.STRETCHED], state.spike_var.dtype)
    first = jnp.int32(0)
    # What no mode has taken is a departure too.
    squares = state.tuning.weights * noise.innovations(problem, state) ** 2 / state.noise.variance
    taps = len(state.wavelet)
    unexplained = arrays.pad(jnp.maximum(squares - _PLAIN_SQUARE, 0) / 2, taps - 1, taps - 1)

    def add_event(site: Array, event: Event, totals: Array) -> Array:
        def departure(_: Array) -> Array:
            near = window.cut(medium, site)
            loose = jnp.where(jnp.arange(model.MODES) > model.STRETCH_MODE, event.coefficients, 0)
            shape = echoes.echo(state.shapes, event._replace(coefficients=loose), window.extra(near))
            alone = regression.start(workspace, window.whitened(near, first, shape))
            left = window.add_event(
                near, alone, window.Placed(first, event._replace(kind=jnp.int32(Kind.STRETCHED)))
            ).residual[:samples]
            return arrays.matmul(left, left) / 2

        gain = arrays.when(event.kind >= Kind.LOOSE, departure, jnp.zeros_like(state.spike_var))
        gain += _UNEXPLAINED_SHARE * jnp.sum(arrays.cut(unexplained, site, taps))
        return totals + jnp.abs(event.coefficients[WAVELET_MODE]) * jnp.stack([gain, 1])

    gains, heights = echoes.over_events(state, add_event, jnp.zeros(2, state.spike_var.dtype))
    return jnp.minimum(_MISFIT_WEIGHT * arrays.divide(gains, heights), MOST_REPULSION)
