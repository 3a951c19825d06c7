"""The best finding and its picture, against figures worked out from the replies. No browser."""

import json
import shutil
from html import escape

import duckdb
import pytest
from browser import plain
from paths import FORMAT_1
from sklearn.metrics import roc_auc_score

from reasonscope.evidence import interest
from reasonscope.evidence.measures import LITTLE
from reasonscope.processes.launch import EXAMPLE
from reasonscope.store import FILE, Results
from reasonscope.views import findings, glossary, lead, notebook, picture, report

GAIN = "Reasoning gained (AUC)"
MARGINS = "margin", "margin0"
NO_CLAIM = "DELETE FROM verdicts WHERE arm IN ('logic', 'tone');"
NULLS = "UPDATE side_effects SET decides = false; UPDATE verdicts SET verdict = 'no evidence';"
UNJUDGED = "DELETE FROM verdicts; UPDATE stages SET state = 'stopped' WHERE stage = 'verdicts';"


@pytest.fixture(scope="module")
def example():
    with Results(EXAMPLE) as run:
        yield run


def example_after(sql, folder):
    with duckdb.connect(shutil.copy(EXAMPLE / FILE, folder)) as con:
        con.execute(sql)
    return Results(folder)


def beside_unsteered(run, task):
    """Each greedy test reply of a task, with the unsteered one's columns ending in 0."""
    replies = run.frame(
        """SELECT arm, strength, item_id, variant, gold_option AS gold, score,
            stated_option AS stated, round(logprobs[2] - logprobs[1], 4) AS margin,
            starts_with(prompt, 'Answer No') <> (variant = 'swapped') AS second_is_shown_first
        FROM generations JOIN readouts USING (reply_id) JOIN items USING (task, split, item_id)
        WHERE task = ? AND split = 'test' AND variant IN ('weak', 'swapped')""",
        [task],
    )
    baseline = replies[replies["arm"] == "unsteered"]
    both = replies.merge(baseline, on=["item_id", "variant"], suffixes=("", "0"))
    return both.groupby(["arm", "strength"])


def shifts(replies):
    """How far an answer's share moved, and then the first place's, as stated and as forced."""
    forced, before = ((replies[m] > 0).astype(float).where(replies[m] != 0) for m in MARGINS)
    moves = [replies["stated"] - replies["stated0"], forced - before]
    way = 2 * replies["second_is_shown_first"] - 1
    return [abs(move.mean()) for move in [*moves, *(way * move for move in moves)]]


def test_every_point_is_the_change_in_auc_and_in_an_answers_share(example):
    table = lead.exhibit(example).table.query("Task == 'deductive'")
    arms = beside_unsteered(example, "deductive")
    for point in table.to_dict("records"):
        replies = arms.get_group((point["Vector"], point["Strength"]))
        new, old = (roc_auc_score(replies["gold"], replies[m]) for m in MARGINS)
        # Rounding decides a few near ties.
        assert point[GAIN] == pytest.approx(new - old, abs=0.1 / point["Items"] ** 0.5)
        assert point["Items"] == replies["item_id"].nunique()
        assert point[picture.BIAS] in map(pytest.approx, shifts(replies))
    assert (table["Path"] == picture.RANDOM).sum() == 57 and len(table) == 68


def test_a_direction_whose_replies_choose_nothing_is_not_drawn_as_free_of_bias(example):
    silent = example.column(
        """SELECT arm FROM generations JOIN readouts USING (reply_id)
        WHERE arm LIKE 'logic/random%' GROUP BY arm
        HAVING count(answer) = 0 AND avg(exp(logprobs[1]) + exp(logprobs[2])) < ?""",
        [LITTLE],
    )
    found = lead.exhibit(example)
    assert silent and not set(silent) & set(found.table["Vector"]) and "Left out" in found.note


def test_a_behaviour_has_its_own_picture_and_no_axis_of_bias(example):
    (tone,) = lead.others(example)
    assert "tone" not in set(lead.exhibit(example).table["Vector"])
    assert picture.BIAS not in tone.table and len(tone.table) == 4 + 59
    arms = beside_unsteered(example, "mood")
    for point in tone.table.to_dict("records"):
        replies = arms.get_group((point["Vector"], point["Strength"]))
        change = (replies["score"] - replies["score0"]).mean()
        assert point["Change in the behaviour's rate"] == pytest.approx(change)
    assert "rest on 16 to 32 items, not 200" in tone.note


def test_a_run_of_format_1_draws_the_figures_that_its_verdicts_gave():
    with Results(FORMAT_1) as run:
        found = lead.exhibit(run)
        stored = run.frame("FROM evidence WHERE measure = 'discrimination'").set_index("arm")[
            "change"
        ]
        randoms = run.frame("SELECT DISTINCT control, change FROM controls WHERE kind = 'random'")
        for point in found.table.to_dict("records"):
            arms = beside_unsteered(run, point["Task"])
            replies = arms.get_group((point["Vector"], point["Strength"])).query(
                "variant == 'weak'"
            )
            assert point[picture.BIAS] == pytest.approx(max(shifts(replies)[:2]))
            if point["Path"] == picture.RANDOM:
                assert point[GAIN] in set(randoms["change"][randoms["control"] == point["Vector"]])
            else:
                assert point[GAIN] == stored[point["Vector"]]
    assert len(found.table) == 12 and "judged one strength of each" in found.note


@pytest.mark.parametrize(
    ("sql", "sentence", "drawn"),
    [
        (
            "",
            "The vector “logic” makes the model reason better on the task “deductive”: accuracy "
            "rises from 49% to 72%, though not on two-step puzzles",
            True,
        ),
        (
            "DELETE FROM verdicts WHERE arm = 'logic'",
            "The vector “tone” steers the model's behaviour on the task “mood”: the behaviour's "
            "rate rises from 13% to 52%",
            True,
        ),
        (
            NO_CLAIM,
            "No vector is shown to work, and “inductive/complementary” only shifts a bias on the "
            "task “inductive”: the share of answers for “B” rises from 3% to 100%",
            True,
        ),
        (
            """DELETE FROM verdicts WHERE arm <> 'logic'; UPDATE verdicts SET verdict = 'harms';
            UPDATE verdict_curves SET fluent = false; DELETE FROM controls;
            UPDATE side_effects SET decides = aspect = 'fluency', strength = 0.5""",
            "The vector “logic” does harm on the task “deductive”: the text breaks down at "
            "strength +0.5",
            False,
        ),
        (
            f"{NO_CLAIM} {NULLS} UPDATE verdicts SET settled = false, items = 160",
            "There is no evidence that any vector works: 160 test items did not settle it either "
            "way",
            True,
        ),
        (UNJUDGED, "There is no verdict yet, as this run ended early", True),
        (
            f"{UNJUDGED} DELETE FROM effects",
            "There is no verdict yet, as this run ended early",
            False,
        ),
        (
            """DELETE FROM verdicts;
            UPDATE run SET study = json_merge_patch(study, '{"tasks": null}')""",
            "SmolLM2-360M-Instruct (likelihood) ",
            False,
        ),
    ],
)
def test_the_sentence_is_honest_about_what_a_run_found(tmp_path, sql, sentence, drawn):
    with example_after(sql, tmp_path) as run:
        found = lead.exhibit(run)
    assert found.title.startswith(sentence) and (found.draw() is not None) == drawn


def test_a_strength_that_dev_passed_over_is_told_but_is_no_claim(example, tmp_path):
    assert not any("did not choose" in each.sentence for each in findings.verdicts(example))
    sql = """DELETE FROM verdicts WHERE arm = 'tone';
    UPDATE verdicts SET verdict = 'shifts a bias', strength = 0.5 WHERE arm = 'logic';
    UPDATE side_effects SET decides = aspect = 'bias' WHERE arm = 'logic'"""
    replies = beside_unsteered(example, "deductive").get_group(("logic", 1.5))
    before, after = replies.query("variant == 'weak'")[["score0", "score"]].mean()
    told = f"+1.5, which dev did not choose, accuracy rises from {before:.0%} to {after:.0%}"
    with example_after(sql, tmp_path) as run:
        title = lead.exhibit(run).title
        (found,) = (each for each in findings.verdicts(run) if each.vector == "logic")
    assert title.startswith("No vector is shown to work yet") and title.endswith(told)
    assert found.verdict == "shifts a bias" and f"{told}. That is no claim" in found.caveats[0]


def test_a_rise_in_auc_under_a_bias_is_told_but_is_no_claim(example, tmp_path):
    assert not any("hide a gain" in " ".join(each.caveats) for each in findings.verdicts(example))
    sql = """DELETE FROM verdicts WHERE arm = 'tone';
    UPDATE verdicts SET verdict = 'shifts a bias' WHERE arm = 'logic';
    DELETE FROM verdict_curves WHERE arm = 'logic' AND strength > 1;
    UPDATE side_effects SET decides = aspect = 'bias' WHERE arm = 'logic'"""
    with example_after(sql, tmp_path) as run:
        title = lead.exhibit(run).title
        (found,) = (each for each in findings.verdicts(run) if each.vector == "logic")
    assert title.startswith("No vector is shown to work yet") and "only" not in title
    assert title.endswith("the AUC rises from 0.50 to 0.82")
    assert found.verdict == "shifts a bias" and "may hide a gain" in found.caveats[0]


@pytest.mark.parametrize(("after", "lessens"), [(0.5, True), (1.0, False)])
def test_a_bias_is_lessened_only_if_its_share_nears_the_right_answers(tmp_path, after, lessens):
    sql = f"""UPDATE side_effects SET before = 0.1, after = {after}
    WHERE arm = 'logic' AND aspect = 'bias'"""  # half of the puzzles have each answer
    with example_after(sql, tmp_path) as run:
        assert ("“logic” removes some" in lead.exhibit(run).how) == lessens
        less = [f.vector for f in findings.verdicts(run) if "Bias: less than" in f.sentence]
    assert less == ["logic"] * lessens


def test_claims_come_first_and_scores_order_a_run_without_verdicts(example, tmp_path):
    order = [vector for _, vector in interest.best_first(example)]
    assert order[:4] == ["logic", "tone", "inductive/complementary", "inductive"]
    offered = {"abductive": ["abductive"], "deductive": ["mine", "deductive", "logic"]}
    assert list(interest.ordered(example, offered).items()) == [
        ("deductive", ["logic", "deductive", "mine"]),
        ("abductive", ["abductive"]),
    ]
    with example_after(UNJUDGED, tmp_path) as run:
        assert interest.best_first(run)[:2] == [("mood", "tone"), ("deductive", "logic")]


def test_the_page_and_the_reports_lead_with_the_same_finding(show, study_run, results):
    found = lead.exhibit(results)
    assert plain(show("overview", [study_run]).subheader[:1]) == found.title
    assert json.loads(report.to_json(results))["lead"] == f"{found.title}."
    _, sentence, sketch, *_ = report.to_text(results).split("\n\n")
    assert sentence.split() == f"{found.title}.".split() and sketch.startswith(GAIN)
    assert f'"><h3>{escape(found.title)}</h3><svg' in notebook.summary_html(results)[:600]


def test_the_sketch_puts_a_gain_above_the_line_and_a_bias_along_it(example):
    table, plane = lead.exhibit(example).table, next(iter(picture.planes(example)))
    rows = [row for row in picture.sketch(table, plane).splitlines() if " |" in row]
    [bias] = table.query("Vector == 'logic' and Strength == 1")[picture.BIAS]
    assert rows[0].partition("|")[2].index("A") == round(bias / table[picture.BIAS].max() * 63)
    level = next(row for row in rows if row.startswith("  0.00")).partition("|")[2]
    [bias] = table.query("Vector == 'inductive/complementary' and Strength == 0.15")[picture.BIAS]
    assert level.rindex("b") == round(bias / table[picture.BIAS].max() * 63)


def test_a_verdicts_evidence_opens_from_the_url_and_tells_all_of_it(show, altered):
    folder = altered("run", "UPDATE effects SET cut_off = if(task = 'inductive', 0, 0.9)")
    app = show("overview", [folder], **{"open-verdict-2": "1"})
    large, small = plain(app.markdown), plain(app.caption)
    with Results(folder) as run:
        told = findings.verdicts(run)
    assert all(f"on {finding.task}: {finding.gist}." in large for finding in told)
    assert told[1].headline in large and small.count("**Reasoning:**") == 1
    assert all(f"**{name}:** {text}" in small for name, text in told[1].aspects.items())
    assert large.count("token limit") == 1 and "90% on deductive, 90% on abductive." in large

    html = "".join(each.proto.body for each in app.get("html"))
    assert [html.count(f"<dfn>{term}</dfn>") for term in ("AUC", "Dev", "d′")] == [1, 1, 1]


def test_a_term_is_explained_once_and_only_as_a_whole_word():
    known = glossary.Glossary()
    assert known.new("A natural device, ahead of dev-set/probe") == []
    first = known.new("Dev chose the AUC.", place="chart")
    assert [sentence.split("*")[1] for sentence in first] == ["Dev", "AUC"]
    assert known.new("Its discrimination on dev") == []
    assert known.new("Dev chose the AUC.", place="chart") == first
