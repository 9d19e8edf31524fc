"""Bernoulli-Gaussian signals on JAX: rare spikes, blurred by a wavelet, in noise.

Names load on first use, so that importing jbg does not load JAX.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jbg import estimation, inference, io, metrics, mixture, model, plot, study
    from jbg._backend.devices import use_all_cores
    from jbg.deconvolution import Fit, deconvolve, events, learn_wavelet, posterior, score
    from jbg.model import Params, StudentParams, simulate
    from jbg.status import Status
    from jbg.wavelets import ricker

__version__ = "0.3.0"

_HOMES = {
    "Fit": "deconvolution",
    "Params": "model",
    "Status": "status",
    "StudentParams": "model",
    "deconvolve": "deconvolution",
    "events": "deconvolution",
    "learn_wavelet": "deconvolution",
    "posterior": "deconvolution",
    "ricker": "wavelets",
    "score": "deconvolution",
    "simulate": "model",
    "use_all_cores": "_backend.devices",
}
__all__ = [
    "Fit",
    "Params",
    "Status",
    "StudentParams",
    "deconvolve",
    "estimation",
    "events",
    "inference",
    "io",
    "learn_wavelet",
    "metrics",
    "mixture",
    "model",
    "plot",
    "posterior",
    "ricker",
    "score",
    "simulate",
    "study",
    "use_all_cores",
]


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(f"jbg.{_HOMES[name]}"), name)
    if name in __all__:
        return importlib.import_module(f"jbg.{name}")
    raise AttributeError(f"module 'jbg' has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
