"""Each experiment's quick mode."""

import importlib

import numpy as np
import pytest

from tests.conftest import SHARED


def likeness(left, right):
    """The correlation at the best shift and sign, which a blind method cannot know."""
    return np.abs(np.correlate(left, right, "full")).max() / np.linalg.norm(left) / np.linalg.norm(right)


def value(table, quantity, measure):
    rows = table[(table.quantity == quantity) & (table.measure == measure)]
    assert len(rows)
    return rows.set_index("estimator").value


CHECKS = {
    "mixture_small_samples": lambda table: 0.1 < value(table, "params.rate", "mean")["MGML"] < 0.3,
    "mixture_efficiency": lambda table: table.efficiency.between(0.005, 1) & (table.efficiency.min() < 0.03),
    "mixture_limits": lambda table: np.isclose(table["corrected MGML"], table.rate) & (table.rate > table.MGML),
    "mixture_convergence": lambda table: table.query("measure == 'bias'").eval("abs(value) < 4.5 * error"),
    "mixture_minima": lambda table: table.two_minima_from_ratio.notna() == (table.rate > 0.385),
    "hybrid_table": lambda table: (
        (value(table, "hits", "detection") > 0.5)
        & (value(table, "false_alarms", "mean") < 10)
        & (value(table, "mse_signal", "mean") < 0.02)
    ),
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
@pytest.mark.long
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
