"""What each mechanism of the engine is worth: a case's score with it, and without it."""

import importlib
import json
import multiprocessing
import runpy
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

import jbg
from experiments.common import main
from jbg.deconvolution import model

Change = Callable[[Any], Any]


class Ablation(NamedTuple):
    """`changes` gives a new value for each "module.name" of the engine, from its old one."""

    cases: tuple[str, ...]
    changes: dict[str, Change]


def to(value: Any) -> Change:
    return lambda _: value


def without_modes(*modes: int) -> dict[str, Change]:
    return {"model.DEVIATIONS": lambda table: table * np.where(np.isin(range(model.MODES), modes), 1e-6, 1)}


def only(rigid: bool) -> dict[str, Change]:
    return {
        "density.merit": lambda merit: lambda evidence, state: merit(evidence, state) - 1e6 * (state.rigid != rigid)
    }


def stages(change: Change) -> dict[str, Change]:
    return {"schedule.with_effort": lambda with_effort: lambda stage, effort: change(with_effort(stage, effort))}


ABLATIONS = {
    "free events": Ablation(("timing_20_db", "stretched"), only(rigid=True)),
    "rigid traces": Ablation(("band_limited",), only(rigid=False)),
    "stretch": Ablation(("two_neurons",), without_modes(model.STRETCH_MODE) | {"model.STRETCH_SCALE": to(1e-4)}),
    "phase and attenuation": Ablation(("attenuated",), without_modes(model.PHASE_MODE, model.ATTENUATION_MODE)),
    "cloud": Ablation(("steel",), without_modes(*range(model.FIRST_CLOUD_MODE, model.MODES))),
    "heavy-tailed sizes": Ablation(("wide_range",), {"model.SIZE_WEIGHTS": lambda weights: np.eye(len(weights))[0]}),
    "hard core": Ablation(("steel",), {"model.CORE_TURN": to(0.0)}),
    "repulsion": Ablation(("steel",), {"caution.MOST_REPULSION": to(0.0)}),
    "clutter": Ablation(("table1",), {"caution._DETECTION": to(0.0)}),
    "noise levels": Ablation(("steel",), {"levels.draw": to(lambda _, state, *__: state.noise.levels)}),
    "colour": Ablation(("field",), {"noise.draw_colour": to(lambda _, state, *__: state.noise)}),
    "drift": Ablation(("field",), {"model.DRIFT_WEIGHTS": lambda weights: np.eye(len(weights))[0]}),
    "cooling": Ablation(("band_limited",), stages(lambda stage: stage._replace(cooling=1e9))),
    "reluctance": Ablation(("stretched", "attenuated"), stages(lambda stage: stage._replace(reluctance=0.0))),
    "aimed moves": Ablation(("thin_layer", "attenuated"), {"moves._AIMED_SHARE": to(0.0)}),
    "window sampler": Ablation(("band_limited",), {"grid.resolves": to(lambda _: jnp.array(False))}),
    "coloured starts": Ablation(
        ("ecg",), stages(lambda stage: stage._replace(white=jnp.where(stage.events, jnp.maximum(stage.white, 2), 0)))
    ),
    "cost of an event": Ablation(("two_neurons",), {"density._EVENT_COST": to(0.0)}),
    "shrinking the wavelet": Ablation(("two_neurons",), {"wavelet_prior.shrunk": to(lambda wavelet, _: wavelet)}),
    "simplifying the wavelet": Ablation(
        ("ringing",), {"wavelet_prior.simplified": to(lambda wavelet, _: (wavelet, 0.0))}
    ),
    "variations": Ablation(("ringing",), {"search.ROUNDS": lambda rounds: (*rounds[:2], *rounds[3:])}),
    "the free rival": Ablation(
        ("broadening_peaks",), {"search.ROUNDS": lambda rounds: tuple(r for r in rounds if not r.rival)}
    ),
}


def on_model(cases: dict, name: str, seed: int) -> dict[str, float]:
    case = cases[name](seed, {"table1": 500}.get(name, 100))
    taps = case.wavelet.shape[1]
    # A loose bound on the length gives the wavelet's prior something to do.
    options = {"band_limited": {"wavelet": case.wavelet}, "ringing": {"wavelet_length": 2 * taps}}.get(
        name, {"wavelet_length": taps}
    )
    jbg.deconvolve(
        jax.random.key(seed),
        case.traces[:1],
        **jax.tree.map(lambda value: value[:1] if np.ndim(value) else value, options),
    )
    began = time.perf_counter()
    fit = jax.device_get(jbg.deconvolve(jax.random.key(seed), case.traces, origin=0, **options))
    seconds = time.perf_counter() - began
    scores = cases["score"](case, fit.signal, fit.spike_probability > 0.5, fit.wavelet)
    return {"relative_mse": scores["relative_mse"], "false_alarms": scores["false_alarms"], "seconds": seconds}


def off_model(hard: dict, name: str, seed: int) -> dict[str, float]:
    rng = np.random.default_rng(seed)
    if name == "wide_range":  # One echo is a thousand times the others, which stand just clear of the noise.
        times = hard["four_echoes"](rng, 100)
        clean = hard["burst"](hard["ages"](hard["SHORT"], times), 12) @ [1, 1e-3, 1e-3, 1e-3]
        trial = hard["Trial"](hard["noisy"](rng, clean, 4e-4), hard["known_burst"](), hard["finds"](times, 2, 0))
    else:
        trial = hard["GROUPS"]["events"][name](rng)
    fit = jbg.deconvolve(jax.random.key(seed), trial.traces, **trial.options)
    return {"f1": float(trial.judge(fit, jbg.events(fit))[1].split()[1])}


def recorded(data: Path, name: str, seed: int) -> dict[str, float]:
    """The rows near each true event, which should be 1."""
    file, taps, reach, keys = {"steel": ("steel_10mm.csv", 60, 25, 4), "ecg": ("ecg.csv", 40, 18, 1)}[name]
    (truth,) = json.loads((data / "events.json").read_text())[file].values()
    trace = jbg.io.read(data / file).load(np.arange(1))[0, :7200]
    table = jbg.events(jbg.deconvolve(jax.random.key(seed), np.tile(trace, (keys, 1)), taps))
    truth = np.array([time for time in truth if time < len(trace)])
    near = [np.sum(np.abs(table["time"][table["trace"] == key] - truth[:, None]) <= reach, 1) for key in range(keys)]
    return {"one_row": np.mean(np.equal(near, 1)), "rows": len(table["time"]) / keys}


def measure(mechanism: str, names: tuple[str, ...], seed: int, cases: Path, data: Path) -> list[dict]:
    """It changes the engine, so it runs in a process of its own."""
    for path, change in ABLATIONS[mechanism].changes.items() if mechanism else ():
        module, name = path.split(".")
        module = importlib.import_module(f"jbg.deconvolution.{module}")
        setattr(module, name, change(getattr(module, name)))
    plain, hard = (runpy.run_path(str(cases / file)) for file in ("cases.py", "hard.py"))

    def scores(name: str) -> dict[str, float]:
        if name in ("steel", "ecg"):
            return recorded(data, name, seed)
        return (
            on_model(plain, name, seed)
            if name in ("band_limited", "table1", "field", "ringing")
            else off_model(hard, name, seed)
        )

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
