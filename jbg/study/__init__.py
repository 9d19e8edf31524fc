"""Keyed Monte Carlo studies. Replicate i gets `fold_in(key, i)`, however the work is divided."""

from jbg.study.checkpoints import Stored, load
from jbg.study.moments import Measure
from jbg.study.running import run, summarize, sweep
from jbg.study.stopping import Until
from jbg.study.summaries import Statistic, Summary, summary_of
from jbg.study.tidy import table

__all__ = [
    "Measure",
    "Statistic",
    "Stored",
    "Summary",
    "Until",
    "load",
    "run",
    "summarize",
    "summary_of",
    "sweep",
    "table",
]
