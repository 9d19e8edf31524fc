"""Recognise a study by its results, where an upgrade has changed the program that it compiles to."""

import numpy as np

from jbg.study.paths import Arrays, is_status

FIRST_OF_A_RUN = 256


def same_replicates(new: Arrays, old: Arrays, tolerance: float) -> bool:
    """Whether a run's first replicates come out as they were stored, but for rounding."""

    def alike(new: np.ndarray, old: np.ndarray) -> bool:
        if (new.shape, new.dtype) != (old.shape, old.dtype) or new.dtype.kind not in "fc":
            return new.dtype == old.dtype and np.array_equal(new, old)
        typical = np.mean(np.abs(np.where(np.isfinite(old), old, 0)), 0)
        return np.allclose(new, old, tolerance, tolerance * typical, equal_nan=True)

    return new.keys() == old.keys() and all(alike(new[path], old[path][: len(new[path])]) for path in old)


def same_moments(new: Arrays, old: Arrays, tolerance: float) -> bool:
    """The same for a summary's counts, means and sums of squares, which every format has."""

    @np.errstate(invalid="ignore")
    def alike(path: str) -> bool:
        if is_status(path):
            ours, theirs = (dict(state[path].T.tolist()) for state in (new, old))
            return all(abs(ours.get(code, 0) - n) <= tolerance * old[path][1].sum() for code, n in theirs.items())
        count, mean, second = old[path][:3]
        slack = tolerance * np.array([count, np.abs(mean) + np.sqrt(second / np.maximum(count, 1)) / 10, second])
        if new[path].shape != old[path].shape or not np.array_equal(np.isfinite(new[path][1]), np.isfinite(mean)):
            return False
        return not np.any(np.abs(new[path][:3] - old[path][:3]) > slack)

    return old.keys() <= new.keys() and all(map(alike, old))
