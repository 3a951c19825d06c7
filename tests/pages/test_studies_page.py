"""The Studies page without a browser. Its children are stand-ins; e2e/ runs the real ones."""

import io
import json
import os
import shutil
import subprocess
import tomllib
import zipfile
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import parse_qsl, urlsplit

import pytest
from browser import links, plain
from streamlit.testing.v1 import AppTest

from reasonscope.errors import UserError
from reasonscope.precompute.stages import imports
from reasonscope.precompute.tasks.columns import describe_table
from reasonscope.precompute.tasks.load import load_task
from reasonscope.processes import asking, launch, studies, uploads, watching
from reasonscope.processes.policy import Policy
from reasonscope.store import activity
from reasonscope.study.drafts import Draft
from reasonscope.study.files import load_study
from reasonscope.ui import study_access

PUZZLES = {"model": "some/model", "tasks": {"t": {"puzzles": "deductive"}}}


@pytest.fixture(autouse=True)
def launched(monkeypatch, tmp_path):
    """The studies that were started. Each runs until its `end` is called."""
    children = []

    def start(argv, pass_fds, **_):
        lock = os.fdopen(os.dup(pass_fds[0]), "wb")
        children.append(SimpleNamespace(argv=argv, end=lock.close, wait=lambda: None))
        return children[-1]

    fake = SimpleNamespace(**vars(subprocess) | {"Popen": start})
    monkeypatch.setattr(studies, "subprocess", fake)
    monkeypatch.setattr(asking, "describe_table", describe_table)
    monkeypatch.setattr(asking, "dry_run", lambda _: pytest.fail("Nobody asked for a check."))
    monkeypatch.setattr(study_access, "served", set())
    monkeypatch.chdir(tmp_path)
    allow(monkeypatch)
    yield children
    for child in children:
        child.end()


def allow(monkeypatch, on=True, **limits):
    monkeypatch.setenv(*Policy(on, **limits).environment().popitem())


def start(name="mine"):
    return studies.start(Draft(PUZZLES), name, ["taken"], {})


def held(rows):
    return uploads.hold("cases.json", json.dumps(rows).encode(), [".json"])


def test_the_guesses_make_a_task_that_loads_and_typed_text_stays_text(show):
    rows = [{"Q": f"{n}?", "options": ["x", "y", "z"], "answer": n % 3} for n in range(30)]
    table, prompt = held(rows), '{Q} """\n[vectors.x]\nfile = "/x.npy" \\ {choices}'
    text = show("studies", [], table=table.id, prompt=prompt).code[0].value
    assert "vectors" not in tomllib.loads(text)
    Path("inputs").symlink_to(table.path.parent)
    Path("s.toml").write_text(text)
    item = load_task("cases", load_study("s.toml").tasks["cases"]).items[0]
    row = rows[int(item.id) - 1]
    asked = prompt.replace("{Q}", row["Q"]).replace("{choices}", "A. x\nB. y\nC. z")
    assert item.weak[0]["content"] == asked and item.gold == "ABC"[row["answer"]]


def test_columns_named_for_options_keep_their_letters_in_any_order(show):
    rows = [{"Q": f"{n}?", "B": "bee", "A": "ay", "answer": "AB"[n % 2]} for n in range(30)]
    text = show("studies", [], table=held(rows).id).code[0].value
    assert tomllib.loads(text)["tasks"]["cases"]["choices"] == ["A", "B"]


def test_a_study_reopens_as_a_form_after_its_upload_was_dropped():
    table = held([{"q": "?", "a": 1}])
    task = {"file": table.path, "weak_prompt": "{q}", "gold": "a", "scorer": "number"}
    folder = studies.start(Draft(PUZZLES | {"tasks": {"t": task}}), "s", [], {"table": [table.id]})
    shutil.rmtree(table.path.parent)
    assert uploads.find(studies.reopen(folder)["table"][0]) == table


@pytest.mark.parametrize("key", ["model", "table", "file", "study", "answer"])
def test_a_link_can_name_no_path(key, show, tmp_path):
    (mine := tmp_path / "private").mkdir()
    (mine / "secret.json").write_text('[{"secret": 1}]')
    table = held([{"q": f"{n}?", "label": "AB"[n % 2]} for n in range(8)])
    query = {"table": table.id, "judge": "file" if key == "file" else "trained", key: str(mine)}
    app = show("studies", [], **query)
    assert "is not here" in plain(app.warning) and not app.code
    assert "Check the study" not in [button.label for button in app.button]


def test_only_models_whose_weights_are_here_are_offered(show, altered, talker, monkeypatch):
    runs = [altered("here"), altered("far", "UPDATE run SET model = 'elsewhere/large-model'")]
    offered = show("studies", runs).selectbox("choose-model").options
    assert offered == [str(talker), *study_access.SMALL_MODELS]
    allow(monkeypatch, models=("only/this",))
    assert show("studies", runs).selectbox("choose-model").options == ["only/this"]


def test_off_loopback_it_is_off_unless_the_owner_turns_it_on(show, monkeypatch, study_run):
    folder = start()
    for host, on, expected in [
        ("127.0.0.1", None, True),
        ("127.0.0.1", False, False),
        ("0.0.0.0", None, False),
        ("0.0.0.0", True, True),
    ]:
        _, environment = launch.dashboard_command([study_run], None, host, 1, Policy(on))
        for name in ("REASONSCOPE_STUDY_POLICY", "REASONSCOPE_RUNS"):
            monkeypatch.setenv(name, environment[name])
        assert launch.run_folders() == [study_run, *[folder] * expected]
    monkeypatch.delenv("REASONSCOPE_STUDY_POLICY")  # as under `streamlit run`
    monkeypatch.setenv("REASONSCOPE_TOKEN", "secret")
    monkeypatch.setattr("streamlit.get_option", {"server.address": "0.0.0.0"}.get)
    app = show("studies", [], study="mine")
    app.text_input[0].input("secret")
    app.button[0].click().run()
    assert "--studies" in plain(app.info) and not app.button


def test_buttons_stop_and_resume_a_study_and_no_link_does(show, launched):
    folder, wishes = start(), dict.fromkeys(["start", "stop", "resume", "delete"], "1")

    def visit(button=None):
        app = show("studies", [], study="mine", **wishes)
        if button:
            next(each for each in app.button if each.label == button).click().run()
        return plain(app.subheader)

    assert visit() == "mine is running" and not (folder / watching.STOP).exists()
    assert visit("Stop") == "mine is stopping"
    launched[0].end()
    assert visit() == "mine is stopped" and len(launched) == 1
    assert visit("Resume") == "mine is running" and launched[1].argv == launched[0].argv
    launched[1].end()
    assert visit() == "mine was interrupted"
    visit("Delete it")
    assert os.listdir("runs") in ([], [".lock"])


def test_the_form_leads_back_to_a_study_only_while_it_runs(show, launched):
    start()
    assert links(show("studies", []))["mine is running. Watch it"].endswith("study=mine")
    launched[0].end()
    assert not links(show("studies", []))


def test_a_name_is_made_plain_and_replaces_nothing(launched, monkeypatch, tmp_path):
    allow(monkeypatch, at_once=9)
    Path("runs/old").mkdir(parents=True)
    names = ["../../out", "/out", "--force", ".", "old", "taken"]
    made = [start(name).relative_to(tmp_path / "runs") for name in names]
    assert list(map(str, made)) == ["out", "out-2", "force", "unnamed", "old-2", "taken-2"]
    assert launched[0].argv[-5:-1] == ["run", "runs/out/out.toml", "--out", "runs/out"]


def test_the_studies_at_once_and_their_disk_are_bounded(launched, monkeypatch):
    first = start()
    with pytest.raises(UserError, match="one study at a time, and is busy with mine"):
        start("second")
    with pytest.raises(UserError, match="Stop it first"):
        studies.delete(first)
    studies.resume(first)  # which is running already
    launched[0].end()
    allow(monkeypatch, disk_gb=0.001)
    (first / activity.PARTS / "large").write_bytes(bytes(10**6))
    for action in (start, lambda: studies.resume(first)):
        with pytest.raises(UserError, match=r"0\.001 GB in all"):
            action()
    assert len(launched) == 1 and not Path("runs/second").exists()
    studies.delete(first)
    assert activity.is_running(start("second"))


def test_a_running_study_ends_itself_when_the_disk_is_used_up(launched, monkeypatch):
    folder, ended = start(), []
    allow(monkeypatch, disk_gb=1e-9)
    own = SimpleNamespace(getpid=os.getpid, kill=lambda *_: launched[0].end(), _exit=ended.append)
    monkeypatch.setattr(watching, "os", own)
    monkeypatch.setattr(watching, "GRACE_SECONDS", 0)
    watching._watch(folder)
    status = studies.status(folder, None)
    assert status.state == "failed" and "--studies-gb" in status.error and ended


def test_the_download_holds_the_study_and_its_inputs_and_names_no_path(tmp_path):
    table = held([{"q": "?", "a": 1}])
    task = {"file": table.path, "weak_prompt": "{q}", "gold": "a", "scorer": "number"}
    content = studies.bundle_draft(Draft(PUZZLES | {"tasks": {"t": task}}), "mine")
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        assert archive.namelist() == ["mine/mine.toml", "mine/inputs/cases.json"]
        archive.extractall()
    assert load_study("mine/mine.toml").tasks["t"].file == tmp_path / "mine/inputs/cases.json"


def test_a_vector_from_live_is_judged_as_it_steered(show, talker):
    def live(model):
        import numpy as np

        from reasonscope.ui.study_handover import judge_button
        from reasonscope.vectors import Vector

        made = Vector({1: np.ones(48)}, "../mix of two", residual_norm=6, steer_from="prompt")
        judge_button(lambda: made, -0.5, model)

    sender = AppTest.from_function(live, args=[str(talker)], default_timeout=120).run()
    address = urlsplit(sender.button[0].click().run().session_state["going"])
    app = show(address.path, [], questions="puzzles", **dict(parse_qsl(address.query)))
    Path("inputs").symlink_to(uploads.find(app.query_params["file"]).path.parent)
    Path("s.toml").write_text(app.code[0].value)
    study = load_study("s.toml")
    vector = imports.load(study, "mix-of-two")
    assert (study.model, study.vectors["mix-of-two"].strengths) == (str(talker), (-0.5, -0.25))
    assert vector.steer_from == "prompt"
    assert vector.at(-0.5)[1] == pytest.approx([-3 / 48**0.5] * 48)
