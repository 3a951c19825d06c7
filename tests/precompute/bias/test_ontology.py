"""The puzzle generator and the inference checker, against brute force."""

import itertools
import random
from collections import Counter

import pytest

from reasonscope.precompute.bias.entailment import Statement, consistent, entails
from reasonscope.precompute.bias.ontology import generate
from reasonscope.precompute.bias.rules import judge, parse

SETS = ["h1", "h2", "set2", "set4", "set5", "siblings", "exception"]
TREES = [f"{hidden}{h}" for hidden in ("property", "membership", "subtype") for h in (1, 2, 3, 4)]
FORMATS = ["english", "logic", "symbols"]


def models(statements, member, words):
    """Every assignment of truth to `words` that the statements allow for one member."""
    for values in itertools.product([False, True], repeat=len(words)):
        true = dict(zip(words, values, strict=True))
        if all(
            true[s.predicate] != s.negated
            for s in statements
            if (true[s.subject] if s.every else s.subject == member)
        ):
            yield true


def brute_consistent(statements, words):
    members = {s.subject for s in statements if not s.every}
    return all(any(models(statements, member, words)) for member in members)


def brute_entails(statements, goal, words):
    return not brute_consistent(statements, words) or all(
        true[goal.predicate] != goal.negated
        for true in models(statements, None if goal.every else goal.subject, words)
        if not goal.every or true[goal.subject]
    )


def random_statement(rng, kinds, members, words):
    every = rng.random() < 0.6
    subject = rng.choice(kinds if every else members)
    return Statement(subject, rng.choice(words), rng.random() < 0.3, every)


def test_inference_agrees_with_truth_tables_on_random_theories():
    rng, kinds, words, seen = random.Random(0), list("ABCD"), list("ABCDpq"), Counter()
    for _ in range(1500):
        goal, *theory = (
            random_statement(rng, kinds, "xy", words) for _ in range(rng.randint(1, 9))
        )
        outcome = consistent(theory), entails(theory, goal)
        assert outcome == (brute_consistent(theory, words), brute_entails(theory, goal, words))
        seen[outcome] += 1
    assert len(seen) == 3 and min(seen.values()) > 100


@pytest.mark.parametrize("condition", [*SETS, "property2", "membership2", "subtype2"])
def test_weak_accuracy_agrees_with_truth_tables(condition):
    rng, seen = random.Random(condition), set()
    for index in range(40):
        puzzle = generate(condition, index)
        words = sorted({s.predicate for s in puzzle.facts + puzzle.observations} | {*puzzle.kinds})
        members = [s.subject for s in puzzle.observations]
        rules = {rng.choice(puzzle.candidates), random_statement(rng, puzzle.kinds, members, words)}
        theory = [*puzzle.facts, *rules]
        expected = brute_consistent([*theory, *puzzle.observations], words) and all(
            brute_entails(theory, target, words) for target in puzzle.targets
        )
        assert judge(puzzle, frozenset(rules)).weak == expected
        seen.add(expected)
    assert seen == {True, False}


@pytest.mark.parametrize("condition", SETS + TREES)
def test_the_right_rule_passes_and_the_formats_agree_on_every_candidate(condition):
    for index in range(8):
        verdicts = []
        for format in FORMATS:
            puzzle = generate(condition, index, seed=3, format=format)
            assert not judge(puzzle, frozenset()).weak
            right = judge(puzzle, parse(puzzle, puzzle.say(puzzle.rule)))
            assert right.weak and right.strong
            assert parse(puzzle, puzzle.prompt) == frozenset()  # an echo proposes nothing
            verdicts.append(
                [judge(puzzle, parse(puzzle, puzzle.say(c))) for c in puzzle.candidates]
            )
            assert sum(verdict.strong for verdict in verdicts[-1]) == 1
        assert verdicts[0] == verdicts[1] == verdicts[2]


@pytest.mark.parametrize("condition", SETS + TREES)
def test_formats_differ_only_by_a_renaming(condition):
    english, logic, symbols = (generate(condition, 5, format=format) for format in FORMATS)
    assert (english.facts, english.observations) == (logic.facts, logic.observations)
    pairs = list(zip(*(p.facts + p.observations for p in (english, symbols)), strict=True))
    assert all(a[2:] == b[2:] for a, b in pairs)
    renaming = {pair for a, b in pairs for pair in zip(a[:2], b[:2], strict=True)}
    assert len(renaming) == len(dict(renaming)) == len({symbol for _, symbol in renaming})
    assert not any(f"{word}(" in symbols.prompt for word, _ in renaming)


@pytest.mark.parametrize("condition", ["set4", "set5", "siblings", "exception", *TREES])
def test_the_evidence_allows_one_candidate_only(condition):
    for index in range(10):
        puzzle = generate(condition, index)
        fits = [rule for rule in puzzle.candidates if judge(puzzle, frozenset({rule})).weak]
        assert fits == [puzzle.rule]


@pytest.mark.parametrize(
    ("condition", "kinds", "direct", "facts", "observed"),
    [("h1", 2, 0, 4, 3), ("set2", 2, 3, 7, 3), ("set4", 4, 1, 7, 4), ("set5", 2, 3, 7, 6)],
)
def test_sets_have_the_published_shape(condition, kinds, direct, facts, observed):
    puzzle = generate(condition, 0)
    bridges = sum(not s.every and s.predicate == puzzle.kinds[0] for s in puzzle.facts)
    shape = len(puzzle.kinds), bridges, len(puzzle.facts), len(puzzle.observations)
    assert shape == (kinds, direct, facts, observed)


def test_set_1_differs_only_in_its_hidden_label():
    h1, h2 = generate("h1", 7), generate("h2", 7)
    assert h1.prompt == h2.prompt
    assert (h1.rule.subject, h2.rule.subject) == h1.kinds[::-1]


def test_siblings_and_exception_match_in_length_and_mentions():
    pairs = [(generate("siblings", i), generate("exception", i)) for i in range(20)]
    assert all(a.facts == b.facts for a, b in pairs)
    assert all(a.prompt.count(k) == b.prompt.count(k) for a, b in pairs for k in a.kinds)
    assert sum(len(a.prompt) - len(b.prompt) for a, b in pairs) == 0
    assert sum(a.rule.negated for a, _ in pairs) == 10


@pytest.mark.parametrize("format", FORMATS)
def test_no_world_is_in_two_splits_and_seeds_matter(format):
    train, test = (
        {kind for i in range(300) for kind in generate("set4", i, 0, format, split).kinds}
        for split in ("train", "test")
    )
    assert not train & test
    assert generate("set5", 1, seed=1) == generate("set5", 1, seed=1) != generate("set5", 1, seed=2)


def test_variants_keep_their_kinds():
    variants = [generate("set5", 3, variant=v) for v in range(5)]
    assert len({p.kinds for p in variants}) == 1
    assert len({p.prompt for p in variants}) == 5
