"""The ranking and the categories on arrays: against SciPy, and with planted orders and nulls."""

import runpy
from dataclasses import replace

import numpy as np
import pytest
import scipy.stats
from paths import ROOT
from sklearn.metrics import roc_auc_score

from reasonscope.evidence.categories import MOST_VALUES, by_category
from reasonscope.evidence.questions import describe
from reasonscope.evidence.ranking import BASELINE, PROMPTING, Entrant, holm, rank

CALIBRATION = runpy.run_path(str(ROOT / "benchmarks" / "calibration.py"))
PLAIN = {"options": (), "texts": (), "places": (), "swapped": None}


def fluent(items):
    return CALIBRATION["Split"](CALIBRATION["World"](), items, (0, 0)).arm()


def entrant(name):
    return {"plain": BASELINE, "prompt": PROMPTING}.get(name) or Entrant(name, 1.0)


def scored(groups=None, direction=1, **scores):
    """Arms that answer open questions with these scores."""
    n = len(scores["plain"])
    items = [PLAIN | {"gold": "x", "group": g} for g in (range(n) if groups is None else groups)]
    asked = describe(items, True, direction != 1, direction)
    blank = replace(fluent(n), asked=asked, readout=np.zeros((n, 0)))
    return {entrant(name): replace(blank, score=1.0 * own) for name, own in scores.items()}


def choosing(like, **logits):
    """Arms that answer the questions of `like` with the option that has the higher logit."""
    return {
        entrant(name): replace(
            like,
            readout=own - np.logaddexp.reduce(own, axis=1, keepdims=True),
            stated=own.argmax(axis=1),
            score=1.0 * (own.argmax(axis=1) == like.asked.gold),
        )
        for name, own in logits.items()
    }


def names(rows):
    return [
        {"weak": "plain", "strong": "prompt"}[r["variant"]] if not r["strength"] else r["arm"]
        for r in rows
    ]


def draws(n, seed=0, **means):
    rng = np.random.default_rng(seed)
    shared = rng.normal(0, 0.1, n)
    return {name: mean + shared + rng.normal(0, 0.05, n) for name, mean in means.items()}


def test_holm_gives_the_textbook_figures():
    assert holm([0.01, 0.04, 0.03, 0.005]) == pytest.approx([0.03, 0.06, 0.06, 0.02])
    assert list(holm([0.6, 0.7])) == [1, 1] and not len(holm([]))


@pytest.mark.parametrize("size", [1, 4])
def test_each_test_is_scipys_paired_t_on_the_groups(size):
    scores = draws(1200, plain=0.5, a=0.503, b=0.507)
    scores = {name: own.repeat(size) for name, own in scores.items()}
    found = rank(scored(np.arange(1200).repeat(size), **scores))
    order = [scores[name][::size] for name in names(found["ranking"])]
    assert len(found["ranking_tests"]) == 3
    for test in found["ranking_tests"]:
        theirs = scipy.stats.ttest_rel(order[test["rank"] - 1], order[test["other_rank"] - 1])
        ends = test["difference_low"], test["difference_high"]
        # Two unseen groups make our error larger, by about one part in a hundred here.
        assert ends == pytest.approx(theirs.confidence_interval(), abs=1e-4)
        assert theirs.pvalue <= test["p"] <= theirs.pvalue**0.96


def test_a_planted_order_is_found_with_its_ties():
    scores = draws(300, plain=0.4, low=0.3, good=0.5, prompt=0.6)
    scores |= {"idle": scores["plain"], "twin": scores["good"] - 1e-4 * (np.arange(300) == 0)}
    rows = rank(scored(**scores))["ranking"]
    assert names(rows) == ["prompt", "good", "twin", "plain", "idle", "low"]
    assert [row["tied_with"] for row in rows] == [[], [3], [2], [5], [4], []]


@pytest.mark.parametrize(
    ("direction", "up", "order"),
    [(-1, 0.8, "down plain up"), (0, 0.6, "down plain up"), (0, 0.8, "up plain down")],
)
def test_a_behaviour_is_ranked_the_way_that_it_should_move(direction, up, order):
    arms = scored(direction=direction, **draws(100, plain=0.5, up=up, down=0.3))
    assert names(rank(arms)["ranking"]) == order.split()


def test_a_letter_bias_with_the_best_score_is_tied_with_no_steering():
    like = CALIBRATION["Split"](CALIBRATION["World"](first_right=0.8), 600, (0, 0)).arm()
    gold, noise = like.asked.gold, np.random.default_rng(1).normal(size=(600, 2))
    plain = noise + 0.2 * np.eye(2)[gold]
    arms = choosing(
        like, plain=plain, leans=plain + 3 * np.eye(2)[0], knows=noise + 0.7 * np.eye(2)[gold]
    )
    assert max(arms, key=lambda each: arms[each].score.mean()).arm == "leans"
    rows = rank(arms)["ranking"]
    assert names(rows) == ["knows", "plain", "leans"] and rows[2]["tied_with"] == [2]
    assert rows[1]["value"] == pytest.approx(roc_auc_score(gold, plain @ [-1, 1]))


def test_a_reply_without_a_score_is_left_out_pair_by_pair():
    scores = draws(200, plain=0.5, a=0.6, b=0.7)
    scores["b"][:150] = np.nan
    found = rank(scored(**scores))
    assert names(found["ranking"]) == ["b", "a", "plain"]
    expected = [
        np.nanmean(scores[x] - scores[y]) for x, y in ["ba", ("b", "plain"), ("a", "plain")]
    ]
    assert [test["difference"] for test in found["ranking_tests"]] == pytest.approx(expected)
    last = rank(scored(**scores | {"b": scores["b"] * np.nan}))["ranking"][-1]
    assert (last["arm"], last.get("value"), last["tied_with"]) == ("b", None, [1, 2])


@pytest.mark.slow
def test_equal_arms_are_told_apart_in_at_most_one_study_in_twenty():
    like, rng, raw, corrected = fluent(100), np.random.default_rng(0), 0, 0
    for _ in range(200):
        shared = rng.normal(size=(100, 2)) + 0.5 * np.eye(2)[like.asked.gold]
        logits = {name: shared + rng.normal(size=(100, 2)) for name in ["plain", *"abcde"]}
        tests = rank(choosing(like, **logits))["ranking_tests"]
        raw += any(test["p"] < 0.05 for test in tests)
        corrected += any(test["p_holm"] < 0.05 for test in tests)
    assert corrected <= 10 and raw > 40


def test_categories_are_the_means_of_their_scored_items():
    scores, kinds = draws(90, plain=0.5, a=0.5), np.array(["x", "y", "y"] * 30)
    scores["a"] += 0.2 * (kinds == "x")
    scores["a"][:6] = np.nan
    rows = by_category(scored(**scores), {"kind": list(kinds)})
    assert [(r["category"], r["items"], r["p_holm"] < 0.05) for r in rows] == [
        ("y", 56, False),
        ("x", 28, True),
    ]
    old, new = (own[6:][kinds[6:] == "x"].mean() for own in scores.values())
    assert [rows[1][k] for k in ("baseline", "score", "change")] == pytest.approx(
        [old, new, new - old]
    )


def test_a_small_category_is_no_surer_than_the_sign_test():
    arms = scored(plain=np.zeros(12), a=np.arange(12) > 0)
    (row,) = by_category(arms, {"kind": ["x"] * 12})
    assert row["p"] == pytest.approx(scipy.stats.binomtest(11, 11).pvalue)


@pytest.mark.slow
def test_many_small_categories_show_nothing_where_there_is_nothing():
    rng, raw, corrected = np.random.default_rng(0), 0, 0
    for _ in range(100):
        arms = scored(**{name: rng.random(480) < 0.5 for name in ["plain", *"abc"]})
        rows = by_category(arms, {"kind": list(map(str, rng.integers(40, size=480)))})
        raw += any(row["p"] < 0.05 for row in rows)
        corrected += any(row["p_holm"] < 0.05 for row in rows)
    assert corrected <= 5 and raw > 40


def test_thousands_of_values_give_a_bounded_table_that_loses_no_item():
    rows = by_category(scored(**draws(5000, plain=0.5, a=0.5)), {"id": list(map(str, range(5000)))})
    assert len(rows) == MOST_VALUES + 1 and rows[-1]["category"] is None
    assert sum(row["items"] for row in rows) == 5000


def test_an_arm_gains_no_rank_from_the_replies_that_a_judge_skipped():
    plain = np.where(np.arange(200) < 30, 0.1, 0.8)
    worse = np.where(plain < 0.5, np.nan, plain - draws(200, fall=0.05)["fall"] / 2)
    rows = rank(scored(plain=plain, worse=worse))["ranking"]
    assert names(rows) == ["plain", "worse"] and rows[0]["value"] > rows[1]["value"]
