"""The conjugate priors of the fully Bayesian model that the second paper proposes. `jbg.posterior` takes them."""

from typing import Any, NamedTuple


class Priors(NamedTuple):
    """Priors for a trace of zero mean and unit power, whose wavelet's taps have variance 1 / L.

    Attributes:
        rate: The two counts of a beta distribution.
        spike_var: The shape and the scale of an inverse-gamma distribution.
        noise_var: The same, for the variance of the noise's innovations.
        offset_var: The variance of the baseline at the first sample.
    """

    rate: Any = (1.0, 29.0)
    spike_var: Any = (0.5, 1e-7)
    noise_var: Any = (0.5, 1e-7)
    offset_var: Any = 1.0
