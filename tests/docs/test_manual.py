"""What the manual names exists, and its tutorial runs."""

import pkgutil
import re
import runpy
import shlex
import sys
from pathlib import Path

import pytest
import yaml

import neuroevo
from neuroevo.cli.main import main

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
FENCED = re.compile(r"```(\w*)\n(.*?)```", re.DOTALL)
GROUPS = "task|designer|tuner|fallback|objective|search|ensemble|split|pooling|augment"
# This looks like a setting, and is an argument of a user's own class.
OTHERS = {"designer.neurons"}

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def text_of(page):
    return page.read_text(encoding="utf-8")


def python_blocks(page):
    return [code for language, code in FENCED.findall(text_of(page)) if language == "python"]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", FENCED.sub("", text_of(page)), re.MULTILINE)
    documented = re.findall(r"^::: (.*)", text_of(page), re.MULTILINE)
    return {*documented, *(re.sub(r"[^\w\- ]", "", text.lower()).replace(" ", "-") for text in headings)}


@each_page
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", FENCED.sub("", text_of(page))):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


@each_page
def test_files_and_python_names_exist(page):
    text = text_of(page)
    for path in re.findall(r"\b(?:neuroevo|benchmarks|examples|tests)/[\w/]+\.\w+", text):
        assert (ROOT / path).exists(), path
    imported = re.findall(r"from (neuroevo[\w.]*) import (\w+)", text)
    for name in {*re.findall(r"\bneuroevo(?:\.\w+)+", text), *map(".".join, imported)} - OTHERS:
        pkgutil.resolve_name(name)
    source = "\n".join(map(text_of, [*ROOT.glob("neuroevo/**/*.py"), *ROOT.glob("examples/*.py")]))
    classes = {*re.findall(r"class (\w+)", source), "DataParallel", "NonZero", "PassengerId"}
    classes |= {"MultiBinary", "MultiDiscrete", "NormalizeObservation", "NormalizeReward", "TimeLimit"}
    assert set(re.findall(r"`((?:[A-Z]+[a-z]+){2,})[`(]", text)) <= classes


@each_page
def test_settings_exist(page):
    known = set(re.findall(r"^\| `([\w.]+)`", text_of(ROOT / "docs/settings.md"), re.MULTILINE))
    for task in ROOT.glob("conf/task/*.yaml"):
        known |= {f"task.{key}" for key in yaml.safe_load(text_of(task))["task"]}
    known = {".".join(key.split(".")[:2]) for key in known}
    known |= {f"search.{name}" for name in dir(neuroevo.Evolution(1, 1))}
    named = set(re.findall(rf"(?<![\w./])(?:{GROUPS})\.(?!md\b|_target_)\w+", text_of(page)))
    assert named - OTHERS <= known


def test_the_api_reference_has_every_public_name():
    documented = re.findall(r"^::: .*\.(\w+)$", text_of(ROOT / "docs/api.md"), re.MULTILINE)
    assert set(neuroevo.__all__) <= set(documented)


def test_the_code_on_evolution_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    xor, *others = python_blocks(ROOT / "docs/fitness.md")
    xor_in_readme = python_blocks(ROOT / "README.md")[-1]
    names = {}
    for code in (xor, xor_in_readme):
        exec(code, names)
        assert names["search"].best(names["x"]).flatten().round().tolist() == [0, 1, 1, 0]
    for code in others:
        exec(code, names)


def test_the_tutorial_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    short = ["search.generations=2", "search.population=3", "search.halvings=1", "tuner.polish=5"]
    (_, own_code), *blocks = FENCED.findall(text_of(ROOT / "docs/tutorial.md"))
    Path("mine.py").write_text(own_code)
    names = {}
    for language, code in blocks:
        if language == "python":
            exec(code, names)
        if language != "sh":
            continue
        for program, *arguments in map(shlex.split, code.replace("\\\n", "").splitlines()):
            if program == "python":
                runpy.run_path(arguments[0], run_name="__main__")
            else:
                assert main(arguments + short * (arguments[0] == "run")) == 0
    del sys.modules["mine"]

    cascade, labels = names["cascade"], names["out"].label.tolist()
    assert cascade.report["guarantee"]["certified"] and cascade.stages
    assert cascade.report["test"]["added_error"] is None, "The log must have no labels."
    assert f"{cascade.report['test']['fallback']['macs_per_sample']:,.0f} MACs" in text_of(
        ROOT / "docs/tutorial.md"
    )
    assert names["label"].tolist() == labels
    assert [line.split(",")[1] for line in text_of(Path("answers.csv")).splitlines()[1:]] == list(
        map(str, labels)
    )
