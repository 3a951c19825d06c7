"""An item's options under another item's question."""

import json

import pytest

from reasonscope.precompute.tasks.load import load_task
from reasonscope.study.tasks import TaskSpec

ROWS = [
    {"q": f"Is it pear{n} or fig{n}?", "texts": [f"pear{n}", f"fig{n}"], "right": f"pear{n}"}
    | {"inline": f"Is it pear{n} or fig{n}? (A) pear{n} (B) fig{n}", "letter": "A"}
    for n in range(10)
]


def items_of(tmp_path, **keys):
    (tmp_path / "rows.json").write_text(json.dumps(ROWS))
    return load_task("t", TaskSpec(file=tmp_path / "rows.json", **keys)).split("test")


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        (
            {"weak_prompt": "{q}\n{choices}\nA letter:", "choices": "texts", "gold": "right"},
            "Is it pear{other} or fig{other}?\nA. pear{own}\nB. fig{own}\nA letter:",
        ),
        (
            {"weak_prompt": "{q} Say {options}.", "options": "texts", "gold": "right"},
            "Is it pear{other} or fig{other}? Say pear{own} or fig{own}.",
        ),
        (
            {"weak_prompt": "{choices}\n{q}", "choices": "texts", "gold": "right"},
            "A. pear{own}\nB. fig{own}\nIs it pear{other} or fig{other}?",
        ),
        (
            {"weak_prompt": "{inline}", "options": ("A", "B"), "gold": "letter"},
            "Is it pear{other} or fig{other}? (A) pear{own} (B) fig{own}",
        ),
    ],
)
def test_the_options_stay_and_the_question_changes(tmp_path, keys, expected):
    for item in items_of(tmp_path, **keys):
        own = int(item.id) - 1
        others = {expected.format(own=own, other=n) for n in range(10) if n != own}
        assert item.crossed[-1]["content"] in others


@pytest.mark.parametrize(
    "keys",
    [
        {"weak_prompt": "{q} Say {options}.", "options": ("A", "B"), "gold": "letter"},
        {"weak_prompt": "Which is a fruit?\n{choices}", "choices": "texts", "gold": "right"},
        {"weak_prompt": "{q}\n{choices}", "choices": "texts", "target": "right"},
    ],
    ids=["the same options", "the same question", "a behaviour"],
)
def test_where_crossing_would_keep_the_question_or_tell_nothing_there_is_none(tmp_path, keys):
    assert not any(item.crossed for item in items_of(tmp_path, **keys))


def test_more_puzzles_leave_the_earlier_ones_as_they_were():
    few, many = (
        load_task("t", TaskSpec(puzzles="abductive", extract=False, test=n)).split("test")
        for n in (20, 40)
    )
    assert few == many[:20] and all(item.crossed for item in few)
