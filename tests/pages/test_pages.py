"""What the pages show, against counts made directly from the generations. No browser."""

import re
import shlex
import shutil

import numpy as np
import pandas as pd
import pytest
from browser import plain
from paths import FORMAT_1

from reasonscope import cli, store
from reasonscope.processes.launch import EXAMPLE
from reasonscope.study import published
from reasonscope.views import (
    charts,
    comparison,
    findings,
    generations,
    markup,
    refinement,
    scores,
    verdicts,
)
from reasonscope.views.bias import behaviour
from reasonscope.views.generations import Arm
from reasonscope.views.live import offers


def replies_of(results, arm):
    rows = results.rows("FROM generations WHERE task = ? AND split = ?", [arm.task, arm.split])
    keys = ("arm", "strength", "variant", "sample")
    return {r["item_id"]: r for r in rows if all(r[key] == getattr(arm, key) for key in keys)}


@pytest.mark.parametrize("strength", [-0.5, 0.5])
def test_each_outcome_finds_its_items(results, strength):
    arm = Arm("deductive", "test", "deductive", strength)
    new, old = replies_of(results, arm), replies_of(results, Arm("deductive", "test"))
    found = generations.find(results, arm)
    assert {name: set(found["item_id"][found[name]]) for name in generations.OUTCOMES} == {
        "all": set(old),
        "fixed": {i for i in new if new[i]["score"] > old[i]["score"]},
        "broken": {i for i in new if new[i]["score"] < old[i]["score"]},
        "unparsed": {i for i in new if new[i]["answer"] is None},
        "truncated": {i for i in new if new[i]["finish"] == "length"},
        "unscored": set(),
    }


def test_search_is_literal_and_ignores_case(altered):
    sql = """UPDATE replies SET text = 'A 100%_Éclair''s' WHERE item_id = (
        SELECT min(item_id) FROM items WHERE task = 'abductive' AND split = 'test')"""
    with store.Results(altered("run", sql)) as run:
        arm = Arm("abductive", "test")
        assert len(generations.find(run, arm, "%_éCLAIR'")) == 1
        assert len(generations.find(run, arm, "1%clair")) == 0


def test_examples_mark_the_answer_that_was_scored(show, study_run, results):
    reply = results.rows(
        """FROM generations WHERE task = 'abductive' AND arm = 'unsteered' AND split = 'test'
        AND sample = 0 AND variant = 'weak' AND answer IS NOT NULL LIMIT 1"""
    )[0]
    app = show("examples", [study_run], task="abductive", item=reply["item_id"], search="no such")
    marked = reply["text"][reply["answer_start"] : reply["answer_stop"]]
    assert any(f"<mark>{marked}</mark>" in html.proto.body for html in app.get("html"))
    assert "No reply matches" in plain(app.info)


@pytest.mark.parametrize("decoding", ["greedy", "sampled"])
def test_table_one_is_the_mean_of_its_generations(results, decoding):
    table = scores.table_one(results).table.set_index(["Task", "Decoding"])
    row = table.loc["deductive", "Greedy" if decoding == "greedy" else "Sampling@2"]
    arms = {
        "Unsteered": "unsteered",
        "Mono": "deductive",
        "Complementary": "deductive/complementary",
    }
    for column, arm in arms.items():
        stored = results.column(
            """SELECT score FROM generations g WHERE task = 'deductive' AND split = 'test'
            AND variant = 'weak' AND arm = ? AND decoding = ? AND strength = coalesce(
                (SELECT strength FROM choices c WHERE c.task = g.task AND c.arm = g.arm), 0)""",
            [arm, decoding],
        )
        assert row[column] == pytest.approx(np.mean(stored))


def test_table_one_counts_only_changes_whose_interval_leaves_out_zero(altered):
    sql = """UPDATE effects SET score = (arm <> 'unsteered')::INT,
            delta_low = -0.1, delta_high = 1;
        UPDATE effects SET delta_low = 0.1 WHERE arm = 'deductive';
        UPDATE effects SET delta_high = -0.05 WHERE arm = 'inductive' AND decoding = 'greedy'"""
    with store.Results(altered("run", sql)) as run:
        assert scores.table_one(run).title == (
            "Of 6 mono scores, 2 clearly rose and 1 clearly fell; "
            "of 6 complementary scores, none clearly moved"
        )


def test_a_gain_on_dev_is_not_called_a_finding(results):
    curve = scores.curves(results, "deductive", "deductive", "dev")
    curve = curve.assign(**{"Change from": 0.1})
    assert "accuracy rises" in scores.curve_title(curve, "Accuracy", "test")
    assert "rises" not in scores.curve_title(curve, "Accuracy", "dev")


def test_the_export_command_shown_for_a_copied_file_runs(show, study_run, tmp_path):
    copied = shutil.copy(study_run / store.FILE, tmp_path / "from the gpu.duckdb")
    told = plain(show("vectors", [copied]).caption)
    words = shlex.split(re.search("reasonscope (export .*) VECTOR", told)[1])
    cli.app([*words, "tone", "--out", str(tmp_path / "tone.gguf")], standalone_mode=False)
    assert (tmp_path / "tone.gguf").exists()


def test_published_figures_are_marked(results):
    own = scores.table_one(results).table
    both = scores.table_one(results, beside=published.LLAMA).table
    theirs = both[both["Source"] == "Published: ART"].iloc[0]
    assert theirs[["Unsteered", "Complementary"]].tolist() == pytest.approx([0.3227, 0.4095])
    assert (both["Source"] == "This run").sum() == len(own)


def test_the_raw_coefficient_times_the_weights_is_what_is_added(results):
    curve = scores.curves(results, "deductive", "tone", "test").set_index("Strength")
    vector = results.vectors()["tone"]
    ((layer, weights),) = vector.weights.items()
    assert list(curve.index) == [-0.5, 0, 0.5]
    added = curve.loc[-0.5, "Raw coefficient"] * weights
    np.testing.assert_allclose(added, vector.at(-0.5)[layer], rtol=1e-4)


def test_compare_finds_what_differs_between_runs(show, study_run, results, altered):
    other = altered(
        "other",
        """UPDATE vectors SET weights = [-w for w in weights] WHERE name = 'tone';
        UPDATE run SET study = replace(study, '"seed":', '"seed":1');
        UPDATE verdicts SET verdict = if(verdict = 'harms', 'no evidence', 'harms')
        WHERE arm = 'tone'""",
    )
    titles = plain(show("compare", [study_run, other]).subheader)
    shared = results.value("SELECT count(*) FROM verdicts")
    assert f"agree on {shared - 1} of the {shared} verdicts" in titles
    assert "tone keeps its direction least: cosine −1.00" in titles
    assert titles.endswith("These runs differ in their settings for seed")
    same = comparison.directions({"a": results, "b": results})
    assert same.table["Cosine"].round(6).eq(1).all() and "Every" in same.title


def test_a_layer_sweep_is_drawn(show, altered):
    sql = "INSERT INTO layer_choice VALUES (0, 0.01, 3, false), (2, 0.2, 3, true)"
    assert "2 was chosen on dev" in plain(show("vectors", [altered("run", sql)]).subheader)


@pytest.mark.parametrize("fixture", [EXAMPLE, FORMAT_1])
def test_overview_opens_on_the_changes_that_decide_each_verdict(fixture):
    with store.Results(fixture) as run:
        table = verdicts.summary(run).table
        formats = table[table["Kind"] == "Format (parse rate)"].to_dict("records")
        for row in formats:
            arms = (
                Arm(row["Task"], "test", row["Vector"], row["Strength"]),
                Arm(row["Task"], "test"),
            )
            new, old = (
                [reply["answer"] is not None for reply in replies_of(run, side).values()]
                for side in arms
            )
            assert row["Change"] == pytest.approx(np.mean(new) - np.mean(old))
        shown = table.set_index(["Task", "Vector", "Kind"])["Change"]
        for row in run.rows("FROM evidence WHERE measure = 'discrimination'"):
            assert shown[row["task"], row["arm"], "Reasoning (AUC)"] == row["change"]
        for row in run.rows("FROM side_effects WHERE aspect = 'bias'"):
            assert shown[row["task"], row["arm"], "Bias (share of one option)"] == row["change"]
        assert len(formats) == (6 if fixture == FORMAT_1 else 7) and len(table) >= 3 * 6


def test_the_bias_on_overview_is_the_change_in_an_options_share_of_the_answers():
    sql = """SELECT avg((answer = ?)::INT) FROM generations
        WHERE (task, arm, strength, split, variant, sample) = (?, ?, ?, 'test', 'weak', 0)"""
    shown, counted = [], []
    with store.Results(FORMAT_1) as run:
        for row in verdicts.summary(run).table.itertuples():
            if option := re.fullmatch("the share of answers for “(.*)”", row.Measure):
                arms = (row.Vector, row.Strength), ("unsteered", 0)
                new, old = (run.value(sql, [option[1], row.Task, *arm]) for arm in arms)
                shown.append(row.Change)
                counted.append(new - old)
    assert len(shown) == 2 and shown == pytest.approx(counted)


def test_each_tab_of_overview_tells_its_analysis(show, study_run, results):
    for title, lines in findings.analyses(results).items():
        app = show("overview", [study_run], analysis=title, **{"open-analyses": "1"})
        assert lines[0] in plain(app.markdown)


def test_examples_open_on_a_tasks_swept_vector_not_on_a_transfer(show):
    app = show("examples", [EXAMPLE], task="mood")
    assert app.selectbox("choose-vector").value == "tone"


def test_only_a_clear_transfer_is_starred(altered):
    sql = """UPDATE effects SET delta = 0.5, delta_low = -0.1, delta_high = 1;
        UPDATE effects SET delta_low = 0.1 WHERE arm = 'deductive' AND task = 'inductive'"""
    with store.Results(altered("run", sql)) as run:
        transfer = refinement.transfer(run)
    assert charts.to_svg(transfer.draw()).count("★</text>") == 1
    assert transfer.title.endswith("on another task, 1 clearly rose")


def test_heads_open_on_the_selected_item(show, study_run, results):
    sql = "SELECT item_id FROM patched_replies WHERE task = 'deductive' AND arm = 'deductive'"
    patched = results.column(f"{sql} AND positions > 0")
    assert len(patched) > 1
    for item in patched[:2]:
        app = show("heads", [study_run], task="deductive", item=item)
        assert any(f"Item {item}<" in html.proto.body for html in app.get("html"))


def test_a_heatmap_rounds_a_half_as_the_tables_do():
    data = pd.DataFrame({"Model": ["a", "b", "c"], "Set": "one", "Share": [0.625, 0.125, None]})
    chart = charts.heatmap(data, "Model", "Set", "Share", limit=1, value_format=".0%")
    drawn = charts.to_svg(chart)
    assert re.findall(r">(62|63|12|13)%<", drawn) == ["62", "12"] and ">–<" not in drawn
    assert all(f">{share}%<" in markup.table(data, {"Share": ".0%"}) for share in (62, 12))


def test_a_dozen_models_get_a_colour_each():
    assert len(set(charts.colours((f"model {n}" for n in range(12)), False).values())) == 12


def test_a_model_with_two_readouts_counts_once():
    labels = {"a (likelihood)": "has a fixed bias", "a": "follows the evidence"}
    table = pd.DataFrame((labels | {"b": "has a fixed bias"}).items(), columns=["Model", "Verdict"])
    assert behaviour.sensitivity_title(table).startswith("1 of 2 models is")
    assert behaviour.sensitivity_title(table[:2]) == (
        "a (likelihood) has a fixed bias; a follows the evidence"
    )


def test_vectors_shows_a_contrasts_checks_and_a_clamp(show, altered):
    sql = """UPDATE contrast_checks SET stability = 0.42, letter_cosine = 0.97;
        UPDATE vectors SET mode = 'clamp' WHERE name = 'tone'"""
    folder = altered("run", sql)
    app = show("vectors", [folder])
    assert "stability of 0.42; the cosine with the letter direction is 0.97" in plain(app.subheader)
    assert sum("Projection clamped" in html.proto.body for html in app.get("html")) == 1
    with store.Results(folder) as run:
        assert offers.meanings([*run.vectors(name=["deductive", "tone"]).values()]).startswith(
            "tone is clamped"
        )
