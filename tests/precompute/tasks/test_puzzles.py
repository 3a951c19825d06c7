"""Each answer is worked out again from the prompt's text, by trying every possible world."""

import json
import re
from collections import Counter
from itertools import pairwise, product

import pytest

from reasonscope.errors import UserError
from reasonscope.precompute.tasks.load import harder_items, load_task, reworded_items
from reasonscope.precompute.tasks.puzzles import MAX_SIZE, generate
from reasonscope.precompute.tasks.task import SPLITS
from reasonscope.study.tasks import TaskSpec


def worlds(names):
    names = sorted(set(names))
    return [dict(zip(names, bits, strict=True)) for bits in product((0, 1), repeat=len(names))]


def deduce(prompt):
    rules = re.findall(r"(Every|No) (\w+) is (?:a )?(\w+)\.", prompt) + [
        ("No" if how == "are never" else "Every", job, then.removesuffix("s"))
        for job, how, then in re.findall(r"as (\w+)s (are \w+|also work as) (\w+)\.", prompt)
    ]
    name, trait = re.search(r"(?:Is|call) (\w+) (\w+)\?", prompt).groups()
    job = re.search(rf"{name} (?:is|works as) a (\w+)\.", prompt)[1]
    possible = {
        world[trait]
        for world in worlds(word for _, *words in rules for word in words)
        if world[job] and all(not world[a] or world[b] == (how == "Every") for how, a, b in rules)
    }
    return ["Yes" if holds else "No" for holds in possible]


def induce(prompt):
    failed = re.findall(r"(?:The|failed to make a) (\w+) (\w+) (?:never )?\w+\.", prompt)
    failed = [(c, t) for c, t in failed if not re.search(rf"The {c} {t} \w+\.", prompt)]
    rules = re.findall(r"([AB])\. All (?:(\w+) things|(\w+)s) \w+", prompt)
    assert len(rules) == 2
    return [
        label
        for label, colour, thing in rules
        if not any(c == colour or t == thing for c, t in failed)
    ]


def abduce(prompt):
    causes = re.findall(r"(\w+) (?:causes|appears,) (\w+)", prompt.lower())
    effect = re.search(r"(?:There is|notices) (\w+)\.", prompt)[1]
    lawful = [w for w in worlds(sum(causes, ())) if all(w[a] <= w[b] for a, b in causes)]
    return [
        label
        for label, cause in re.findall(r"([AB])\. (\w+)", prompt)
        if all(world[effect] for world in lawful if world[cause.lower()])
    ]


def count(prompt):
    things = ""
    for verb, number in re.findall(r"(\w+) (\d+)", prompt):
        lost = verb in ("loses", "took")
        assert not lost or int(number) <= len(things)
        things = things[int(number) :] if lost else things + "x" * int(number)
    return [str(len(things))]


SOLVERS = {"deductive": deduce, "inductive": induce, "abductive": abduce}
KINDS = [*SOLVERS, "arithmetic"]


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


def spec_of(kind, test, **keys):
    return TaskSpec(puzzles=kind, extract=False, dev=0, test=test, **keys)


def text(item):
    return item.weak[0]["content"]


@pytest.mark.parametrize("kind", KINDS)
def test_every_depth_and_wording_has_one_right_answer_and_each_step_adds_to_the_puzzle(kind):
    solve, lengths = SOLVERS.get(kind, count), []
    for depth in range(1, 6):
        spec = spec_of(kind, 4, depth=depth)
        first = load_task(kind, spec).items
        second = reworded_items(spec, 0, None, [item.id for item in first])
        stated = load_task(kind, spec_of(kind, 4, depth=depth, wording=2)).items
        assert [*map(text, second)] == [*map(text, stated)]
        for one, other in zip(first, second, strict=True):
            assert (one.options, one.texts, one.gold) == (other.options, other.texts, other.gold)
            shared = set(re.findall(r"\w[\w ,]+[.?]", text(one))) & set(
                re.findall(r"\w[\w ,]+[.?]", text(other))
            )
            assert all(sentence.startswith("Answer") for sentence in shared)
        harder = harder_items(spec, 0, 2)
        assert all(solve(text(item)) == [item.gold] for item in (*first, *second, *harder))
        lengths.append([len(text(items[0]).split()) for items in (first, harder)])
        assert lengths[-1][1] > lengths[-1][0]
    assert all(a[1] == pytest.approx(b[0], abs=1) for a, b in pairwise(lengths))


@pytest.mark.parametrize("wording", [1, 2])
@pytest.mark.parametrize("kind", SOLVERS)
def test_counting_words_tells_nothing(kind, wording):
    """Both options' words are as common, and Yes and No puzzles have the same counts of words."""
    for depth in range(1, 7):
        shapes = set()
        for record in generate(kind, "test", 40, 0, [depth], wording):
            cells = record.cells
            words = re.findall(r"\w+", f"{cells['facts']} {cells['question']}".lower())
            counts = Counter(word.removesuffix("s") for word in words)
            shapes.add(tuple(sorted(counts.values())))
            if kind != "deductive":
                a, b = (cells[key].lower().removeprefix("all ").split()[0] for key in "ab")
                assert counts[a.removesuffix("s")] == counts[b.removesuffix("s")]
        assert len(shapes) == 1


@pytest.mark.parametrize("kind", KINDS)
def test_a_world_has_one_split_whatever_the_depths_wording_and_seed(kind):
    homes, met = {}, 0
    for split, (seed, depths) in product(SPLITS, enumerate([[1], [1, 2], [1, 3]])):
        first, second = (generate(kind, split, 300, seed, depths, wording) for wording in (1, 2))
        for record in (*first, *second):
            facts = record.cells["facts"].removesuffix(".").split(". ")
            facts = tuple(re.findall(r"\d+", str(facts)) if kind == "arithmetic" else sorted(facts))
            met += facts in homes
            assert homes.setdefault(facts, split) == split
    assert met or kind == "inductive"  # which has too many worlds to meet one twice


def test_puzzles_of_several_depths_are_reported_by_depth_unless_told_otherwise():
    def depths(**keys):
        items = load_task("p", spec_of("deductive", 20, **keys)).items
        return {(item.categories.get("depth"), text(item).count("Every")) for item in items}

    assert depths() == {("1", 1), ("2", 3)} and depths(depth=[3, 1]) == {("1", 1), ("3", 5)}
    assert depths(depth=2) == {(None, 3)} and depths(by=[]) == {(None, 1), (None, 3)}


def test_a_table_is_reworded_with_the_right_answers_where_its_options_were_shuffled(tmp_path):
    rows = [
        {"q": f"Q{n}? (A) good{n} (B) bad{n}", "again": f"R{n}? (A) good{n} (B) bad{n}", "y": "A"}
        for n in range(30)
    ]
    (path := tmp_path / "t.json").write_text(json.dumps(rows))
    keys = {"file": path, "gold": "y", "options": ["A", "B"], "weak_prompt": "{q}", "dev": 0}
    spec = TaskSpec(**keys, reworded_prompt="{again}")
    test = load_task("t", spec).split("test")
    again = reworded_items(spec, 0, None, [item.id for item in test])
    assert [text(item).replace("R", "Q") for item in again] == [*map(text, test)]
    assert {item.gold for item in again} == {"A", "B"}
    assert all(f"({item.gold}) good" in text(item) for item in again)
    for prompt, why in {"{y}": "gold column", "{q}": "other words", "{z}": "no column"}.items():
        with pytest.raises(UserError, match=why):
            load_task("t", TaskSpec(**keys, reworded_prompt=prompt))


def test_a_seed_fixes_the_puzzles_and_a_limit_keeps_the_first_ones():
    few, more = load("abductive", limit=4), load("abductive", limit=9)
    assert all(few.split(split) == more.split(split)[:4] for split in SPLITS)
    assert load("abductive", limit=4, seed=1).items != few.items


def test_too_many_puzzles_are_refused():
    with pytest.raises(UserError, match="at most 20,000"):
        load_task("p", TaskSpec(puzzles="inductive", train=10**9))
    with pytest.raises(UserError, match=r"only about [34],\d+ different abductive"):
        load_task("p", spec_of("abductive", 10, depth=1, test_budget=5000))


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_fills_the_largest_split_and_starts_as_a_small_one_does(kind):
    spec = TaskSpec(puzzles=kind)
    usual, most = (
        load_task(kind, each) for each in (spec, spec.model_copy(update={"test": MAX_SIZE}))
    )
    worlds = {text(item) if kind == "arithmetic" else item.group for item in most.split("test")}
    assert len(worlds) == MAX_SIZE
    assert most.items[: len(usual.items)] == usual.items
