"""Standard wavelets."""

import numpy as np


def ricker(cycles_per_sample: float) -> np.ndarray:
    """A Ricker wavelet over ±1.5 periods, with a peak of 1 at its middle tap. Its peak frequency is under 0.5."""
    if not 0 < cycles_per_sample < 0.5:
        raise ValueError(f"cycles_per_sample must lie between 0 and 0.5, not {cycles_per_sample:g}")
    half = round(1.5 / cycles_per_sample)
    squared_phase = (np.pi * cycles_per_sample * np.arange(-half, half + 1)) ** 2
    return (1 - 2 * squared_phase) * np.exp(-squared_phase)
