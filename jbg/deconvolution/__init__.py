"""Finding events: one model, one Markov chain on it, and the schedules that search, average and sample with it."""

from jbg.deconvolution.excerpt import spread_traces
from jbg.deconvolution.learning import Learned
from jbg.deconvolution.results import Fit
from jbg.deconvolution.sampling import Posterior, posterior
from jbg.deconvolution.scoring import FitScores, score
from jbg.deconvolution.solving import deconvolve, learn_wavelet
from jbg.deconvolution.table import events

__all__ = [
    "Fit",
    "FitScores",
    "Learned",
    "Posterior",
    "deconvolve",
    "events",
    "learn_wavelet",
    "posterior",
    "score",
    "spread_traces",
]
