"""Keyed Monte Carlo studies. Replicate i gets `fold_in(key, i)`, however the work is divided."""

from jbg.study.checkpoints import Stored, load
from jbg.study.running import run, summarize, sweep
from jbg.study.summaries import Statistic, Summary, summary_of

__all__ = ["Statistic", "Stored", "Summary", "load", "run", "summarize", "summary_of", "sweep"]
