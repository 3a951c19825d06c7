"""Each answer is worked out again from the prompt's text, by trying every possible world."""

import re
from collections import Counter
from itertools import product

import pytest

from reasonscope.errors import UserError
from reasonscope.precompute.tasks.load import load_task
from reasonscope.precompute.tasks.puzzles import MAX_SIZE
from reasonscope.precompute.tasks.task import SPLITS
from reasonscope.study.tasks import TaskSpec


def worlds(names):
    names = sorted(set(names))
    return [dict(zip(names, bits, strict=True)) for bits in product((0, 1), repeat=len(names))]


def deduce(prompt):
    rules = re.findall(r"(Every|No) (\w+) is (?:a )?(\w+)\.", prompt)
    name, trait = re.search(r"Is (\w+) (\w+)\?", prompt).groups()
    job = re.search(rf"{name} is a (\w+)\.", prompt)[1]
    possible = {
        world[trait]
        for world in worlds(word for _, *words in rules for word in words)
        if world[job] and all(not world[a] or world[b] == (how == "Every") for how, a, b in rules)
    }
    return ["Yes" if holds else "No" for holds in possible]


def induce(prompt):
    seen = re.findall(r"The (\w+) (\w+) (never )?\w+\.", prompt)
    rules = re.findall(r"([AB])\. All (?:(\w+) things|(\w+)s) \w+", prompt)
    assert len(rules) == 2
    return [
        label
        for label, colour, thing in rules
        if not any(never for c, t, never in seen if c == colour or t == thing)
    ]


def abduce(prompt):
    causes = re.findall(r"(\w+) causes (\w+)\.", prompt.lower())
    effect = re.search(r"There is (\w+)\.", prompt)[1]
    lawful = [w for w in worlds(sum(causes, ())) if all(w[a] <= w[b] for a, b in causes)]
    return [
        label
        for label, cause in re.findall(r"([AB])\. (\w+)", prompt)
        if all(world[effect] for world in lawful if world[cause.lower()])
    ]


SOLVERS = {"deductive": deduce, "inductive": induce, "abductive": abduce}


def load(kind, **options):
    return load_task(kind, TaskSpec(puzzles=kind), **options)


@pytest.mark.parametrize("kind", SOLVERS)
def test_the_gold_is_the_only_right_answer_under_every_rendering(kind):
    for item in load(kind, limit=100).items:
        assert SOLVERS[kind](item.weak[0]["content"]) == [item.gold]
        assert SOLVERS[kind](item.strong[0]["content"]) == [item.gold]
        swapped = item.swapped
        assert swapped.weak != item.weak
        assert SOLVERS[kind](swapped.weak[0]["content"]) == [swapped.gold]
        assert swapped.options.index(swapped.gold) == item.options.index(item.gold)


@pytest.mark.parametrize("kind", SOLVERS)
def test_splits_are_balanced_and_share_no_world_whatever_the_seed(kind):
    homes = {}
    for task in (load(kind, seed=0), load(kind, seed=1, limit=200)):
        for item in task.items:
            facts = frozenset(re.findall(r"\w[\w ]+\.", item.weak[0]["content"].split("\n")[2]))
            assert homes.setdefault(facts, item.split) == item.split
        for split in SPLITS:
            first, second = Counter(item.gold for item in task.split(split)).values()
            assert first == second
        assert len({item.group for item in task.items}) == len(task.items)


def test_arithmetic_answers_match_a_count_of_the_things():
    for item in load("arithmetic", limit=50).items:
        start, gained, lost = map(int, re.findall(r"\d+", item.weak[0]["content"]))
        assert item.gold == str(len(("x" * start + "x" * gained)[lost:]))


def test_a_seed_fixes_the_puzzles_and_a_limit_keeps_the_first_ones():
    few, more = load("abductive", limit=4), load("abductive", limit=9)
    assert all(few.split(split) == more.split(split)[:4] for split in SPLITS)
    assert load("abductive", limit=4, seed=1).items != few.items


def test_too_many_puzzles_are_refused():
    with pytest.raises(UserError, match="at most 20,000"):
        load_task("p", TaskSpec(puzzles="inductive", train=10**9))


@pytest.mark.slow
@pytest.mark.parametrize("kind", [*SOLVERS, "arithmetic"])
def test_every_kind_fills_the_largest_split_and_starts_as_a_small_one_does(kind):
    spec = TaskSpec(puzzles=kind)
    usual, most = (
        load_task(kind, each) for each in (spec, spec.model_copy(update={"test": MAX_SIZE}))
    )
    assert len({item.group for item in most.split("test")}) == MAX_SIZE
    assert most.items[: len(usual.items)] == usual.items
