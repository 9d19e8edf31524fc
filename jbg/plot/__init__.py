"""Pictures of fits and of studies, with Matplotlib."""

from jbg.plot.fits import amplitudes, overview, residual, section, trace, wavelet
from jbg.plot.studies import measure

__all__ = ["amplitudes", "measure", "overview", "residual", "section", "trace", "wavelet"]
