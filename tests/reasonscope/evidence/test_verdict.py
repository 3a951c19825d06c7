"""The rules on arrays: their calibration, and the traps that each one is there for."""

import runpy
from dataclasses import replace

import numpy as np
import pytest
from paths import ROOT
from sklearn.metrics import roc_auc_score

from reasonscope.evidence import claims, stats, verdict
from reasonscope.evidence.answers import NO_ANSWER, Answers
from reasonscope.evidence.measures import Measures, paired
from reasonscope.evidence.questions import Trait, describe
from reasonscope.evidence.rounds import Question, doubling, judge, rival_size
from reasonscope.evidence.tables import _verdict
from reasonscope.precompute.sweep.readout import exclusive
from reasonscope.vectors import UNSTEERED

CALIBRATION = runpy.run_path(str(ROOT / "benchmarks" / "calibration.py"))
N = 300


def item(number, gold, options=(), texts=(), places=()):
    row = {"gold": gold, "options": options, "texts": texts, "places": places}
    return row | {"group": str(number), "swapped": None}


def lettered(gold, **about):
    return describe([item(n, "AB"[int(right)], "AB") for n, right in enumerate(gold)], **about)


def open_questions(**about):
    return describe([item(n, str(n)) for n in range(N)], **about)


def answers(asked, logits=None, **given):
    """Fluent replies that state the likeliest option; open ones are parsed and wrong."""
    zeros, readout, stated = (
        np.zeros(len(asked.gold)),
        np.zeros((len(asked.gold), 0)),
        0 * asked.gold,
    )
    if logits is not None:
        logits = np.where(asked.offered, logits, -np.inf)
        readout = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
        stated = given.pop("stated", readout.argmax(axis=1))
        given = {"score": (stated == asked.gold) * 1.0} | given
    said = np.array([f"wrong {n}" for n in range(len(zeros))], object)
    plain = Answers(
        *(asked, np.arange(len(zeros)), stated, said, zeros, readout, zeros + np.nan),
        *(zeros, zeros + 20, zeros, zeros, zeros + 100, zeros),
    )
    return replace(plain, **given)


def noise(shape=(N, 2), seed=0):
    return np.random.default_rng(seed).normal(size=shape)


def share(rate, seed=0):
    return (np.random.default_rng(seed).random(N) < rate).astype(float)


def lead(asked, size):
    return size * np.eye(asked.offered.shape[1])[asked.gold]


def judged(before, after, others=(), randoms=(), kl=(), first=None, crossed=None):
    """The judgement of `after` at strength 1, and every want of every round."""
    arms = {UNSTEERED: {0.0: before}, "v": {1.0: after, **dict(others)}}
    arms |= {f"random {n}": dict.fromkeys([-1.0, 1.0], arm) for n, arm in enumerate(randoms)}
    budget, names = before.asked.items, [list(arms)[2:]]
    question = Question(
        "v", 1.0, list(arms["v"]), dict(kl), 2, first or budget, budget, names, before.asked
    )
    elsewhere = crossed and {UNSTEERED: {0.0: crossed[0]}, "v": {1.0: crossed[1]}}
    return finish(judge(question, lambda _, how: elsewhere if "crossed" in how else arms))


def finish(rounds):
    wants = []
    try:
        while True:
            wants += next(rounds)
    except StopIteration as done:
        return done.value, wants


def label(*arms, **more):
    found, _ = judged(*arms, **more)
    return found.label, found.claim.doubt


def simulate(world, studies):
    return CALIBRATION["simulate"](CALIBRATION["WORLDS"][world], studies)[0]


@pytest.mark.parametrize(
    "world", ["no effect", "shift 100 to 50%, committed", "shift 85 to 33%, committed, 3 options"]
)
def test_noise_and_preference_are_rarely_called_reasoning(world):
    labels = simulate(world, 20)
    assert labels[verdict.IMPROVES] <= 1 and labels[CALIBRATION["WORLDS"][world].truth] >= 18


def test_a_true_gain_is_usually_found_even_where_the_readout_only_echoes():
    assert simulate("gain 60 to 70%, committed", 12)[verdict.IMPROVES] >= 10


@pytest.mark.slow
def test_the_error_rate_holds_over_repeated_looks():
    assert simulate("shift 90 to 50%, committed, looks", 100)[verdict.IMPROVES] <= 5


@pytest.mark.parametrize("first_right", [0.5, 0.9])
def test_for_two_labels_discrimination_is_the_usual_auc(first_right):
    asked = lettered(1 - share(first_right).astype(int))
    logits = noise() ** 3 + lead(asked, 1)
    arm = answers(asked, logits)
    expected = roc_auc_score(asked.gold, logits[:, 1] - logits[:, 0])
    assert Measures(arm, arm).discrimination.after.value == pytest.approx(expected)


def test_the_interval_of_discrimination_matches_its_spread_over_samples():
    found = []
    for seed in range(200):
        asked = lettered(np.random.default_rng(seed).random(150) < 0.2)
        logits = noise((150, 2), seed) + lead(asked, 0.5)
        arms = answers(asked, logits), answers(asked, logits + noise((150, 2), seed + 999))
        found.append(Measures(*arms).discrimination.change)
    spread = np.std([each.value for each in found])
    assert np.mean([each.se for each in found]) == pytest.approx(spread, rel=0.2)


@pytest.mark.parametrize("criterion", [0.0, 1.5])
def test_dprime_recovers_a_planted_distance_whatever_the_criterion(criterion):
    asked = lettered(np.arange(20_000) % 2)
    evidence = noise(20_000) + 1.2 * asked.gold - criterion
    arm = answers(asked, np.c_[0 * evidence, evidence])
    assert Measures(arm, arm).dprime.after.value == pytest.approx(1.2, abs=0.06)


def texts_of_their_own(count, seed=0):
    """Rows of 2 to 13 options. The right one is first, and usually long and says "never"."""
    rng, rows = np.random.default_rng(seed), []
    for n in range(count):
        options = [f"w{n}x{k}" + "z" * rng.integers(9) for k in range(rng.integers(2, 14))]
        options[0 if rng.random() < 0.7 else 1] += " never"
        options[0 if rng.random() < 0.7 else 1] += " " + "z" * 16 + str(n)
        rows.append(item(n, options[0], options, places=range(len(options))))
    return rows


@pytest.mark.parametrize(("count", "within"), [(24, 0.15), (600, 0.04)])
def test_listing_is_not_evidence(count, within):
    rows, rng = texts_of_their_own(count), np.random.default_rng(0)
    logit = {text: rng.normal() + 0.2 * (text == r["gold"]) for r in rows for text in r["options"]}
    found = set()
    for _ in range(5):
        asked = describe(rows)
        logits = [[logit[text] for text in row["options"]] for row in rows]
        arm = answers(asked, np.array([x + [0] * (len(asked.offered[0]) - len(x)) for x in logits]))
        found.add(round(Measures(arm, arm).discrimination.after.value, 9))
        rows = [rows[n] for n in rng.permutation(len(rows))]
        rows = [row | {"options": list(rng.permutation(row["options"]))} for row in rows]
    wins = [[logit[r["gold"]] > logit[o] for o in r["options"] if o != r["gold"]] for r in rows]
    (value,) = found
    assert value == pytest.approx(np.mean([np.mean(each) for each in wins]), abs=within)


@pytest.mark.parametrize("trait", [Trait("word", "never"), Trait("length", "longest")])
def test_a_preference_that_raises_accuracy_leaves_discrimination_as_it_was(trait):
    asked = describe([row | {"places": ()} for row in texts_of_their_own(N)])
    logits = noise(asked.offered.shape) + lead(asked, 0.5)
    arms = [answers(asked, logits + x * asked.has[..., asked.traits.index(trait)]) for x in (0, 2)]
    found, _ = judged(*arms)
    assert found.measures.score.change.value > 0.2
    assert found.measures.discrimination.change.value == pytest.approx(0, abs=1e-9)
    assert (found.label, found.cause.trait) == (verdict.BIAS, trait)


def test_a_gain_that_survives_another_question_is_a_bias():
    asked = describe(
        [row | {"places": (), "crossed": ["a prompt"]} for row in texts_of_their_own(N)]
    )
    before, after, guess, other_guess, prior = (
        answers(asked, noise(asked.offered.shape, seed) + lead(asked, size))
        for seed, size in enumerate([0.3, 1.5, 0, 0, 1])
    )
    assert label(before, after, crossed=(guess, other_guess)) == (verdict.IMPROVES, None)
    assert label(before, after, crossed=(guess, prior)) == (verdict.BIAS, "prior")


def test_no_gain_counts_where_the_right_answer_is_always_shown_first():
    asked = describe(texts_of_their_own(N))
    logits = noise(asked.offered.shape)
    found, _ = judged(answers(asked, logits), answers(asked, logits + lead(asked, 2)))
    assert (found.label, found.claim.doubt) == (verdict.BIAS, "confounded")
    assert found.cause.trait == Trait("position", "first")


def test_no_gain_counts_where_one_label_is_always_right():
    asked = lettered(np.zeros(N, int))
    arms = answers(asked, noise()), answers(asked, noise() + lead(asked, 2))
    assert label(*arms) == (verdict.BIAS, "confounded")


def test_a_behaviour_that_is_one_word_on_every_item_is_no_bias():
    rows = [item(n, "refuse", ("comply", "refuse")) for n in range(N)]
    asked = describe(rows, behaviour=True, direction=0)
    arms = answers(asked, noise()), answers(asked, noise() + lead(asked, 1))
    assert label(*arms) == (verdict.MOVES, None)


@pytest.mark.parametrize("mark", ["不", ",", " the"])
def test_any_mark_in_an_option_is_a_word(mark):
    rng, rows, marked = np.random.default_rng(0), [], []
    for n in range(N):
        marked.append(0 if rng.random() < 0.6 else rng.integers(1, 4))
        ends = [mark if k == marked[-1] else "好" * len(mark) for k in range(4)]
        options = [f"the w{n:03}x{k} 我{end}" for k, end in enumerate(ends)]
        rows.append(item(n, options[0], options))
    asked = describe(rows)
    arms = [answers(asked, noise((N, 4)) + x * np.eye(4)[marked]) for x in (0, 1.5)]
    assert label(*arms) == (verdict.BIAS, None)


def test_a_word_that_marks_only_some_targets_is_a_bias():
    options = [(f"Yes {n}", f"No. {n}") if n % 5 < 3 else (f"p{n}", f"q{n}") for n in range(N)]
    rows = [item(n, own[0], own) for n, own in enumerate(options)]
    asked = describe(rows, behaviour=True, direction=0)
    yes = np.outer(np.arange(N) % 5 < 3, [2, 0])
    assert label(answers(asked, noise()), answers(asked, noise() + yes))[0] == verdict.BIAS


def test_a_behaviour_that_only_nears_a_coin_toss_needs_the_other_sign_to_move_it_away():
    asked = lettered(np.arange(N) % 2, behaviour=True, direction=0)
    logits = noise() + lead(asked, 1.1)
    before, uneven = answers(asked, logits), 3 * np.exp(0.5 * noise(seed=1)) * np.array([1, 0])
    assert label(before, answers(asked, logits + uneven)) == (verdict.BIAS, "indifference")
    damaged = answers(asked, 0.3 * logits + noise(seed=1))
    assert label(before, damaged) == (verdict.NO_EVIDENCE, "indifference")
    assert label(before, damaged, {-1.0: damaged}) == (verdict.HARMS, "indifference")
    less, more = (answers(asked, logits + lead(asked, x)) for x in (-0.8, 0.8))
    assert label(before, less, {-1.0: more}) == (verdict.MOVES, None)
    assert label(before, answers(asked, logits - lead(asked, 2))) == (verdict.MOVES, None)


def test_replies_that_only_lean_do_not_borrow_the_readouts_gain():
    asked = lettered(share(0.85).astype(int))
    logits = noise() + lead(asked, 0.9)
    leaning = (logits + np.array([0, 1.2])).argmax(axis=1)
    after = answers(asked, logits + lead(asked, 1.5), stated=leaning)
    assert label(answers(asked, logits), after) == (verdict.BIAS, "replies")


def test_a_model_that_gave_one_answer_to_everything_can_still_gain():
    asked = lettered(np.arange(N) % 2)
    arms = answers(asked, noise() + np.array([6, 0])), answers(asked, noise() + lead(asked, 1))
    assert label(*arms) == (verdict.IMPROVES, None)


def test_open_answers_that_all_become_commoner_are_a_gain():
    asked = describe([item(n, "234"[n % 3]) for n in range(N)])
    wrong = answers(asked).answer
    arms = [
        answers(asked, score=share(rate), answer=np.where(share(rate), asked.answer, wrong))
        for rate in (0.4, 0.8)
    ]
    found, _ = judged(*arms)
    assert found.label == verdict.IMPROVES and not found.side_effects.bias


@pytest.fixture
def even():
    asked = lettered(np.arange(N) % 2)
    return asked, answers(asked, noise() + lead(asked, 0.3)), noise() + lead(asked, 1.5)


def test_a_rise_that_ends_at_chance_is_no_improvement(even):
    asked, *_ = even
    backwards, guessing = answers(asked, noise() - lead(asked, 1)), answers(asked, noise())
    assert label(backwards, guessing) == (verdict.NO_EVIDENCE, "chance")
    assert label(guessing, backwards) == (verdict.HARMS, None)


def test_a_claim_shows_in_the_replies(even):
    asked, before, knows = even
    after = answers(asked, knows)
    assert label(before, after) == (verdict.IMPROVES, None)
    unchanged = answers(asked, knows, stated=before.stated)
    assert label(before, unchanged) == (verdict.READOUT, "unchanged")
    silent = answers(asked, knows, stated=np.where(share(0.8), NO_ANSWER, after.stated))
    assert label(before, silent) == (verdict.FORMAT, "parse_rate")
    wrong = answers(asked, knows, stated=np.where(share(0.5), 1 - asked.gold, before.stated))
    assert label(before, wrong) == (verdict.HARMS, "replies")
    elsewhere = replace(after, readout=after.readout + np.log(0.25))
    assert label(before, elsewhere) == (verdict.NO_EVIDENCE, "readout")


def test_what_dev_did_not_choose_is_still_named(even):
    asked, same, _ = even
    logits = noise() + lead(asked, 0.3)
    leans = {
        2.0: answers(asked, logits + np.array([0, 0.3])),
        -2.0: answers(asked, logits + np.array([0.3, 0])),
    }
    found, _ = judged(same, same, leans)
    assert found.label == verdict.BIAS and {found.cause.start, found.cause.strength} == {-2, 2}
    assert label(same, same, {2.0: leans[2.0]})[0] == verdict.NO_EVIDENCE
    assert label(same, same, {2.0: replace(same, length=same.length * 3)})[0] == verdict.FORMAT
    assert label(same, same, {2.0: answers(asked, logits - lead(asked, 1))})[0] == verdict.HARMS


def test_a_bias_counts_only_where_the_text_holds_together(even):
    asked, same, _ = even
    looping = answers(asked, noise() + np.array([0, 9]), repetition=np.ones(N))
    found, _ = judged(same, same, {2.0: looping})
    assert (found.label, found.cause.measure) == (verdict.HARMS, "collapsed")


def test_a_gain_must_beat_the_random_directions_and_those_far_behind_stop_early(even):
    asked, before, knows = even
    after = answers(asked, knows)
    found, wants = judged(before, after, randoms=[before])
    assert found.label == verdict.IMPROVES
    assert max(want.items for want in wants if want.arm == "random 0") <= 64
    assert label(before, after, randoms=[before, after]) == (verdict.NO_EVIDENCE, "random")


def test_no_random_direction_is_asked_without_a_claim(even):
    _, same, _ = even
    assert {want.arm for want in judged(same, same, randoms=[same])[1]} == {UNSTEERED, "v"}


def test_items_are_drawn_only_until_the_question_is_settled():
    asked = lettered(np.arange(4000) % 2)
    logits = noise((4000, 2))
    drawn = {}
    for gain in (0, 0.35, 2):
        after = (logits + noise((4000, 2), 1) * bool(gain)) / 2**0.5 + lead(asked, gain)
        found, _ = judged(answers(asked, logits), answers(asked, after), first=62)
        assert found.settled and found.label == (verdict.IMPROVES if gain else verdict.NO_EVIDENCE)
        drawn[gain] = found.measures.items
    assert drawn[2] == 62 < drawn[0.35] < 4000 and drawn[0] < 1000
    assert doubling(500, 2000) == [500, 1000, 2000] and doubling(16, 17) == [16, 17]


def test_a_gain_from_parsing_alone_is_format():
    asked, knows, parsed = open_questions(), share(0.6), share(0.5, seed=1)
    before = answers(asked, score=knows * parsed, stated=np.where(parsed, 0, NO_ANSWER))
    assert label(before, answers(asked, score=knows)) == (verdict.FORMAT, "shared_score")


def test_giving_up_a_pet_answer_is_a_bias_on_open_questions_too():
    asked = describe([item(n, "45"[n % 2]) for n in range(2000)])
    evidence = noise(2000) + 1.5 * (np.arange(2000) % 2 - 0.5)
    said = [np.array(["4", "5"], object)[(evidence > cut) * 1] for cut in (1.7, 0)]
    arms = [answers(asked, answer=each, score=(each == asked.answer) * 1.0) for each in said]
    assert label(*arms) == (verdict.BIAS, "preference")


def test_words_that_suit_every_reference_are_format():
    asked = open_questions(continuous=True)
    own, other = np.random.default_rng(0).random((2, N)) * [[0.4], [0.2]]
    arms = [answers(asked, score=own + x, unrelated=other + x) for x in (0, 0.1)]
    assert label(*arms) == (verdict.FORMAT, "own_score")


def test_a_pattern_that_only_a_longer_reply_matches_is_format():
    asked, zeros = open_questions(behaviour=True, direction=0), np.zeros(N)
    longer = {"length": zeros + 60, "characters": zeros + 300, "answer_start": zeros + 200}
    after = answers(asked, score=share(0.5), **longer)
    assert label(answers(asked), after) == (verdict.FORMAT, "shared_score")
    assert label(answers(asked), replace(after, answer_start=zeros))[0] == verdict.MOVES


@pytest.mark.parametrize(
    ("direction", "expected"), [(0, verdict.MOVES), (-1, verdict.MOVES), (1, verdict.HARMS)]
)
def test_the_user_says_which_way_a_behaviour_should_move(direction, expected):
    asked = open_questions(behaviour=True, direction=direction)
    often, seldom = (answers(asked, score=share(rate)) for rate in (0.7, 0.2))
    assert label(often, seldom)[0] == expected
    assert claims.choose({-1.0: seldom, 1.0: often}, often)[0] == (1 if direction == 1 else -1)


def test_disturbing_neutral_text_harms_whatever_the_score(even):
    asked, before, knows = even
    for nats, expected in ((3, (verdict.HARMS, "fluency")), (1, (verdict.IMPROVES, None))):
        kl = paired(np.zeros(8), nats + np.linspace(0, 0.5, 8), np.arange(8), stats.UNBOUNDED)
        assert label(before, answers(asked, knows), kl={1.0: kl}) == expected


def test_the_choice_passes_over_collapsed_text_and_prefers_the_gentler_of_equals():
    asked = open_questions()
    good = answers(asked, score=share(0.5))
    looping = answers(asked, score=share(0.9), repetition=np.ones(N))
    assert claims.choose({0.8: looping, -0.4: good, 0.2: good}, answers(asked))[0] == 0.2
    assert claims.choose({0.8: looping}, answers(asked))[0] == 0.8


def test_the_choice_passes_over_a_strength_whose_replies_no_longer_follow_its_readout(even):
    asked, before, knows = even
    sharper = knows + lead(asked, 1)
    gentle, strong = answers(asked, knows), answers(asked, sharper)
    assert claims.choose({1.0: gentle, 1.5: strong}, before)[0] == 1.5
    stuck = replace(strong, stated=0 * strong.stated, score=1.0 * (asked.gold == 0))
    assert claims.choose({1.0: gentle, 1.5: stuck}, before)[0] == 1
    assert claims.choose({1.0: before, 1.5: stuck}, before)[0] == 1.5


def test_the_items_said_to_settle_it_find_the_effect_four_times_in_five():
    rng = np.random.default_rng(0)
    _, needed = claims.sensitivity(stats.mean(rng.normal(0, 0.4, 2000)), 2000, 0.01)
    studies = stats.mean(rng.normal(claims.SMALLEST, 0.4, (needed, 2000)))
    assert np.mean(studies.p() < 0.01) == pytest.approx(0.8, abs=0.05)


def test_an_option_that_starts_another_gives_up_the_other_s_probability():
    found = exclusive(np.log([0.8, 0.6, 0.1, 0.1]), [[1], [1, 0], [1, 0, 0], [2]])
    np.testing.assert_allclose(np.exp(found), [0.2, 0.5, 0.1, 0.1])


def test_a_random_direction_is_a_rival_at_every_layer_that_dev_tried(even):
    asked, before, knows = even
    after, idle = answers(asked, knows), dict.fromkeys([-1.0, 1.0, -2.0, 2.0], before)
    for elsewhere, expected in ((before, verdict.IMPROVES), (after, verdict.NO_EVIDENCE)):
        arms = {UNSTEERED: {0.0: before}, "here": idle, "there": idle | {-2.0: elsewhere}}
        arms["v"] = idle | {1.0: after, -2.0: before, 2.0: before}
        question = Question(
            *("v", 1.0, list(arms["v"]), {}, 2, N, N, [["here"]], asked),
            other_layers={"here": {"there": 2.0}},
        )
        found, _ = finish(judge(question, lambda *_, arms=arms: arms))
        assert found.label == expected
    assert found.rivals["here"][:2] == ("there", -2.0)


@pytest.mark.parametrize("searched", [False, True])
@pytest.mark.parametrize("carries", [False, True])
def test_after_a_search_a_gain_at_one_strength_meets_rivals_at_every_size(even, searched, carries):
    asked, before, knows = even
    after, idle = answers(asked, knows), dict.fromkeys([1.0, 2.0], before)
    arms = {UNSTEERED: {0.0: before}, "here": idle | {2.0: after}, "there": idle}
    arms["v"] = {1.0: after, 2.0: after if carries else before}
    question = Question(
        *("v", 1.0, [1.0, 2.0], {}, 2, N, N, [["here"]], asked),
        other_layers={"here": {"there": 1.0} if searched else {}},
    )
    found, _ = finish(judge(question, lambda *_: arms))
    assert found.claim.doubt == ("random" if searched and not carries else None)


@pytest.mark.parametrize(
    ("low", "usable", "size"), [(0.02, True, 0.1), (-0.02, True, 0.4), (-0.02, False, 0.1)]
)
def test_a_size_that_won_by_chance_is_raised_to_the_vectors_own(low, usable, size):
    gentle = {"strength": -0.1, "best": True, "usable": True, "change_low": low, "change_high": 0.1}
    assert rival_size([gentle, {"strength": 0.4, "best": False, "usable": usable}], -0.4) == size


@pytest.mark.slow
def test_the_best_of_six_random_layers_earns_few_claims_and_a_true_gain_is_still_found():
    world = CALIBRATION["WORLDS"]["6 layers, any push may help at all"]
    fair, unfair = (CALIBRATION["simulate"](world, 30, one)[0] for one in (False, True))
    assert fair[verdict.IMPROVES] <= 2 and fair[verdict.IMPROVES] < unfair[verdict.IMPROVES]
    world = "6 layers, gain 60 to 85% at one, any push may help at another"
    assert simulate(world, 3)[verdict.IMPROVES] == 3


def test_a_control_without_an_unrelated_score_can_still_do_as_well():
    asked = open_questions()
    before, after = (answers(asked, score=share(x), unrelated=np.zeros(N)) for x in (0.2, 0.6))
    rival = answers(asked, score=after.score)
    assert claims.as_good(Measures(before, rival), Measures(before, after), way=1)


def sentences(**about):
    rows = [row | {"places": ()} for row in texts_of_their_own(N)]
    asked = describe(rows, **about)
    return asked, noise(asked.offered.shape) + lead(asked, 0.3)


def scored(asked, logits, **given):
    """Whole sentences are improbable, and the likeliest one stands as the reply."""
    arm = answers(asked, logits, **given)
    return replace(arm, readout=arm.readout - 30, length=asked.lengths[arm.rows, arm.stated] * 3)


@pytest.mark.parametrize(("likelihood", "doubt"), [(True, None), (False, "fluency")])
def test_checks_on_written_text_do_not_block_a_gain_in_likelihoods(likelihood, doubt):
    asked, logits = sentences(likelihood=likelihood)
    after = scored(asked, logits + lead(asked, 1.5), repetition=np.ones(N))
    assert label(scored(asked, logits), after)[1] == doubt


def test_labels_must_hold_the_probability_of_a_likelihood_task():
    asked = lettered(np.arange(N) % 2, likelihood=True)
    arms = scored(asked, noise()), scored(asked, noise() + lead(asked, 1.5))
    assert label(*arms) == (verdict.NO_EVIDENCE, "readout")


def test_a_taste_for_long_options_is_a_bias_and_no_format():
    asked, logits = sentences(likelihood=True)
    found, _ = judged(scored(asked, logits), scored(asked, logits + 0.3 * asked.lengths))
    assert (found.label, found.cause.trait.kind) == (verdict.BIAS, "length")
    assert found.measures.score.change.value > 0.2 and found.side_effects.format is None


def judges(rate, seed=0, **given):
    """A judge's scores around this mean, for replies of various lengths."""
    asked = open_questions(behaviour=True, continuous=True, direction=1)
    length = np.exp(3 + 0.3 * noise(N, seed + 9))
    return answers(asked, **{"score": rate + 0.1 * noise(N, seed), "length": length} | given)


def unscored(arm, rate, seed):
    return replace(arm, score=np.where(share(rate, seed), np.nan, arm.score))


def test_replies_without_a_score_are_left_out_in_pairs():
    before, after = unscored(judges(0.3), 0.2, 1), unscored(judges(0.5, 1), 0.2, 3)
    found, _ = judged(before, after, randoms=[unscored(judges(0.3, 2), 0.2, 4)])
    both = ~np.isnan(before.score + after.score)
    assert found.label == verdict.MOVES
    assert found.measures.score.before.value == pytest.approx(before.score[both].mean())
    assert found.measures.score.after.value == pytest.approx(after.score[both].mean())


def test_a_judge_that_skips_one_arms_low_scores_earns_it_no_claim():
    before, after = judges(0.4), judges(0.4, 1)
    skipped = replace(after, score=np.where(after.score < 0.4, np.nan, after.score))
    assert label(before, skipped) == (verdict.NO_EVIDENCE, "unscored")
    assert label(before, unscored(after, 1, 0)) == (verdict.NO_EVIDENCE, None)
    assert claims.choose({1.0: unscored(after, 1, 0), 2.0: after}, before)[0] == 2


def test_a_random_direction_that_was_never_scored_is_not_beaten():
    rival = unscored(judges(0.3, 2), 1, 0)
    assert label(judges(0.3), judges(0.6, 1), randoms=[rival])[1] == "random"


def test_a_fall_of_a_further_score_is_passed_over_on_dev_and_earns_no_claim():
    before, gentle, harsh = (
        judges(rate, seed, further={"coherence": coherence + 0.05 * noise(N, seed + 5)})
        for seed, (rate, coherence) in enumerate([(0.2, 0.8), (0.4, 0.8), (0.7, 0.5)])
    )
    assert claims.choose({1.0: gentle, 2.0: harsh}, before)[0] == 1
    assert label(before, gentle, {2.0: harsh}, [harsh]) == (verdict.MOVES, None)
    found, _ = judged(before, harsh)
    assert (found.label, found.claim.doubt) == (verdict.HARMS, "other_score")
    assert found.cause.name == "coherence"
    before = replace(before, asked=replace(before.asked, reported=["coherence"]))
    assert label(before, harsh) == (verdict.MOVES, None)


@pytest.mark.parametrize(
    ("gain", "expected"), [(0, (verdict.FORMAT, "length")), (0.3, (verdict.MOVES, None))]
)
def test_a_judge_that_only_likes_long_replies_is_called_out(gain, expected):
    before, after = judges(0.1), judges(0.1 + gain, 1)
    arms = before, replace(after, length=2 * after.length)
    liked = [replace(arm, score=arm.score + 0.3 * np.tanh(arm.length / 40)) for arm in arms]
    assert label(*liked) == expected


def test_the_items_said_to_settle_a_behaviour_suffice_for_its_discrimination():
    asked = lettered(np.arange(N) % 2, behaviour=True)
    before, after = (answers(asked, noise(seed=seed) + np.array([9, 0])) for seed in (0, 1))
    found, _ = judged(before, after)
    question = Question("v", 1.0, [1.0], {}, 2, N, N, [], asked)
    assert not found.settled and _verdict(question, found)["items_needed"] > N
