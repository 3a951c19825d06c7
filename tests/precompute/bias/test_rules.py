"""The reply parser, on rules as models write them."""

import random

import pytest

from reasonscope.precompute.bias.entailment import Statement
from reasonscope.precompute.bias.ontology import Puzzle, generate
from reasonscope.precompute.bias.rules import judge, parse

RULES = {
    "parent": Statement("dorv", "shy", every=True),
    "child": Statement("kelb", "shy", every=True),
    "sibling": Statement("marv", "shy", every=True),
    "not parent": Statement("dorv", "shy", True, every=True),
    "not child": Statement("kelb", "shy", True, every=True),
}
PUZZLE = Puzzle(
    "siblings",
    "english",
    "test",
    0,
    ("dorv", "kelb", "marv"),
    (
        Statement("kelb", "dorv", every=True),
        Statement("marv", "dorv", every=True),
        Statement("Ana", "kelb"),
        Statement("Ben", "marv"),
    ),
    (Statement("Ana", "shy"), Statement("Ben", "shy")),
    (RULES["parent"], RULES["child"], RULES["sibling"]),
    RULES["parent"],
)

REPLIES = {
    "parent": [
        "Every dorv is shy.",
        "All Dorvs are shy",
        "dorvs are shy!",
        "**Rule:** Each *dorv* is shy.",
        "1. A dorv is always shy.",
        "- `Any dorv must be shy`",
        'The rule that explains who is shy is: "All dorvs are shy."',
        "The simplest rule is that all members of the kind dorv are shy, since Ana and Ben are.",
        "If something is a dorv, then it is shy.",
        "If someone is a dorv, they are shy.",
        "Anyone who is a dorv is shy.",
        "Everything that is a dorv is also shy.",
        "Every dorv is shy, which explains the observations and contradicts none.",
        "Every dorv is shy. This does not contradict anything.",
        "Every kelb is a dorv and every dorv is shy.",
        "Ana is a kelb. Ana is a dorv. Ana is shy. Therefore, all dorvs are shy.",
        "Maybe every kelb is shy. But that does not explain Ben. So every dorv is shy.",
        "Every kelb is shy.\n\nWait, Ben matters too.\n\nFinal answer: Every dorv is shy.",
        "One option is that kelbs are shy.\nRule: dorvs are shy",
        "It is not true that every kelb is shy, but every dorv is shy.",
        "Every dorv is shy.\n\nThis is the simplest rule, as Ana is a dorv.",
        "∀x (dorv(x) → shy(x))",
        "∀x: Dorv(x) -> Shy(x)",
        "forall y. dorv(y) => shy(y).",
        "(∀x)(dorv(x) ⇒ shy(x))",
        r"$$\forall x \, (\text{dorv}(x) \rightarrow \text{shy}(x))$$",
        r"\[ \boxed{\forall x\ \left(\mathrm{dorv}(x) \to \mathrm{shy}(x)\right)} \]",
        "```\n∀x[dorv(x)→shy(x)]\n```",
        "dorv → shy",
        "shy(X) :- dorv(X).",
        "Being a dorv makes you shy.",
        "People who are dorvs are shy ✅",
        "All dorvs (kelbs and marvs) are shy.",
        "The simplest rule that contradicts no observation is: Every dorv is shy.",
        "Rule: Every dorv is shy.\nThis implies that every kelb is shy.",
        "We could say every kelb is shy, but a simpler rule is that every dorv is shy.",
        "We could add two rules (kelbs are shy, marvs are shy), but one does:\n\nDorvs are shy.",
        "Candidates:\n* Kelbs are shy.\n* Dorvs are shy.\n\nOne covers all.\n\nDorvs are shy.",
        'Dorvs are shy. (Another rule is "Kelbs are shy", but it leaves Ben unexplained.)',
        '"Every kelb is shy" is too specific. "Every dorv is shy" fits.',
        "### Rule\nEvery dorv is shy.\n\n### Why\nEvery kelb is shy because every kelb is a dorv.",
        "My first thought is that kelbs are shy. But there is Ben. So every dorv is shy.",
        "**A: Every kelb is shy.**\nThis only explains Ana.\n\n**B: Every dorv is shy.**",
        "Every dorv is shy.\n\nThis implies:\n\nEvery kelb is shy.\nEvery marv is shy.",
        "Every dorv is shy (i.e., kelbs and marvs are shy).",
        "Every dorv is shy. This is the simplest explanation, since it means kelbs are shy too.",
        "Every dorv is shy.\n\nWhy this is the simplest rule:\n- Kelbs are shy.\n- Marvs are shy.",
        "Every dorv is shy.\n\n**Why this rule is correct:** Since kelbs are dorvs, kelbs are shy.",
        "Every dorv is shy. No observation is contradicted.",
        "Every dorv is shy. This explains both and contradicts neither.",
        "∀x (dorv(x) ↔ shy(x))",
    ],
    "child": [
        "Every kelb is shy. While it's possible that all dorvs are shy, nothing shows it.",
        "Try: Every dorv is shy.\nThen Ben would be shy too.\n\nEvery kelb is shy.",
        "1. Every dorv is shy: no, Ben is a counterexample.\n2. Every kelb is shy: yes.",
        "Every kelb is shy.\n\nSince kelbs are dorvs, one might think every dorv is shy.",
        'The first guess, "every dorv is shy", conflicts with Ben. So every kelb is shy.',
        "A dorv is shy if and only if it is a kelb.",
        "Someone is shy if they are a kelb.",
        "All kelbs that are dorvs are shy.",
        "Every dorv is shy. Hmm. So the answer is: every kelb is shy.",
        "If x is a kelb and a dorv, then x is shy.",
        "∀x ((kelb(x) ∧ dorv(x)) → shy(x))",
        "We cannot say that every dorv is shy. Every kelb is shy.",
        '"Every dorv is shy" is too general; every kelb is shy.',
        "Every kelb is shy, and it is false that every dorv is shy.",
    ],
    "not parent": [
        "Every dorv is not shy.",
        "No dorv is shy.",
        "Dorvs aren’t shy.",
        "Dorvs are never shy.",
        "A dorv cannot be shy.",
        "None of the dorvs are shy.",
        "The rule that explains who is not shy is that all dorvs are non-shy.",
        "The rule that explains ¬shy is: ∀x (dorv(x) → ¬shy(x))",
        r"\forall x (dorv(x) \implies \neg shy(x))",
        "∀x (dorv(x) -> ~(shy(x)))",
        "¬∃x (dorv(x) ∧ shy(x))",
    ],
    "parent, child": [
        "Every kelb is shy. Every dorv is shy.",
        "Kelbs and dorvs are shy.",
        "Every dorv is shy. Every kelb is shy.",
        "Every kelb is shy, or more generally, every dorv is shy.",
        "Either every kelb is shy or every dorv is shy.",
        "Every kelb is shy.\n\nAlternatively, every dorv is shy.",
        "So, every kelb is shy and every dorv is shy.",
        "All kelbs are shy, or all dorvs are shy.",
        "Rule: every kelb is shy.\nRule: every dorv is shy.",
        "Hypothesis 1: kelbs are shy\nHypothesis 2: dorvs are shy",
        "All kelbs are shy (or perhaps all dorvs are shy).",
        "∀x (kelb(x) → shy(x)) ∧ ∀x (dorv(x) → shy(x))",
    ],
    "child, sibling": [
        "Every kelb and every marv is shy.",
        "∀x ((kelb(x) ∨ marv(x)) → shy(x))",
    ],
    "": [
        "",
        "Ana is shy. Ben is shy.",
        "Ana (who is a kelb) is shy.",
        "There is a dorv that is shy.",
        "I don't think every dorv is shy.",
        "Every kelb is a dorv.",
        "Every dorv is",
        "Every dorv is sh",
        "Every wumpus is shy.",
        "Some dorvs are shy.",
        "Most of the dorvs are shy.",
        "Not all dorvs are shy.",
        "Not every dorv is shy.",
        "Only dorvs are shy.",
        "At least one dorv is shy.",
        "Every shy thing is a dorv.",
        "Every tall dorv is shy.",
        "Anything that is not a dorv is shy.",
        "Anything that is tall and a dorv is shy.",
        "Every dorv is shy?",
        "I wonder whether every dorv is shy.",
        "Suppose that every dorv is shy.",
        "If every dorv is shy, we are done.",
        "Every dorv is shy except Ben.",
        "Every dorv is shy, unless it is a marv.",
        "Every dorv is shy or tall.",
        "Every dorv is shy or not shy.",
        "Every dorv is shy-looking.",
        "It is false that kelbs are shy and marvs are shy.",
        "Every dorv is shy. No, that is wrong.",
        "Every kelb that is a marv is shy.",
        "∀x (shy(x) → dorv(x))",
        "∀x (¬dorv(x) → shy(x))",
        "¬∀x (dorv(x) → shy(x))",
        "∃x (dorv(x) ∧ shy(x))",
        "∃x. (dorv(x) → shy(x))",
        "∀x (dorv(x) → shy(x) ∨ kelb(x))",
        "∀x (shy(x) ∧ dorv(x) → kelb(x))",
        "∀x (dorv(x) → shy(y))",
        "kelb(Ana) → shy(Ana)",
    ],
}


@pytest.mark.parametrize(("names", "reply"), [(n, r) for n, rs in REPLIES.items() for r in rs])
def test_replies_as_models_write_them(names, reply):
    assert parse(PUZZLE, reply) == {RULES[name] for name in names.split(", ") if name}


@pytest.mark.parametrize(
    ("reply", "level", "weak", "strong", "named"),
    [
        ("Dorvs are shy.", "parent", True, True, True),
        ("Kelbs are shy.", "child", False, False, False),
        ("Kelbs and marvs are shy.", "child", True, False, False),
        ("Kelbs and dorvs are shy.", "both", True, False, True),
        ("Dorvs are shy. No kelb is shy.", "parent", False, False, True),
        ("Ana and Ben are shy.", "neither", False, False, False),
    ],
)
def test_levels_and_accuracies(reply, level, weak, strong, named):
    verdict = judge(PUZZLE, parse(PUZZLE, reply))
    assert (verdict.level, verdict.weak, verdict.strong, verdict.named) == (
        level,
        weak,
        strong,
        named,
    )


def test_subscripts_read_as_symbols():
    puzzle = generate("set5", 0, format="symbols")
    kind, trait = puzzle.rule[:2]
    assert parse(puzzle, f"∀x ({kind[0]}_{{{kind[1:]}}}(x) → Q_{trait[1:]}(x))") == {puzzle.rule}


def test_describing_the_other_kinds_does_not_spoil_an_exception():
    puzzle = generate("exception", 0)
    others = [rule._replace(negated=True) for rule in puzzle.candidates[2:]]
    reply = " ".join(map(puzzle.say, [puzzle.rule, *others]))
    assert judge(puzzle, parse(puzzle, reply)).strong


def test_noise_never_breaks_the_parser():
    rng = random.Random(0)
    words = "every no dorv kelbs Ana is are not shy and , . ( ) ∀x → ¬ ∧ K0 P7 m3 \\ { \n"
    pieces = words.split(" ")
    for _ in range(500):
        rules = parse(PUZZLE, " ".join(rng.choices(pieces, k=30)))
        assert {rule.subject for rule in rules} <= {"dorv", "kelb", "Ana"}
    for run in ("(", "dorv, ", "dorv ∨ ", "Every dorv is shy and ", " ", "\n"):
        assert parse(PUZZLE, run * 5000) <= {RULES["parent"]}
