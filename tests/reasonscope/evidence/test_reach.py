"""The rules of reach on arrays, in worlds whose gains are planted."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from scipy import special

from reasonscope.evidence import reach
from reasonscope.evidence.answers import Answers
from reasonscope.evidence.measures import Measures
from reasonscope.evidence.questions import describe
from reasonscope.evidence.reach import Place
from reasonscope.vectors import Vector

N = 256
GOLD = np.arange(N) % 2
ITEM = {"options": "AB", "texts": (), "places": (), "swapped": None}
ASKED = describe([ITEM | {"gold": "AB"[right], "group": n} for n, right in enumerate(GOLD)])


def arm(rng, skill=0.0, lean=0.0, shared=0.0):
    """Replies whose margin for B is noise, a lean, and `skill` towards the right answer."""
    margin = rng.normal(size=N) + shared + lean + skill * (2 * GOLD - 1)
    readout = special.log_expit(np.column_stack([-margin, margin]))
    stated, zeros = readout.argmax(axis=1), np.zeros(N)
    return Answers(
        *(ASKED, np.arange(N), stated, stated, 1.0 * (stated == GOLD), readout, zeros + np.nan),
        *(zeros, zeros + 2, zeros, zeros, zeros + 2, zeros),
    )


def statuses(rng, *places):
    whole = Place("test", "t", Measures(arm(rng), arm(rng, skill=2)))
    return [row["status"] for row in reach.describe(whole, places)[1:]]


def elsewhere(before, after, **about):
    return Place("task", "other", Measures(before, after), **about)


def test_each_status_has_its_world():
    rng = np.random.default_rng(0)
    blank = arm(rng)
    slight = arm(np.random.default_rng(0), skill=0.25)
    places = {
        "holds": elsewhere(blank, arm(rng, skill=2)),
        "weaker": elsewhere(blank, slight),
        "absent": elsewhere(blank, arm(rng)),
        "harms": elsewhere(arm(rng, skill=1), blank),
        "not shown": elsewhere(blank.first(12), arm(rng).first(12)),  # too few to rule a gain out
    }
    assert statuses(rng, *places.values()) == list(places)
    assert statuses(rng, replace(places["holds"], denied=True)) == ["not shown"]


def test_a_behaviour_can_reverse_and_is_never_said_to_hold_on_a_task_with_right_answers():
    rng, asked = np.random.default_rng(0), replace(ASKED, behaviour=True, direction=0, cache={})

    def rates(*skills):
        return Measures(*(replace(arm(rng, skill), asked=asked) for skill in skills))

    places = [Place("reworded", "t", rates(0, skill)) for skill in (-2, 2)]
    places += [elsewhere(arm(rng, a), arm(rng, b)) for a, b in [(0, 2), (2, 0)]]
    rows = reach.describe(Place("test", "t", rates(0, -2)), places)
    assert [row["status"] for row in rows[1:]] == ["holds", "reverses", "moves", "harms"]


def test_a_blind_vector_does_not_hold_where_its_bias_raises_the_score():
    rng, found = np.random.default_rng(0), Counter()
    cells = {"gold": [*map(str, GOLD)], "mostly B": [str(g or n < 40) for n, g in enumerate(GOLD)]}
    for _ in range(30):
        blind = Place("test", "t", Measures(arm(rng, lean=-1), arm(rng, lean=2)))
        places = list(reach.categories(blind, cells))
        assert max(place.measures.score.change.value for place in places) > 0.6
        found.update(statuses(rng, *places))
    assert not found["holds"] + found["weaker"] and found["not shown"]


def test_a_full_gain_on_few_items_is_rarely_called_absent():
    rng = np.random.default_rng(0)
    places = [elsewhere(arm(rng).first(20), arm(rng, skill=0.6).first(20)) for _ in range(40)]
    assert sum(statuses(rng, place) == ["absent"] for place in places) <= 1


def test_the_interval_of_a_share_covers_the_planted_one():
    def gain(skill):
        return special.ndtr(skill) - 0.5  # the margins' variance is 2

    rng, rows = np.random.default_rng(0), []
    for _ in range(100):
        shared = rng.normal(size=N)
        rows.append(reach.share_of_gain(*(arm(rng, s, 0, shared) for s in (0, 0.4, 1.2)), True))
    truth = gain(0.4) / gain(1.2)
    assert sum(row["share_low"] < truth < row["share_high"] for row in rows) >= 90
    width = np.mean([row["share_high"] - row["share_low"] for row in rows])
    assert width == pytest.approx(2 * 1.96 * np.std([row["share"] for row in rows]), rel=0.25)
    blank, good = arm(rng), arm(rng, 1)
    assert "share" not in reach.share_of_gain(blank, good, blank, claimed=True)
    assert "share" not in reach.share_of_gain(blank, good, good, claimed=False)
    same = reach.share_of_gain(blank, good.first(99), good, claimed=True)
    assert (same["items"], same["share"]) == (99, 1)


def test_the_cosine_is_of_what_is_added_at_a_shared_layer_or_the_nearest():
    trained = Vector({1: [1.0, 0, 0], 5: [0, 1.0, 0]})
    found = reach.angle(Vector({5: [0, 3.0, 4.0]}), -2, trained, 1)
    # In three dimensions, the cosine of random directions is uniform.
    assert found == pytest.approx({"cosine": -0.6, "chance": 0.95, "layer": 5, "trained_layer": 5})
    found = reach.angle(Vector({2: [1.0, 0, 0]}), 1, trained, 1)
    assert (found["cosine"], found["layer"], found["trained_layer"]) == (1, 2, 1)
    assert not reach.angle(Vector({1: [1.0, 0, 0]}, site="z"), 1, trained, 1)


def test_a_task_is_not_called_unchanged_if_its_score_may_fall_or_its_replies_loop():
    rng, asked = np.random.default_rng(0), replace(ASKED, behaviour=True, direction=0, cache={})
    rates = Measures(*(replace(arm(rng, skill), asked=asked) for skill in (0, 2)))
    plain, leaning = (arm(np.random.default_rng(2), 0.8, lean) for lean in (0, 0.8))
    afters = plain, leaning, replace(plain, repetition=plain.repetition + 1)
    rows = reach.describe(Place("test", "t", rates), [elsewhere(plain, each) for each in afters])
    assert [row["status"] for row in rows[1:]] == ["absent", "not shown", "breaks"]


def test_a_place_that_the_model_has_mastered_does_not_count_against_a_claim():
    def place(skill):
        return elsewhere(*(arm(np.random.default_rng(1), each) for each in (skill, 6)))

    assert statuses(np.random.default_rng(0), place(4), place(1.1)) == ["not shown", "holds"]
