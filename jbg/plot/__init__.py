"""Pictures of fits and of studies, with Matplotlib."""

from jbg.plot.fits import overview, residual, section, trace, wavelet
from jbg.plot.studies import measure

__all__ = ["measure", "overview", "residual", "section", "trace", "wavelet"]
