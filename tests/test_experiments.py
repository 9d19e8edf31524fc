"""Each experiment's quick mode."""

import importlib

import numpy as np
import pytest

from tests.conftest import SHARED


def likeness(left, right):
    """The correlation at the best shift and sign, which a blind method cannot know."""
    return np.abs(np.correlate(left, right, "full")).max() / np.linalg.norm(left) / np.linalg.norm(right)


CHECKS = {
    "mixture_small_samples": lambda table: table.query("estimator == 'mgml' and parameter == 'rate'")["mean"].between(
        0.1, 0.3
    ),
    "mixture_limits": lambda table: np.isclose(table["corrected MGML"], table.rate) & (table.rate > table.MGML),
    "mixture_convergence": lambda table: table.bias.abs() < 4.5 * table.mean_error,
    "mixture_minima": lambda table: table.two_minima_from_ratio.notna() == (table.rate > 0.385),
    "hybrid_table": lambda table: (table.detection > 0.5) & (table.false_alarms < 10) & (table.mse_x < 0.02),
    "hybrid_example": lambda table: likeness(table["truth signal"], table["student_t start signal"]) > 0.9,
    "sampler_efficiency": lambda table: table.effective_samples > 1,
    "ablation": lambda table: (table["with"] > 0.95) & (table.without < table["with"]),
    "robustness": lambda table: table.holds & (table.right == table.traces),
    "seismic_line": lambda table: table.explained > 0.9,
    "recordings": lambda table: table.query("measure == 'thickness'").value.between(284.3, 285.4),
    "picture": lambda table: np.allclose(table.time, [40.3, 95.7, 104.2, 170.5, 230.1, 265.8], atol=0.4),
    "accuracy": lambda table: table.relative_mse < 0.1,
    "event_lists": lambda table: np.diff(table.frequency.iloc[[0, 2, 4]]) > 0,
}


@pytest.mark.parametrize("name", CHECKS)
def test_the_quick_mode_gives_sensible_numbers_and_a_figure(name, tmp_path, request):
    experiment = importlib.import_module(f"experiments.{name}").experiment
    paths = {"cases": SHARED / "cases/cases.py", "case_folder": SHARED / "cases", "data": SHARED / "data"}
    paths = {name: path for name, path in paths.items() if name in experiment.__annotations__}
    if paths:
        request.getfixturevalue("data")
    table, figure = experiment(0, True, **paths)
    assert len(table) and np.all(CHECKS[name](table))
    if name not in ("ablation", "robustness"):  # These are only tables.
        figure.savefig(tmp_path / "figure.png")
