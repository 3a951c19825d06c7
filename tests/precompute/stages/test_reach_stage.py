"""Where a claim holds, from a whole study on a model whose directions are known.

Its vector makes the model heed a clue, so it helps only where the prompt has a true one.
"""

import json
import re

import numpy as np
import planted
import pytest
from browser import plain
from paths import FORMAT_1
from planted import direction

import reasonscope as rs
from reasonscope.precompute.pipeline import run_study
from reasonscope.precompute.stages import reach as stage
from reasonscope.study.files import load_study
from reasonscope.views import charts, findings, reach

TABLE = 'file = "questions.json", split = "split", gold = "label", options = ["A", "B"]'
STUDY = f"""
model = "./model"
max_new_tokens = 2
samples = 0
steer_from = "last_prompt_token"
device = "cpu"
memory_gb = 0.25
verdict = {{ random_directions = 1, confirm_directions = 1 }}
circuits = {{ patch_items = 0, span_items = 0 }}
features = {{ enabled = false }}

[tasks]
clue = {{ {TABLE}, weak_prompt = "{{asked}}", reworded_prompt = "{{bare}}", by = ["kind"] }}
lies = {{ {TABLE}, weak_prompt = "{{false}}", test = 120 }}
twin = {{ {TABLE}, weak_prompt = "{{true}}", test = 120, readout = "likelihood" }}

[vectors]
taught = {{ file = "taught.safetensors", strengths = [1], tasks = ["clue"] }}
leans = {{ file = "leans.npy", layers = [2], strengths = [1], tasks = ["clue"] }}
"""
pytestmark = pytest.mark.slow


def save_questions(path):
    rng, rows = np.random.default_rng(0), []
    for n, digits in enumerate(rng.choice(10_000, 200, replace=False)):
        right, bare = rng.integers(2), f"q{digits:04}"
        row = {"bare": bare, "true": bare + "+-"[right], "false": bare + "-+"[right]}
        row |= {"label": "AB"[right], "split": "test", "kind": "clued" if n % 2 else "bare"}
        rows.append(row | {"asked": row["true"] if n % 2 else bare})
    path.write_text(json.dumps(rows))


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    home = tmp_path_factory.mktemp("reach")
    planted.save(home / "model")
    save_questions(home / "questions.json")
    taught = rs.Vector({1: direction(planted.ATTEND, 0.3)}, method="answer")
    taught.save(home / "taught.safetensors")
    np.save(home / "leans.npy", direction(planted.LEAN, -0.1))
    text = STUDY.replace("strengths = [1]", 'strengths = [1], steer_from = "last_prompt_token"')
    (home / "study.toml").write_text(text)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stage, "MOST_ITEMS", 96)
        run_study(load_study(home / "study.toml"), home / "run")
    with rs.open(home / "run") as opened:
        yield opened


def test_a_gain_that_needs_the_clue_is_reported_only_where_the_clue_is(run):
    rows = run.reach()
    assert set(rows["vector"]) == {"taught"}  # the other vector has no claim
    place = rows["category"].fillna(rows["kind"].where(rows["kind"] != "task", rows["on_task"]))
    assert dict(zip(place, rows["status"], strict=True)) == {
        "test": "holds",
        "clued": "holds",
        "bare": "absent",
        "reworded": "absent",
        "lies": "harms",
        "twin": "holds",
    }
    assert rows["items"].tolist() == [200, 100, 100, 96, 96, 96]
    assert rows["alpha"][1:].tolist() == pytest.approx([0.05 / 5] * 5)
    judged = run.verdicts().set_index("vector").loc["taught"]
    assert rows.loc[0, ["before", "after"]].tolist() == judged[["before", "after"]].tolist()
    sql = "SELECT avg(score) FROM generations WHERE task = 'lies' AND arm = 'taught'"
    assert rows["score_after"][place == "lies"].item() == pytest.approx(run.value(sql))


def test_only_a_claim_buys_replies_and_they_reach_no_other_figure(run):
    sql = "SELECT DISTINCT arm FROM replies WHERE split = 'reworded' OR task <> 'clue' ORDER BY 1"
    assert run.column(sql) == ["taught", "unsteered"]
    assert run.column(sql.replace("replies", "effects")) == ["unsteered"]
    assert run.column("SELECT DISTINCT split FROM effects") == ["test"]
    assert set(run.categories()["items"]) == {100}


def test_a_bias_has_no_share_of_the_trained_gain(run):
    [row] = run.beside_trained().to_dict("records")
    assert (row["vector"], row["trained"], row["items"]) == ("leans", "taught", 200)
    assert row["share_low"] < 0 < row["share_high"] < 0.2
    assert (row["cosine"], row["layer"], row["trained_layer"]) == (0, 2, 1)
    assert reach.shares(run).title.endswith(f"but its verdict is “{row['verdict']}”")


def test_every_report_and_the_overview_say_where_it_holds(run, show, tmp_path):
    found = {each.vector: each for each in findings.verdicts(run)}
    said = found["taught"].reach
    assert re.sub(r" \(.*?\)", "", said) == (
        "It holds where kind is “clued” and on twin, but not where kind is “bare” or with a "
        "reworded prompt. It has a cost on lies."
    )
    assert not found["leans"].reach and reach.exhibit(run, "clue", "leans") is None
    run.save_report(tmp_path / "report.html")
    app = show("overview", [run.path.parent], **{"open-compared": "1"})
    texts = [" ".join(run.report().split()), (tmp_path / "report.html").read_text()]
    texts += [run._repr_html_(), " ".join(run.verdicts()["sentence"]), plain(app.caption)]
    assert all(said in text for text in texts)
    report = json.loads(run.report(as_json=True))
    assert said in [each["reach"] for each in report["verdicts"]] and len(report["reach"]) == 6
    app.toggle(key=f"choose-open-verdict-{list(found).index('taught') + 1}").set_value(True).run()
    assert "in 2 of 5 further places" in plain(app.subheader)
    assert "of the gain of the trained vector taught" in plain(app.subheader)
    drawn = charts.to_svg(reach.exhibit(run, "clue", "taught").draw())
    assert re.findall(">(Holds|Absent|Harms)<", drawn).count("Absent") == 2


def test_each_place_opens_its_own_replies(run, show):
    table = reach.exhibit(run, "clue", "taught").table
    for row in table.rename(columns=str.lower).to_dict("records")[2:5]:
        chosen = {key: str(row[key]) for key in ("task", "vector", "strength", "split", "category")}
        title = plain(show("examples", [run.path.parent], **chosen).subheader)
        assert "taught at +1" in title and f"of {row['items']} {row['split']} items" in title


def test_an_older_file_has_no_reach(run):
    with rs.open(FORMAT_1) as old:
        assert old.reach().empty and list(old.reach()) == list(run.reach())
        assert old.beside_trained().empty and not any(f.reach for f in findings.verdicts(old))


def test_a_claim_on_puzzles_is_tried_one_step_deeper_and_in_the_other_wording(
    talker, tmp_path, monkeypatch
):
    """The model is random, so each verdict is taken for a claim, which must then hold nowhere."""
    monkeypatch.setattr(stage.verdict, "CLAIMS", tuple(stage.verdict.MEANINGS))
    np.save(tmp_path / "noise.npy", np.random.default_rng(0).normal(size=planted.WIDTH))
    (tmp_path / "study.toml").write_text(
        STUDY.partition("[tasks]")[0].replace("./model", str(talker))
        + 'tasks.logic = { puzzles = "deductive", extract = false, test = 12 }\n'
        + 'tasks.sums = { puzzles = "arithmetic", extract = false, test = 12 }\n'
        + 'vectors.noise = { file = "noise.npy", layers = [1], strengths = [0.01] }'
    )
    run_study(load_study(tmp_path / "study.toml"), tmp_path / "run")
    with rs.open(tmp_path / "run") as run:
        assert not {"holds", "weaker"} & set(run.reach().query("kind != 'test'")["status"])
        assert reach.exhibit(run, "logic", "noise").table["Place"].tolist() == [
            *("All test items", "One-step puzzles", "Two-step puzzles"),
            *("Harder: three-step puzzles", "In other words", "Another task: sums"),
        ]
        sql = "SELECT prompt FROM items WHERE task = 'logic' AND split = ?"
        assert [text.count("Every") for text in run.column(sql, ["harder"])] == [5] * 12
        assert ["works as" in text for text in run.column(sql, ["reworded"])] == [True] * 12
        assert reach.untried(run, "logic", "noise") == ()
        assert "a list of depths" in reach.untried(run, "sums", "noise")[0]
