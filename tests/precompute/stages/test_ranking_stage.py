"""A ranking from a whole study on a model whose directions are known, and all that shows it."""

import json
import re
import shutil

import duckdb
import numpy as np
import planted
import pytest
from browser import plain
from paths import FORMAT_1
from planted import direction

import reasonscope as rs
from reasonscope.errors import UserError
from reasonscope.precompute.pipeline import run_study
from reasonscope.study.files import load_study
from reasonscope.views import charts, vectors

STUDY = """
model = "./model"
max_new_tokens = 4
samples = 0
steer_from = "last_prompt_token"
device = "cpu"
memory_gb = 0.25
verdict = { random_directions = 1, confirm_directions = 1 }
circuits = { patch_items = 0, span_items = 0 }
features = { enabled = false }

[tasks.clue]
file = "questions.csv"
split = "split"
weak_prompt = "{question}"
strong_prompt = "{question}!"
extract = false
gold = "label"
options = ["A", "B"]
by = ["label"]

[tasks.alone]
readout = "likelihood"
file = "questions.csv"
split = "split"
weak_prompt = "{question}"
gold = "label"
options = ["A", "B"]

[vectors]
helps = { file = "helps.npy", layer = [1, 2], strengths = [-1, 1] }
leans = { file = "leans.npy", layers = [1], strengths = [1], tasks = ["clue"] }
"""
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    home = tmp_path_factory.mktemp("ranked")
    planted.save(home / "model")
    planted.save_questions(home / "questions.csv", dev=20, test=80)
    np.save(home / "helps.npy", direction(planted.ATTEND, 0.1))
    np.save(home / "leans.npy", direction(planted.LEAN, -0.1))
    (home / "study.toml").write_text(STUDY)
    run_study(load_study(home / "study.toml"), home / "run")
    with rs.open(home / "run") as opened:
        yield opened


def test_the_vector_that_helps_leads_and_the_bias_ties_with_no_steering(run):
    rows = run.ranking().set_index("vector")
    assert set(rows["task"]) == {"clue"}  # the other has one vector and no strong prompt
    assert list(rows.index) == ["helps", "Strong prompt", "No steering", "leans"]
    assert rows["tied_with"].tolist() == [[], [], [4], [3]]
    assert rows["verdict"].dropna().to_dict() == {
        "helps": "improves reasoning",
        "leans": "shifts a bias",
    }
    own = run.verdicts().set_index(["task", "vector"]).loc["clue", "helps"]
    assert rows.loc["helps", ["value", "score"]].tolist() == pytest.approx(
        own[["after", "score_after"]].tolist()
    )
    assert len(run.ranking_tests()) == 6


def test_categories_are_the_means_of_their_replies(run):
    rows = run.categories().set_index(["vector", "category"])
    sql = """SELECT avg(score) FROM generations JOIN items USING (task, item_id, split)
        WHERE (task, split, variant, arm, gold) = ('clue', 'test', 'weak', ?, ?)"""
    for label, way in (("A", -1), ("B", 1)):
        row = rows.loc["leans", label]
        means = [run.value(sql, [arm, label]) for arm in ("unsteered", "leans")]
        assert [row["baseline"], row["score"]] == pytest.approx(means)
        assert row["clear"] and np.sign(row["change"]) == way


def test_the_page_and_every_report_hold_the_ranking_and_the_categories(run, show, tmp_path):
    titles = plain(show("ranking", [run.path.parent]).subheader)
    run.save_report(tmp_path / "report.html")
    for text in (titles, run.report(), (tmp_path / "report.html").read_text()):
        assert "helps (improves reasoning) comes first" in text and "On clue by label" in text
    assert run.ranking_table() in run.report()
    report = json.loads(run.report(as_json=True))
    assert [row["vector"] for row in report["ranking"]] == run.ranking()["vector"].tolist()
    assert len(report["categories"]) == 6
    with pytest.raises(UserError, match="that have a ranking: clue"):
        run.ranking_table("alone")


def test_a_run_with_nothing_to_rank_says_why(run, show, tmp_path):
    with duckdb.connect(shutil.copy(run.path, tmp_path)) as con:
        con.execute("DELETE FROM ranking")
    assert "nothing to rank" in plain(show("ranking", [tmp_path]).info)
    assert "earlier Reasonscope" in plain(show("ranking", [FORMAT_1]).info)
    with rs.open(FORMAT_1) as old:
        assert old.ranking().empty and list(old.ranking()) == list(run.ranking())
        assert old.categories().empty and old.layer_map().empty


def test_a_likelihood_task_shows_its_metrics_and_nothing_about_written_replies(run, show):
    curve = run.curves().query("task == 'alone'").set_index("strength")
    sql = """SELECT avg(score) FROM replies JOIN other_scores USING (reply_id)
        WHERE (task, split, variant, name) = ('alone', 'test', 'weak', 'probability')
        AND arm IN ('unsteered', 'helps') AND strength = ?"""
    old, new = (run.value(sql, [strength]) for strength in (0, 1))
    assert curve["probability_score"][[0, 1]].tolist() == pytest.approx([old, new])
    assert curve["probability_change"][1] == pytest.approx(new - old)
    for page, wanted in {"strength": "further scores", "examples": "Probability: "}.items():
        app = show(page, [run.path.parent], task="alone")
        text = plain([*app.subheader, *app.caption]) + " ".join(
            h.proto.body for h in app.get("html")
        )
        assert wanted in text and not re.search("(?i)cut off|answer found|read as|greedy", text)


def test_the_layer_map_stars_the_cell_that_is_judged(run, show):
    cells = run.layer_map().query("task == 'clue'").set_index(["layer", "strength"])
    assert len(cells) == 4 and cells["change"].idxmax() == cells["chosen"].idxmax() == (1, 1)
    drawn = charts.to_svg(vectors.layer_map(run, "clue", "helps").draw())
    assert re.findall(r">([^<]*) ★</text>", drawn) == [f"{cells['change'].max():+.2f}"]
    titles = plain(show("vectors", [run.path.parent]).subheader)
    assert "dev chose layer 1 at strength +1" in titles


def test_a_reply_without_a_score_is_not_shown_as_wrong(run, show, tmp_path):
    with duckdb.connect(shutil.copy(run.path, tmp_path)) as con:
        con.execute("UPDATE scores SET score = NULL, answer = NULL")
    app = show("examples", [tmp_path], task="clue", outcome="unscored")
    text = " ".join(html.proto.body for html in app.get("html"))
    assert "Not scored" in text and not re.search("Wrong|No answer", text)
