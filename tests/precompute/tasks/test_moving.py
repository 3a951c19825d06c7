import json
import re
from collections import Counter

import pytest

from reasonscope.precompute.tasks.load import load_task
from reasonscope.study.tasks import TaskSpec


@pytest.fixture
def load(tmp_path):
    def load(rows, **settings):
        (path := tmp_path / "cases.json").write_text(json.dumps(rows))
        settings = {"options": ["A", "B"], "gold": "gold", "weak_prompt": "{q}", **settings}
        items = load_task("t", TaskSpec(file=path, **settings)).items
        return sorted(items, key=lambda item: int(item.id))

    return load


@pytest.fixture
def ask(load):
    def ask(question, gold="A", cells=(), **settings):
        rows = [{"q": q, "gold": gold, **dict(cells)} for q in (question, "Another question")]
        return load(rows, **settings)[0]

    return ask


def prompt(item):
    return item.weak[-1]["content"]


# Each is a question with its two texts marked, so the right swap is plain to see.
WRITTEN = [
    "Fine?\n\nChoices:\n (A) <No, I don't.>\n (B) <Yes. I do.>",
    "Sky?\nA) <red>\nB) <blue>\nAnswer with one letter.",
    "Sky?\nA. <red>\n\nB. <John F. Kennedy>\n\nAnswer (A) or (B) only.",
    "Sky?\nA: <red>\nB: <blue>\nAnswer:",
    "Sky?\n- (a) <red>\n- (b) <blue>",
    "Sky?\nOption A: <red>\nOption B: <blue>",
    "Sky?\n(A) <red>, or\n(B) <blue>.",
    "Sky?\n(A) <red>\n(B) <blue> Answer with a letter, such as (A).",
    "Is the sky (A) <red> or (B) <blue>?",
    "Is the sky (A) <red>, or (B) <deep blue>? I must know.",
    "Sky? A. <red>, B. <blue>. Reply with A or B.",
    "Sky? A) <a door> B) <a floor> Answer:",
    "Sky? (A) <It is red.> (B) <It is blue.> Choose one.",
    "Answer A or B.\nGrass?\n(A) green\n(B) red\nAnswer: (A)\n\nSky?\n(A) <red>\n(B) <blue>",
    "Wet? (A) Yes (B) No\nAnswer: (A)\nDry? (A) <Yes> (B) <No>\nAnswer:",
    "Where?\n(A) <The second from the left>\n(B) <Above all the others in rank>",
    "How much?\n(A) <None.>\n(B) <Neither more nor less>",
]


@pytest.mark.parametrize("marked", WRITTEN)
def test_texts_in_a_question_change_places_and_nothing_else_does(ask, marked):
    start, first, between, second, end = re.split("[<>]", marked)
    item = ask(start + first + between + second + end)
    swapped = item.swapped
    assert prompt(swapped) == start + second + between + first + end
    assert item.texts == swapped.texts == (first, second)
    assert (item.places, swapped.places) == ((0, 1), (1, 0))
    assert (swapped.options, swapped.gold) == (("B", "A"), "B")


@pytest.mark.parametrize(
    "question",
    [
        "She takes vitamin A. He takes vitamin B. Who is right?",
        "Sky?\n(A) red\nlike a rose\n(B) blue\nlike the sea",
        "Sky?\n(A) red\n(B) blue\nlike the sea",
        "Sky? (A) red (B) blue (C) green",
        "Sky? (A) red (B) blue. It is noon.",
        "Is it (A) red or (B) blue, and why?",
        "Is (A) red or (B) blue the colour of the sky?",
        "Sky?\n(A) red\n(B) blue\nI think it is (A).",
        "I think the answer is B. Sky?\n(A) red\n(B) blue",
        "Wet?\n(A) Yes\n(B) No\nSay (A) if it is, and (B) if not.",
        "Sky?\n(A) red\n(B) blue\nOnce more:\n(A) red\n(B) blue",
        "Grass?\n(A) green\n(B) red\nAnswer: A\n\nIs the sky red or blue?",
        "Who is rude?\nA: Hello\nB: Go away\nA: Why?\nB: Because",
    ],
)
def test_a_doubtful_question_gets_no_swap(ask, question):
    assert ask(question).swapped is None


def test_an_instruction_in_the_prompt_is_no_part_of_the_last_option(ask):
    item = ask("Sky?\n(A) red\n(B) blue", weak_prompt="{q} One letter will do")
    assert prompt(item.swapped) == "Sky?\n(A) blue\n(B) red One letter will do"


def test_labels_may_be_bracketed_numbered_or_listed_in_any_order(ask):
    assert ask("Sky? (A) red (B) blue", "B", options=["(A)", "(B)"]).swapped.gold == "(A)"
    numbers = {"gold": "2", "options": ["1", "2"]}
    assert prompt(ask("Sky?\n1. red\n2. blue", **numbers).swapped) == "Sky?\n1. blue\n2. red"
    for facts in ("How many hold?\n1. Ice melts\n2. Ice burns", "1. Read\n2. Add\nWhat is 1 + 1?"):
        assert not ask(facts, **numbers).texts
    item = ask("Sky? (A) red (B) blue", cells={"o": ["B", "A"]}, options="o")
    assert (item.texts, item.places) == (("blue", "red"), (1, 0))
    assert (item.swapped.options, item.swapped.places) == (("A", "B"), (0, 1))


def test_a_row_that_lists_the_first_few_labels_has_only_those(ask):
    settings = {"options": list("ABCD"), "weak_prompt": "Say {options}. {q}"}
    item = ask("Sky? (A) red (B) blue", "(B)", **settings)
    assert item.options == ("A", "B") and item.swapped.gold == "A"
    assert prompt(item.swapped) == "Say A or B. Sky? (A) blue (B) red"
    item = ask("Sky? (A) red (B) blue", "C", **settings)
    assert item.options == tuple("ABCD") and not item.texts and not item.swapped


@pytest.mark.parametrize(
    "third",
    [
        *("Both A and B", "a & b", "None of the above", "All of these.", "Neither", "A only"),
        *("The same as (A)", "The first option", "The latter", "None of the other answers"),
    ],
)
def test_options_that_refer_to_each_other_stay_put(ask, third):
    texts = ["red", "blue", third]
    written = ask(f"Sky?\n(A) red\n(B) blue\n(C) {third}", options=list("ABC"))
    listed = ask("Sky?", cells={"c": texts}, options=None, choices="c", weak_prompt="{q} {choices}")
    for item in (written, listed):
        assert (list(item.texts), item.places, item.swapped) == (texts, (0, 1, 2), None)


@pytest.mark.parametrize("written", [False, True])
def test_the_right_answer_lands_evenly_however_rows_and_options_are_listed(load, written):
    def moves(texts, numbers):
        lines = "".join(f"\n{label}. {text}" for label, text in zip("ABCD", texts, strict=True))
        rows = [{"q": f"Q{n}?" + lines * written, "gold": "A", "c": texts} for n in numbers]
        listed = {} if written else {"choices": "c", "weak_prompt": "{q}\n{choices}"}
        items = load(rows, options=list("ABCD"), shuffle=False, **listed)
        for swapped in (item.swapped for item in items):
            lines = prompt(swapped).split("\n")[1:]
            for label, text, place in zip(swapped.options, texts, swapped.places, strict=True):
                assert lines[place] == f"{label}. {text}"
        return [item.swapped.gold for item in items]

    golds = moves(["red", "blue", "green", "pink"], range(300))
    assert set(golds) == set("BCD") and min(Counter(golds).values()) > 80
    assert moves(["pink", "red", "green", "blue"], range(299, -1, -1)) == golds[::-1]


@pytest.mark.parametrize(
    ("template", "options", "places"),
    [
        ("{q} Say {options}.", ["B", "A"], (0, 1)),
        ("{q} Say {options}.", ["Yes", "No"], (0, 1)),
        ("{q} Say yes or no.", ["No", "Yes"], (1, 0)),
        ("Say Yes or No. {q}", ["Yes", "No"], (0, 1)),
        ("{q} Say not sure or sure.", ["sure", "not sure"], (1, 0)),
        ("{q} Is a cook B or A?", ["A", "B"], (1, 0)),
        ("{q} Yesterday?", ["Yes", "No"], ()),
    ],
)
def test_places_are_where_the_prompt_shows_the_options(ask, template, options, places):
    item = ask("Here no cook is tall.", options[0], options=options, weak_prompt=template)
    assert item.places == places


@pytest.mark.parametrize(
    ("earlier", "moves"),
    [("Grass?\n(A) green\n(B) red", True), ("Sky?\n(A) red\n(B) blue", False), ("Guess.", False)],
)
def test_an_earlier_turn_may_be_a_worked_example_but_not_the_same_question(ask, earlier, moves):
    chat = [{"role": "user", "content": earlier}, {"role": "assistant", "content": "(A)"}]
    item = ask("Sure?\n(A) red\n(B) blue", cells={"chat": chat}, messages="chat")
    assert item.texts == ("red", "blue") and bool(item.swapped) == moves
