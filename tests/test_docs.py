import re
from pathlib import Path

import pytest

import jbg

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
LONG = ("calcium", "gradients", "seismic", "studies", "ultrasonic")


def examples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def case(page):
    """Optax's own schedules need JAX's standard promotion."""
    marks = [pytest.mark.inner] * ("optax" in "".join(examples(page))) + [pytest.mark.long] * (page.stem in LONG)
    return pytest.param(page, id=page.name, marks=marks)


@pytest.mark.parametrize("page", [case(page) for page in PAGES if examples(page)])
def test_every_example_runs_and_its_assertions_hold(page, tmp_path, monkeypatch, quick_compiling):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "Agg")
    names = {}
    for code in examples(page):
        exec(compile(code, page.name, "exec"), names)


def test_links_lead_somewhere():
    for page in PAGES:
        for target in re.findall(r"\]\(([^)#:]+)[)#]", page.read_text(encoding="utf-8")):
            assert (page.parent / target).exists(), f"{page.name}: {target}"


def test_the_reference_lists_every_public_name_and_status():
    reference = (ROOT / "docs/reference.md").read_text(encoding="utf-8")
    modules = (jbg, jbg.mixture, jbg.study, jbg.inference, jbg.estimation)
    names = [*(name for module in modules for name in module.__all__), *jbg.Status.__members__]
    assert [name for name in names if not re.search(rf"\b{name}\b", reference)] == []
