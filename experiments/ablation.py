"""What each mechanism of the engine is worth: a case's score with it, and without it."""

import importlib
import json
import multiprocessing
import runpy
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import scipy.io
from scipy.signal import hilbert

import jbg
from experiments import family, recordings
from experiments.common import main
from jbg.deconvolution import model, rounds

Change = Callable[[Any], Any]
_TRACES = {"table1": 300, "band_limited": 60, "field": 30, "ringing": 40}


class Ablation(NamedTuple):
    """`changes` gives a new value for each "module.name" of the engine, from its old one."""

    cases: tuple[str, ...]
    changes: dict[str, Change]


def to(value: Any) -> Change:
    return lambda _: value


def without_modes(*modes: int) -> dict[str, Change]:
    return {"model.DEVIATIONS": lambda table: table * np.where(np.isin(range(model.MODES), modes), 1e-6, 1)}


def only(rigid: bool) -> dict[str, Change]:
    return {"density.merit": lambda merit: lambda *args: merit(*args) - 1e6 * (args[-1].rigid != rigid)}


def stages(change: Change) -> dict[str, Change]:
    return {"schedule.with_effort": lambda with_effort: lambda stage, effort: change(with_effort(stage, effort))}


def without_rounds(dropped: Callable[[rounds.Round], bool]) -> dict[str, Change]:
    return {
        "search.rounds_for": lambda rounds_for: lambda rules: [row for row in rounds_for(rules) if not dropped(row)]
    }


def unchanged(field: str) -> Change:
    return to(lambda _, state, *__: getattr(state, field))


ABLATIONS = {
    "free events": Ablation(("stretched",), only(rigid=True)),
    "rigid traces": Ablation(("band_limited",), only(rigid=False)),
    "stretch": Ablation(("broadening_peaks",), without_modes(model.STRETCH_MODE) | {"model.STRETCH_SCALE": to(1e-4)}),
    "phase and attenuation": Ablation(("rotated",), without_modes(model.PHASE_MODE, model.ATTENUATION_MODE)),
    "cloud": Ablation(("steel",), without_modes(*range(model.FIRST_CLOUD_MODE, model.MODES))),
    "heavy-tailed sizes": Ablation(("clipped",), {"model.SIZE_WEIGHTS": lambda weights: np.eye(len(weights))[0]}),
    "events of one size": Ablation(("busy_neuron",), {"model.ALIKE_CHANCE": to(1e-300), "model.ALIKE_SHARE": to(0.0)}),
    "hard core": Ablation(("attenuated",), {"model.CORE_TURN": to(0.0)}),
    "repulsion": Ablation(("steel",), {"caution.MOST_REPULSION": to(0.0)}),
    "bursts": Ablation(("steel",), {"levels.draw": to(lambda state, *_: state.noise.levels)}),
    "colour": Ablation(("field",), {"colour.draw": unchanged("noise")}),
    "background colours": Ablation(("table1",), {"model.BACKGROUND_WEIGHT": to(1e-300)}),
    "drift": Ablation(("field",), {"model.DRIFT_WEIGHTS": lambda weights: np.eye(len(weights))[0]}),
    "jumps and regimes": Ablation(("family",), {"model.JUMP_COST": to(1e9), "model.REGIME_COST": to(1e9)}),
    "suspects": Ablation(("family",), {"defects.suspects": to(lambda trace: jnp.zeros(len(trace), bool))}),
    "rails": Ablation(("clipped",), {"defects.rails": to(jnp.zeros_like)}),
    "rounding": Ablation(("family",), {"defects.rounding_step": to(lambda _: 0.0)}),
    "cooling": Ablation(("noise_free",), stages(lambda stage: stage._replace(cooling=1e9))),
    "reluctance": Ablation(("attenuated",), stages(lambda stage: stage._replace(reluctance=0.0))),
    "aimed moves": Ablation(("steel",), {"moves._AIMED_SHARE": to(0.0)}),
    "window sampler": Ablation(("table1",), {"grid.resolves": to(lambda _: jnp.array(False))}),
    "cost of an event": Ablation(("steel",), {"density._EVENT_COST": to(0.0)}),
    "the wavelet's prior": Ablation(
        ("ringing",),
        {
            "wavelet_prior.shrunk": to(lambda wavelet, _: wavelet),
            "wavelet_prior.simplified": to(lambda wavelet, _: (wavelet, 0, 0.0)),
        },
    ),
    "variations": Ablation(("ringing",), without_rounds(lambda row: row is rounds.VARIATIONS)),
    "coloured starts": Ablation(
        ("steep_drift",),
        stages(lambda stage: stage._replace(white=jnp.where(stage.events, jnp.maximum(stage.white, 3), 0))),
    ),
    "wild samples in the chain": Ablation(("family",), {"model.WILD_RATE": to(1e-300)}),
    "the rigid side's cost": Ablation(("lone_echo",), {"density._RIGID_COST": to(0.0)}),
    "drift before a unit root": Ablation(("steep_drift",), {"noise.without_unit_root": to(lambda whitener: whitener)}),
    "ceilings on bursts": Ablation(("acrylic",), {"model.BURST_COST": to(0.0)}),
    "half-cycle hops": Ablation(("acrylic",), {"moves._HOPPING_SHARE": to(0.0)}),
    "weight after a rail": Ablation(("acrylic",), {"tuning._RAIL_DOUBT": to(1.0)}),
    "rises and decays": Ablation(("calcium",), without_rounds(lambda row: row.decays)),
    "bursts of decays": Ablation(("calcium",), {"density._MOST_BURST_SNR": to(0.0)}),
    "shared tails": Ablation(("calcium",), {"density._shared_tails": to(lambda _: 0.0)}),
    "the free rival": Ablation(("steel",), without_rounds(lambda row: row.rival)),
}


def on_model(cases: dict, name: str, seed: int) -> dict[str, float]:
    case = cases[name](seed, _TRACES[name])
    taps = case.wavelet.shape[1]
    # A loose bound on the length gives the wavelet's prior something to do.
    options = {"wavelet_length": 2 * taps} if name == "ringing" else {"wavelet": case.wavelet}
    first = jax.tree.map(lambda value: value[:1] if np.ndim(value) else value, options)
    jbg.deconvolve(jax.random.key(seed), case.traces[:1], **first)
    began = time.perf_counter()
    fit = jax.device_get(jbg.deconvolve(jax.random.key(seed), case.traces, origin=0, **options))
    seconds = time.perf_counter() - began
    scores = cases["score"](case, fit.signal, fit.spike_probability > 0.5, fit.wavelet)
    return {"relative_mse": scores["relative_mse"], "false_alarms": scores["false_alarms"], "seconds": seconds}


def of_family(seed: int) -> dict[str, float]:
    rng = np.random.default_rng(seed)
    drawn = [family.draw(rng) for _ in range(60)]
    traces, wavelets = (np.array([getattr(one, field) for one in drawn]) for field in ("trace", "wavelet"))
    return {"f1": family.f1_scores(drawn, jbg.deconvolve(jax.random.key(seed), traces, wavelet=wavelets)).mean()}


def rotated(hard: dict, rng: np.random.Generator) -> Any:
    """Echoes of a known burst, each turned by up to 45 degrees, as on reflection from a lossy layer."""
    times = hard["four_echoes"](rng)
    bursts = hilbert(hard["burst"](np.arange(hard["SHORT"]) - times[..., None], 12))
    clean = np.sum(bursts * np.exp(1j * np.pi / 4 * rng.uniform(-1, 1, (*times.shape, 1))), 1).real
    return hard["Trial"](hard["noisy"](rng, clean, 0.003), hard["known_burst"](), hard["finds"](times, 2, 0.97))


def lone_echo(hard: dict, seed: int) -> dict[str, float]:
    """One echo a trace, between samples: how well it is timed, and how often its 95% bar covers."""
    rng = np.random.default_rng(seed)
    times = rng.uniform(90, 110, 200)
    traces = hard["noisy"](rng, hard["ricker"](np.arange(200) - times[:, None]), 0.1)
    table = jbg.events(jbg.deconvolve(jax.random.key(seed), traces, wavelet=jbg.ricker(0.1), origin=15))
    errors = np.abs(table["time"] - times[table["trace"]])
    near = errors < 2
    return {"rms": np.sqrt(np.mean(errors[near] ** 2)), "cover": np.mean((errors <= 1.96 * table["time_std"])[near])}


def steep_drift(cases: dict, seed: int) -> dict[str, float]:
    """The paper's traces, blind, on a swell of a hundred times the noise."""
    case = cases["table1"](seed, 60)
    swell = 10 * np.sin(np.arange(200) / 60 + np.random.default_rng(seed).uniform(0, 7, (60, 1)))
    fit = jax.device_get(jbg.deconvolve(jax.random.key(seed), case.traces + swell, 10, origin=0))
    scores = cases["score"](case, fit.signal, fit.spike_probability > 0.5, fit.wavelet)
    return {"relative_mse": scores["relative_mse"], "baseline_error": np.std(fit.baseline - swell)}


def off_model(hard: dict, name: str, seed: int) -> dict[str, float]:
    """The means over three seeds."""
    draw = (hard["GROUPS"]["events"] | hard["GROUPS"]["robust"] | {"rotated": partial(rotated, hard)})[name]
    rows = []
    for own in range(seed, seed + 3):
        trial = draw(np.random.default_rng(own))
        options = trial.options
        if name == "busy_neuron":  # The search takes far longer than the rest.
            options = {"wavelet": hard["transient"](np.arange(100.0), 1, 12), "positive": True}
        fit = jbg.deconvolve(jax.random.key(own), trial.traces, **options)
        holds, figure = trial.judge(fit, jbg.events(fit))
        rows.append({"f1": float(figure.split()[1]), "ok": np.mean(fit.status == jbg.Status.OK), "holds": float(holds)})
    return pd.DataFrame(rows).mean().to_dict()


def steel(data: Path, seed: int) -> dict[str, float]:
    """The rows near each true event, which should be 1."""
    truth = np.array(json.loads((data / "events.json").read_text())["steel_10mm.csv"]["amplitude"])
    trace, keys = jbg.io.read(data / "steel_10mm.csv").load(np.arange(1))[0], 3
    table = jbg.events(jbg.deconvolve(jax.random.key(seed), np.tile(trace, (keys, 1)), 60))
    near = [np.sum(np.abs(table["time"][table["trace"] == key] - truth[:, None]) <= 25, 1) for key in range(keys)]
    return {"one_row": np.mean(np.equal(near, 1)), "rows": len(table["time"]) / keys}


def recorded(real: dict, data: Path, name: str, seed: int) -> dict[str, float]:
    """The hardest part of each of the recordings that `recordings.py` scores."""
    if name == "acrylic":
        traces = scipy.io.loadmat(data / "acrylic_scan.mat")["ptx"].T[52:74]
        rows, thickness = recordings.faces_of(recordings.solved(seed, traces, wavelet_length=30, shared=True)[1])
        return {"one_row": np.mean(rows == 1), "scatter": np.std(thickness)}
    if name == "ecg":
        records = dict(np.load(data / "ecg_records.npz"))
        (table,) = recordings.solved(seed, records["traces"][2:3], wavelet_length=40)[1]
        return {
            "one_row": np.mean(recordings.rows_a_beat(table["time"].to_numpy(), real["true_times"](records, 2)) == 1)
        }
    cells = dict(np.load(data / "calcium_cells.npz"))
    slow = np.array([4, 5])
    cells |= {name: cells[name][slow] for name in ("traces", "hertz", "group")}
    cells["event_trace"] -= slow[0]
    fit, tables = recordings.solved(seed, cells["traces"][:, :3600], wavelet_length=90, positive=True, origin="onset")
    ((correlation, f1),) = real["calcium_scores"](cells, fit.signal, recordings.times_of(tables)).values()
    return {"correlation": correlation, "f1": f1}


def measure(mechanism: str, names: tuple[str, ...], seed: int, cases: Path, data: Path) -> list[dict]:
    """It changes the engine, so it runs in a process of its own."""
    for path, change in ABLATIONS[mechanism].changes.items() if mechanism else ():
        module, name = path.split(".")
        module = importlib.import_module(f"jbg.deconvolution.{module}")
        setattr(module, name, change(getattr(module, name)))
    plain, hard = (runpy.run_path(str(cases / file)) for file in ("cases.py", "hard.py"))

    def scores(name: str) -> dict[str, float]:
        if name == "steel":
            return steel(data, seed)
        if name == "lone_echo":
            return lone_echo(hard, seed)
        if name == "steep_drift":
            return steep_drift(plain, seed)
        if name == "family":
            return of_family(seed)
        if name in ("acrylic", "ecg", "calcium"):
            return recorded(recordings.scorers(cases), data, name, seed)
        return on_model(plain, name, seed) if name in _TRACES else off_model(hard, name, seed)

    return [
        {"mechanism": mechanism, "case": name, "measure": measure, "value": value}
        for name in names
        for measure, value in scores(name).items()
    ]


def experiment(seed: int, quick: bool, case_folder: Path, data: Path) -> tuple[pd.DataFrame, None]:
    jobs = (
        [("free events", ("stretched",))] if quick else [(name, ablation.cases) for name, ablation in ABLATIONS.items()]
    )
    jobs += [("", (name,)) for name in sorted({name for _, names in jobs for name in names})]
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        futures = [pool.submit(measure, *job, seed, case_folder, data) for job in jobs]
        table = pd.DataFrame([row for future in futures for row in future.result()])
    whole = table[table.mechanism == ""].drop(columns="mechanism")
    table = table[table.mechanism != ""].merge(whole, on=["case", "measure"], suffixes=("_without", "_with"))
    return table.rename(columns={"value_without": "without", "value_with": "with"}), None


if __name__ == "__main__":
    main(experiment, case_folder="the folder of cases.py and hard.py", data="the folder of recordings")
