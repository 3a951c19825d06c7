"""What a URL opens, on the bundled example, against counts made from its tables. No browser."""

import re
import shutil
from urllib.parse import parse_qsl, urlsplit

import duckdb
import numpy as np
import pytest
from browser import links, plain
from paths import FORMAT_1

from reasonscope import store
from reasonscope.evidence import bias
from reasonscope.processes.launch import EXAMPLE
from reasonscope.ui import replies, selection
from reasonscope.vectors import Vector
from reasonscope.vectors.cosines import between
from reasonscope.views import categories, comparison, features, reach, refinement, verdicts
from reasonscope.views.bias import mechanism, steering

TRIAL = {"task": "deductive", "vector": "deductive"}


@pytest.fixture(scope="module")
def example():
    with store.Results(EXAMPLE) as run:
        yield run


@pytest.fixture
def counted(show, monkeypatch):
    """`counted(row)` clicks a row, and gives Examples' counts: fixed, broken and all."""
    sent = {}
    monkeypatch.setattr(selection, "go", lambda _, **values: sent.update(values=values))

    def click(row, folder=EXAMPLE, opens=replies.open_replies):
        opens(row)
        values = {key: str(value) for key, value in sent["values"].items() if value is not None}
        app = show("examples", [folder], **values)
        assert not app.warning
        labels = app.segmented_control("choose-outcome").options[:3]
        every, fixed, broken = (int(re.sub(r"\D", "", label)) for label in labels)
        return fixed, broken, every

    return click


@pytest.mark.parametrize(
    ("page", "key", "asked"),
    [
        ("examples", "vector", "nosuch"),
        ("examples", "strength", "0.31"),
        ("examples", "item", "test-9999"),
        ("examples", "page", "999"),
        ("examples", "first", "nan"),
        ("strength", "task", "nosuch"),
        ("heads", "head", "L1 H99"),
        ("heads", "item", "test-300"),
        ("spans", "phrase", "no such words"),
        ("behaviour", "format", "logic"),
        ("compare", "runs", "nosuch"),
    ],
)
def test_what_is_missing_is_named_and_stays_in_the_url(show, page, key, asked):
    app = show(page, [EXAMPLE], **{key: asked})
    assert f"“{asked}” is not here" in plain(app.warning)
    assert app.query_params[key] in (asked, [asked])


def test_a_strength_is_found_by_its_value_and_is_sent_to_live_with_its_item(show):
    app = show("examples", [EXAMPLE], **TRIAL, strength="-.30", item="test-9")
    assert plain(app.subheader).startswith("deductive at −0.3 scores")
    sent = dict(parse_qsl(urlsplit(links(app)["Send to Live"]).query))
    assert sent.items() >= (TRIAL | {"item": "test-9", "strength": "-0.3", "sample": "0"}).items()


@pytest.mark.parametrize(
    ("asked", "opened"), [({}, "deductive logic"), ({"vector": "tone"}, "mood tone")]
)
def test_a_page_opens_on_the_best_vector_or_on_the_asked_ones_own_task(show, asked, opened):
    for page in ("examples", "strength"):
        app = show(page, [EXAMPLE], **asked)
        assert [app.selectbox(f"choose-{key}").value for key in TRIAL] == opened.split()


@pytest.mark.slow
@pytest.mark.parametrize("folder", [EXAMPLE, FORMAT_1])
def test_an_ablation_opens_the_replies_that_give_its_change(counted, folder):
    with store.Results(folder) as run:
        table = refinement.ablations(run).table
    for _, row in table[table["Task"] == "abductive"].iterrows():
        fixed, broken, every = counted(row, folder)
        assert every == row["Items"]
        assert (fixed - broken) / every == pytest.approx(row[refinement.CHANGE])


@pytest.mark.slow
def test_each_place_of_a_claim_opens_the_replies_that_give_its_scores(counted, example):
    table = reach.exhibit(example, "deductive", "logic").table
    assert {"test", "harder", "reworded"} == set(table["Split"]) and table["Category"].any()
    for _, row in table.iterrows():
        fixed, broken, every = counted(row)
        assert every == row["Items"]
        if row["Task"] != "inductive":  # whose scores are not 0 or 1
            change = row["Score steered"] - row["Score unsteered"]
            assert (fixed - broken) / every == pytest.approx(change)


def test_a_categorys_cell_opens_the_replies_that_give_its_change(counted, example):
    def opens(cell):
        selection.go("examples", **categories.replies_of(example, cell))

    table = categories.overview(example, "deductive", "depth").table
    cells = table[table["vector"].isin(["logic", "Strong prompt"]) & (table["category"] == "1")]
    assert len(cells) == 2
    for _, cell in cells.iterrows():
        fixed, broken, every = counted(cell, opens=opens)
        assert (every, (fixed - broken) / every) == (cell["items"], pytest.approx(cell["change"]))


def test_refinement_says_where_strengths_are_opposite(tmp_path):
    with duckdb.connect(shutil.copy(EXAMPLE / store.FILE, tmp_path)) as con:
        con.execute(
            """UPDATE ablations SET strength = -0.3 WHERE vector LIKE 'deductive/%';
            UPDATE choices SET strength = -0.3 WHERE arm = 'deductive/complementary';
            UPDATE effects SET chosen = strength = -0.3 WHERE arm = 'deductive/complementary'"""
        )
    with store.Results(tmp_path) as run:
        how, rows = refinement.ablations(run).how, set(refinement.transfer(run).table["Steering"])
    assert "naive probe on deductive, +0.3 against −0.3, the opposite way" in how
    assert "abductive" not in how  # both of whose vectors are at one strength
    assert {"deductive at +0.3", "deductive/complementary at −0.3"} <= rows


def test_evidence_says_which_rows_count_both_orders(example):
    shown = {each.name: each for each in verdicts.evidence(example, "deductive", "logic")}
    both = example.value(
        """SELECT avg(score) FROM generations WHERE task = 'deductive' AND arm = 'logic'
        AND strength = 1 AND split IN ('test', 'extra') AND variant IN ('weak', 'swapped')
        AND sample = 0"""
    )
    steered = shown["outcome"].table.set_index("Measure")["Steered"]
    assert str(steered["Accuracy on items answered both times"]) == f"{both:.1%}"
    assert "both orders" in shown["outcome"].note
    assert not any(each.note for each in verdicts.evidence(example, "mood", "tone"))


def test_an_sae_that_does_not_fit_is_flagged_above_its_chart(example):
    for task, vector, unfit in [("deductive", "logic", True), ("mood", "tone", False)]:
        shown = features.deltas(
            example, features.sae_for_vector(example, task, vector), task, vector
        )
        assert ("It explains −" in shown.note) == ("may mislead" in shown.how) == unfit


def test_a_steering_title_speaks_only_of_the_vector_shown(example, monkeypatch):
    curves = bias.steering(example)
    for table in curves.values():
        table["Paired p"] = np.where(table["Vector"] == "inductive", 0, 1)
    monkeypatch.setattr(bias, "steering", lambda _: curves)
    assert steering.strongest(example) == "inductive"
    for vector, verb in {"inductive": "moves", "deductive": "does not move"}.items():
        assert all(e.title.startswith(f"{vector} {verb}") for e in steering.curves(example, vector))


def test_a_feature_of_mechanism_opens_the_puzzles_that_hold_its_peak(show, example):
    _, exhibit = next(mechanism.features(example))
    feature, peak = exhibit.table[["Feature", "Fires most on"]].iloc[0]
    app = show("mechanism", [EXAMPLE], **{exhibit.name: str(feature)})
    marked = peak.replace("[", "<mark>").replace("]", "</mark>")
    found = [html.proto.body for html in app.get("html") if marked in html.proto.body]
    assert len(found) > 1 and all("Facts:" in body for body in found[1:])


def test_compare_names_a_killed_run_and_opposite_strengths(show, study_run, altered):
    sql = """UPDATE stages SET state = 'running' WHERE stage = 'verdicts';
        UPDATE choices SET strength = -strength WHERE arm = 'tone'"""
    app = show("compare", [study_run, altered("killed", sql)])
    assert re.match("killed was interrupted.* not done: verdicts", plain(app.warning))
    assert re.search("opposite signs for tone on", plain(app.caption))


def test_compare_has_a_cosine_for_several_layers_or_says_why_not(altered):
    twice = """INSERT INTO vectors SELECT * REPLACE (
        layer + {} AS layer, [{} * w for w in weights] AS weights)
        FROM vectors WHERE name = 'tone'"""
    made = {"a": (1, 1), "b": (1, -1), "c": (-1, 1)}
    runs = {name: store.Results(altered(name, twice.format(*how))) for name, how in made.items()}
    shown = comparison.directions(runs)
    (cosine,) = shown.table.query("Vector == 'tone'")["Cosine"]
    assert cosine == pytest.approx(0, abs=1e-6)  # one layer agrees, and the other is opposite
    assert re.search(r"In a and c, tone acts on layers .* has no cosine", shown.how)
    assert between(Vector({1: [1, 0], 2: [0, 0]}), Vector({1: [2, 0], 2: [0, 0]})) == 1
