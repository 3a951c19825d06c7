"""Every command, study file and snippet of the manual is run as printed, and its links resolve."""

import argparse
import re
import runpy
import shlex
import shutil
import tomllib
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path

import pytest
import tomli_w
from markdown_it import MarkdownIt
from paths import ROOT
from reader import Reader, make_home, merged
from typer.main import get_command

from reasonscope import cli
from reasonscope.precompute.pipeline import STAGES
from reasonscope.precompute.stages.items import load_tasks
from reasonscope.store import Results
from reasonscope.study import Study
from reasonscope.study.files import PRESETS, STARTER, load_study

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
WHOLE_STUDIES = ROOT / "docs/published.md"  # other pages show parts of a study
TUTORIAL = ROOT / "docs/tutorial.md"  # its steps build on each other, so one test follows them all
COMMANDS = get_command(cli.app).commands
# Code in a sentence is a command if it starts with one of these, and goes on.
PROGRAMS = r"(reasonscope|make|python3?|pytest|pip|streamlit|ssh|scp|curl|hf|apt-get|git|ray) "
NOT_RUN = {  # by how the command begins
    "make run": "It installs, then calls `reasonscope start`, which test_cli.py runs.",
    "reasonscope start ": "Likewise.",
    "make setup": "It made the environment that is running now.",
    "source .venv/bin/activate": "Likewise.",
    "make test": "It is running now.",
    "pytest ": "So is this.",
    "make lint": "CI runs it after these tests.",
    "make example": "An hour on real weights; test_example.py checks what it wrote.",
    "pip install ": "It downloads torch; test_install.py installs the package alone.",
    "ssh -N ": "It only forwards a port.",
    "hf auth login": "It needs an account.",
    "python -m nltk.downloader wordnet": "A download; tests/setup.sh runs this or the next.",
    "apt-get install wordnet-base": "Likewise.",
    "python -m reasonscope.schema ": "It rewrites a page, which test_store.py checks is current.",
    "python benchmarks/": "They time real shapes. Their own parsers check their arguments here.",
    "python tests/support/browser.py ": "It takes screenshots, with the browser tests' code.",
}

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def tokens(page):
    blocks = MarkdownIt().enable("table").parse(page.read_text("utf-8"))
    return [token for block in blocks for token in (block, *(block.children or ()))]


def commands(token):
    if token.type == "code_inline":
        line = token.content.replace("STUDY", "quick").replace("DIR", "runs/quick")
        return [line] if re.match(PROGRAMS, line) else []
    lines = re.findall(r"(?:'[^']*'|\\\n|.)+", token.content) if token.info == "sh" else []
    words = (shlex.split(line.replace("\\\n", ""), comments=True) for line in lines)
    return [shlex.join(line) for line in words if line]


def anchors(page):
    found = tokens(page)
    headings = [b.content for a, b in pairwise(found) if a.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.fixture(scope="module")
def home(tmp_path_factory, study_run):
    make_home(folder := tmp_path_factory.mktemp("home"), study_run)
    return folder


@pytest.fixture
def reader(home, monkeypatch):
    monkeypatch.chdir(home)
    for written in home.glob("*.toml"):
        written.unlink()
    with ExitStack() as stack:
        yield (someone := Reader(monkeypatch, stack))
    assert someone.strayed == []


def type_commands(token, reader):
    for line in commands(token):
        if named := re.fullmatch(r"reasonscope (\w+)", line if token.info != "sh" else ""):
            assert named[1] in COMMANDS
        elif not line.startswith(tuple(NOT_RUN)):
            reader.type(line)


@pytest.mark.parametrize("page", [x for x in PAGES if x != TUTORIAL], ids=lambda page: page.name)
@pytest.mark.slow
def test_commands_and_snippets_run(page, reader):
    for token in tokens(page):
        assert token.type != "fence" or token.info in ("", "sh", "toml", "python", "sql")
        type_commands(token, reader)
        if token.info == "python":
            exec(reader.local(token.content), {})
        if token.info == "sql":
            with Results("runs/quick") as run:
                assert run.rows(token.content)


@pytest.mark.parametrize(
    "page",
    [x for x in PAGES if "```toml" in x.read_text("utf-8") and x not in (WHOLE_STUDIES, TUTORIAL)],
    ids=lambda p: p.name,
)
@pytest.mark.slow
def test_a_pages_settings_run_when_pasted_into_a_new_study(page, reader):
    study = tomllib.loads(STARTER.read_text("utf-8"))
    for token in tokens(page):
        if token.info == "toml":
            study = merged(study, tomllib.loads(token.content))
    Path("mine.toml").write_text(tomli_w.dumps(study), "utf-8")
    reader.type("reasonscope run mine.toml")


@pytest.mark.slow
@pytest.mark.parametrize(
    "study",
    [token.content for token in tokens(WHOLE_STUDIES) if token.info == "toml"],
    ids=lambda study: "-".join(tomllib.loads(study)["tasks"]),
)
def test_a_published_data_sets_study_runs_as_printed(study, reader):
    name = "-".join(tomllib.loads(study)["tasks"])
    Path(f"{name}.toml").write_text(study, "utf-8")
    reader.type(f"reasonscope run {name}.toml")


@pytest.mark.slow
def test_the_tutorial_leads_to_a_verdict_and_its_next_steps_work(reader, capsys):
    text, study = TUTORIAL.read_text("utf-8"), Path("first.toml")
    for token in tokens(TUTORIAL):
        if token.info == "toml":
            study.write_text(token.content, "utf-8")
        type_commands(token, reader)
    with Results("runs/first") as run:
        [label] = run.column("SELECT verdict FROM verdicts")
        assert "features" not in run.column("SELECT stage FROM stages")
    assert f"fitted on shopping: {label}" in capsys.readouterr().out

    written = re.search(r"replace the `readout` line with `(.*?)`", text)[1]
    edited = re.sub(r"(?m)^readout.*", written, study.read_text("utf-8"))
    study.write_text(edited.partition("[features]")[0], "utf-8")
    reader.type("reasonscope run first.toml")
    with Results("runs/first") as run:
        assert run.rows("FROM verdicts") and run.rows("FROM generations WHERE sample = 0")
        assert run.rows("FROM feature_changes")


def test_the_tutorials_table_is_as_it_says(tmp_path):
    text, table = TUTORIAL.read_text("utf-8"), ROOT / "docs/questions.csv"
    lines = table.read_text("utf-8").splitlines()
    assert "\n".join(lines[:3]) in text
    for line in lines[1:]:
        price, money = map(int, re.findall(r"\$(\d+)", line))
        assert line.endswith(",Yes" if money >= price else ",No")
    [study] = [token.content for token in tokens(TUTORIAL) if token.info == "toml"]
    (tmp_path / "first.toml").write_text(study, "utf-8")
    shutil.copy(table, tmp_path)
    [task] = load_tasks(load_study(tmp_path / "first.toml")).values()
    sizes = dict(re.findall(r"(\d+)\b[^(\d]*\(\*(\w+)\*\)", text))
    assert sizes == {str(len(task.split(name))): name for name in ("train", "dev", "test")}


def test_the_python_examples_give_what_they_say(reader, capsys):
    names = {}
    for page in ("architecture.md", "results.md"):
        [block] = [each.content for each in tokens(ROOT / "docs" / page) if each.info == "python"]
        exec(block, names)
    assert names["end"].tokens and len(names["effects"]) and names["added"]
    assert names["card"].decode(names["end"].tokens) in capsys.readouterr().out


def test_the_starters_own_examples_run(reader):
    text = re.sub(r"(?m)^# (?=\[|\w+ = )", "", STARTER.read_text("utf-8"))
    Path("mine.toml").write_text(text, "utf-8")
    reader.type("reasonscope run mine.toml --only sweep")
    with Results("runs/mine") as run:
        assert "formal" in run.vectors() and "triage" in run.column("SELECT task FROM effects")


def test_what_is_not_run_is_still_in_the_manual_and_exists():
    lines = [line for page in PAGES for token in tokens(page) for line in commands(token)]
    assert [start for start in NOT_RUN if not any(x.startswith(start) for x in lines)] == []
    for line in lines:
        if script := re.match(r"(?:python3?|pytest) (\S+\.py)", line):
            assert (ROOT / script[1]).is_file(), line
        if target := re.match(r"make (\w+)", line):
            assert f"\n{target[1]}:" in (ROOT / "Makefile").read_text("utf-8")


class Parsed(Exception):
    """A script has accepted its arguments, and is stopped before it does any work."""


@pytest.mark.slow
def test_each_benchmark_accepts_the_arguments_that_the_manual_gives_it(monkeypatch):
    parse = argparse.ArgumentParser.parse_args

    def parse_and_stop(parser):
        parser.allow_abbrev = False
        raise Parsed(parse(parser))

    monkeypatch.setattr(argparse.ArgumentParser, "parse_args", parse_and_stop)
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    lines = [line for page in PAGES for token in tokens(page) for line in commands(token)]
    for line in (line for line in lines if line.startswith("python benchmarks/")):
        _, script, *arguments = shlex.split(line)
        assert "parse_args()" in (ROOT / script).read_text("utf-8"), f"It would run: {line}"
        monkeypatch.setattr("sys.argv", [script, *arguments])
        with pytest.raises(Parsed):
            runpy.run_path(str(ROOT / script), run_name="__main__")


def test_the_manual_names_every_command_setting_stage_and_preset():
    manual = "".join(page.read_text("utf-8") for page in PAGES)
    shown = [name for name, command in COMMANDS.items() if not command.hidden]
    assert [name for name in shown if f"reasonscope {name}" not in manual] == []
    assert [name for name in PRESETS if f"`{name}`" not in manual] == []
    stages = (ROOT / "docs/runs.md").read_text("utf-8")
    assert [stage.name for stage in STAGES if f"`{stage.name}`" not in stages] == []
    schema, page = Study.model_json_schema(), (ROOT / "docs/settings.md").read_text("utf-8")
    sections = (schema, *schema["$defs"].values())
    keys = {key for section in sections for key in section.get("properties", ())}
    assert [key for key in keys if not re.search(rf"`\[*(bias\.)?{key}(`| =|\.|\])", page)] == []


@each_page
def test_links_resolve(page):
    for link in (token.attrs.get("href") or token.attrs.get("src") for token in tokens(page)):
        if link and "://" not in link:
            path, _, anchor = link.partition("#")
            target = page.parent / (path or page.name)
            assert target.exists(), link
            assert not anchor or anchor in anchors(target), link
