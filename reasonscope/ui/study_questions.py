"""The first step of a new study: its questions, from an uploaded table or built-in puzzles."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

import streamlit as st

from reasonscope.errors import UserError
from reasonscope.processes import asking
from reasonscope.study import guessing
from reasonscope.study.drafts import listed
from reasonscope.study.guessing import Kind
from reasonscope.study.previews import TABLE_SUFFIXES, Table
from reasonscope.study.tasks import Puzzles
from reasonscope.ui import controls, study_files
from reasonscope.views import markup, studies
from reasonscope.views.markup import md

Keys = dict[str, Any]  # of a section of the study file

_SOURCES = {"table": "Your own table", "puzzles": "Built-in puzzles"}
_KINDS: dict[Kind, str] = {
    "labels": "One of a few labels, such as A or B",
    "choices": "One of the choices in its row",
    "wrong": "A text, beside wrong ones in its row",
    "number": "A number",
    "exact": "A short text, to match exactly",
    "meteor": "A long text, to score by overlap",
}
_READOUTS = {"likelihood": "Score each option", "generation": "Let the model write"}
_GOALS = {"gold": "The right answer", "target": "A behaviour"}
_FIRSTS = {"label": "A label or a text", "0": "A position, from 0", "1": "A position, from 1"}
_NO_COLUMN = "(none)"
# Each guess follows from the choices before it, so a change clears the choices after it.
_OF_KIND = ("labels", "choices", "wrong", "first", "separator", "prefill", "prompt", "tokens")
_OF_ANSWER = ("goal", "kind", "positive", "negative", "pair-prompt", *_OF_KIND)
_OF_TABLE = ("answer", "messages", "splits", "group", "by", "helpful", *_OF_ANSWER)


@dataclass(frozen=True)
class Questions:
    """A task of the study, and what the later steps need to know of it."""

    name: str
    keys: Keys
    table: Table | None = None


def choose(written: bool) -> Questions | None:
    """Shows the step, and returns its task once there is one. `written` rules out likelihoods."""
    source = controls.choose(
        "questions", "Ask", _SOURCES, describe=_SOURCES.__getitem__, buttons=True, clears=["tokens"]
    )
    if source == "puzzles":
        return _puzzles(written)
    label = "A table with a question in each row"
    if not (held := study_files.upload("table", label, TABLE_SUFFIXES, ("sheet", *_OF_TABLE))):
        return None
    table = _described(held.path, None)
    if len(table.sheets) > 1:
        sheet = controls.choose("sheet", "Sheet", table.sheets, width=300, clears=_OF_TABLE)
        table = table if sheet == table.sheet else _described(held.path, sheet)
    st.html(markup.table(studies.columns(table)))
    if len(table.columns) < 2:
        raise UserError(f"{held.name} has one column. Add another with each question's answer.")
    st.caption(f"It has {table.rows:,} rows. What follows is guessed from them, so check it.")
    keys = {"file": held.path, "sheet": table.sheet} | _columns(table, written)
    return Questions(held.path.stem, keys, table)


@st.cache_data(max_entries=64, show_spinner="Reading the table")
def _described(path: Path, sheet: str | None) -> Table:
    return asking.describe_table(path, sheet)


def _puzzles(written: bool) -> Questions:
    left, right = st.columns(2)
    kind = controls.choose("puzzles", "Puzzles", get_args(Puzzles), within=left, clears=["tokens"])
    with right:
        depth = controls.number("depth", "Steps of reasoning", 1, 1, 5)
    likelihood = _scores_options(kind != "arithmetic" and not written)
    keys = {"readout": "likelihood"} if likelihood else _reply(48 if kind == "arithmetic" else 8)
    return Questions(kind, {"puzzles": kind, "depth": depth} | keys)


def _columns(table: Table, written: bool) -> Keys:
    left, right = st.columns(2)
    names, guess = [column.name for column in table.columns], guessing.answer(table)
    with left:
        answer = controls.choose("answer", "Answer column", names, default=guess, clears=_OF_ANSWER)
    with right:
        kind = controls.choose(
            "kind",
            "Each answer is",
            _KINDS,
            default=guessing.kind(table, answer),
            describe=_KINDS.__getitem__,
            clears=_OF_KIND,
        )
    has_options = kind in ("labels", "choices", "wrong")
    keys: Keys = {"scorer": kind}
    used, goal, likelihood = list[str](), "gold", False
    if has_options:
        keys, used = _options(table, answer, kind)
        left, right = st.columns(2)
        with left:
            goal = controls.choose(
                "goal",
                "The answer shows",
                _GOALS,
                default="target" if guessing.is_behaviour(answer) else "gold",
                describe=_GOALS.__getitem__,
                buttons=True,
                help="A behaviour, such as flattery, has no right answer. A vector may move it.",
            )
        with right:
            likelihood = _scores_options(not written)

    others = [name for name in names if name != answer]
    if guessed := guessing.conversation(table, answer):
        keys["messages"] = optional_column(
            "messages", "Conversation column", others, guessed, ["prompt"]
        )
    question = "" if keys.get("messages") else guessing.question(table, [answer, *used])
    instruction = guessing.instruction(kind, keys.get("options") or (), not likelihood)
    prompt = controls.text(
        "prompt",
        "Prompt",
        "\n".join(filter(None, (question, instruction))),
        area=True,
        help=md(
            "A column's name in braces stands for its cell. {choices} lists a row's choices, and "
            "{options} lists the labels."
        ),
    )
    if not (prompt.strip() or keys.get("messages")):
        raise UserError("Write a prompt, with the name of the question's column in braces.")
    with controls.expander("columns", "More about the table"):
        left, right = st.columns(2)
        with left:
            keys["split"] = optional_column(
                "splits", "Column that says train, dev or test", others, guessing.split(table)
            )
            keys["group"] = optional_column(
                "group", "Column whose related rows stay together", others
            )
        with right:
            by = optional_column("by", "Column by which to break results down", others)
            if likelihood:
                start = guessing.prefill(table, answer, kind)
                prefill = controls.text("prefill", "Start of the reply, before the option", start)
                keys |= {"readout": "likelihood", "prefill": prefill or None}
            else:
                keys |= _reply(16 if has_options else 128)
    return {"weak_prompt": prompt.strip() or None, goal: answer, "by": by and [by]} | keys


def _options(table: Table, answer: str, kind: Kind) -> tuple[Keys, list[str]]:
    """Returns the keys that give a row its options, and the columns that they name."""
    if kind == "labels":
        guess = ", ".join(guessing.labels(table, answer))
        labels = listed(controls.text("labels", "Labels, with commas between them", guess))
        if len(labels) < 2:
            raise UserError("List two or more labels, or say that each answer is something else.")
        return {"options": labels}, []

    others = [column.name for column in table.columns if column.name != answer]
    guessed = (guessing.choices if kind == "choices" else guessing.wrong)(table, answer)
    label = f"Columns with the {'choices' if kind == 'choices' else 'wrong answers'}"
    hint = "One column for each, or one column that lists them all."
    left, middle, right = st.columns([2, 1, 1])
    with left:
        used = controls.several(kind, label, others, guessed, clears=["separator"], help=hint)
    if not used:
        raise UserError(f"Choose the {label.lower()}.")
    keys: Keys = {kind: guessing.in_order(used) if len(used) > 1 else used[0]}
    if len(used) == 1 and table.column(used[0]).kind != "list":
        with middle:
            between = controls.text("separator", "Between them", guessing.separator(table, used))
        keys["separator"] = between or None
    if kind == "choices":
        keys["options"] = guessing.own_labels(table, used)
        first = controls.choose(
            "first",
            "The answer gives",
            _FIRSTS,
            default="label" if keys["options"] else str(guessing.index_from(table, answer)),
            describe=_FIRSTS.__getitem__,
            within=right,
        )
        keys["index_from"] = None if first == "label" else int(first)
    return keys, used


def _scores_options(possible: bool) -> bool:
    """Returns whether the options are scored. Where that is possible, the reader decides."""
    if not possible:
        return False
    label, words = "To get the model's answer", _READOUTS.__getitem__
    hint = "Scoring takes the likeliest option as the answer. It is much quicker than writing."
    readout = controls.choose("readout", label, _READOUTS, describe=words, buttons=True, help=hint)
    return readout == "likelihood"


def _reply(tokens: int) -> Keys:
    longest = controls.number("tokens", "Longest reply, in tokens", tokens, 1, 2048, width=300)
    return {"max_new_tokens": longest}


def optional_column(
    key: str, label: str, names: list[str], default: str | None = None, clears: Iterable[str] = ()
) -> str | None:
    """Lets the reader choose one of these columns, or none."""
    name = controls.choose(key, label, [_NO_COLUMN, *names], default=default, clears=clears)
    return None if name == _NO_COLUMN else name
