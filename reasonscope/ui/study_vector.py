"""The second step of a new study: the vector that it judges."""

import re
from collections.abc import Sequence
from typing import Any

import streamlit as st

from reasonscope.errors import UserError
from reasonscope.study import guessing
from reasonscope.study.drafts import numbers
from reasonscope.ui import controls, study_files, widgets
from reasonscope.ui.selection import selected
from reasonscope.ui.study_questions import Keys, Questions, optional_column
from reasonscope.vectors import STEER_FROM, UNSTEERED
from reasonscope.vectors.files import SUFFIXES

_SOURCES = {
    "live": "The vector from Live",
    "pairs": "Extract one from pairs of replies in the table",
    "trained": "Train one on the answers",
    "helpful": "Extract one from a more helpful prompt",
    "file": "Upload one",
}
_ABOUT = {
    "live": "It is judged as it steered in Live.",
    "pairs": "It leads from the activations of one column's replies to those of another's.",
    "trained": "It is fitted by gradient, so that the model prefers the train items' answers.",
    "helpful": "It leads from the prompt's wrong replies to the right ones after a helpful prompt.",
    "file": "It must have been made for the model that you choose below.",
}
_METHODS = {"mean_difference": "Difference of means", "probe": "Linear probe", "pca": "PCA"}
_SCALES = {"own": "The file's own values", "residual": "The residual norm"}
_STARTS = {
    "recorded": "As the file says",
    **dict(zip(STEER_FROM, ("The reply", "The prompt's last token", "The prompt"), strict=True)),
}
_OF_SOURCE = ("file", "layers", "strengths", "scale", "from", "method")
_MOST_LAYERS, _MOST_STRENGTHS = 8, 12


def needs_replies() -> bool:
    """Whether the chosen vector is made from written replies, which the first step must ask for."""
    return selected("judge") == "helpful"


def choose(questions: Questions | None) -> Keys | None:
    """Shows the step. Returns the study's tasks and vector, once both are known."""
    table, keys = (questions.table, questions.keys) if questions else (None, {})
    answer = keys.get("gold") or keys.get("target") or ""
    paired = table and guessing.negative(table, answer)
    source = controls.choose(
        "judge",
        "Vector",
        [each for each in _SOURCES if each != "live" or selected("judge") == "live"],
        default="pairs" if paired else "trained",
        describe=_SOURCES.__getitem__,
        clears=_OF_SOURCE,
    )
    st.caption(_ABOUT[source])
    if source in ("live", "file"):
        name, own = _from_file(source)
        return _study(questions, "vectors", name, own) if questions and own else None
    if not questions:
        return None
    if source == "trained":
        layer, strengths = _placement("0.5, 1, 1.5", "Multiples of the vector as it was trained.")
        own = {"task": _name(questions.name), "layer": layer, "strengths": strengths}
        return _study(questions, "trained", "trained-vector", own)
    own = _pairs(questions, answer) if source == "pairs" else _helpful(questions)
    method = controls.choose("method", "Method", _METHODS, describe=_METHODS.__getitem__, width=300)
    layer, strengths = _placement("-0.4, -0.2, 0.2, 0.4", "Shares of the residual norm.")
    if source == "pairs":
        own |= {"method": method, "layer": layer, "strengths": strengths}
        return _study(questions, "contrasts", "extracted-vector", own)
    return {
        "layer": layer,
        "strengths": strengths,
        "extraction": {"method": method, "samples": 2},  # greedy replies alone give few pairs
        "tasks": {_name(questions.name): keys | own},
    }


def _study(questions: Questions, section: str, name: str, own: Keys) -> Keys:
    task = _name(questions.name)
    # Puzzles bring a helpful prompt, from which a second vector would be extracted.
    keys = questions.keys | ({} if questions.table else {"extract": False})
    return {"tasks": {task: keys}, section: {_name(name, task): own}}


def _name(wanted: str, taken: str = UNSTEERED) -> str:
    return f"{wanted}-2" if wanted in (taken, UNSTEERED) else wanted


def _from_file(source: str) -> tuple[str, Keys | None]:
    if source == "live":
        if held := study_files.find("file", SUFFIXES):
            widgets.points([f"Its name is {held.path.stem}."])
        else:
            raise UserError("Send the vector from Live again, or choose another here.")
    elif not (held := study_files.upload("file", "A vector's file", SUFFIXES)):
        return "", None
    keys: Keys = {"file": held.path}
    left, right = st.columns(2)
    with left:
        hint = "Dev items choose among them. Leave it empty for an ablation, or for a usual range."
        keys["strengths"] = _strengths("", hint)
    if source == "file":
        with right:
            hint = "Where it acts. A file that names its own layers needs none."
            keys["layers"] = _layers("As the file says", hint)
        left, right = st.columns(2)
        scale = _among("scale", "A strength multiplies", _SCALES, left)
        start = _among("from", "Steering starts at", _STARTS, right)
        keys |= {"scale": scale, "steer_from": None if start == "recorded" else start}
    return held.path.stem, keys


def _pairs(questions: Questions, answer: str) -> Keys:
    table, task = questions.table, questions.keys
    if not table:
        raise UserError("Puzzles have no pairs of replies. Upload a table, or train a vector.")
    names = [column.name for column in table.columns if column.in_prompts]
    if len(names) < 2:
        raise UserError("Pairs take two columns whose names are plain words. Rename them.")
    left, right = st.columns(2)
    positive = controls.choose(
        "positive", "Replies to move towards", names, default=answer, within=left
    )
    with right:
        against = guessing.negative(table, positive)
        negative = optional_column("negative", "Replies to move away from", names, against)
    if not negative:
        raise UserError("Choose the column with the replies to move away from.")
    # Only a task lists options, so a pair's prompt goes without the lines that do.
    asked = re.sub(r"\n.*\{(choices|options)\}.*", "", task["weak_prompt"] or "")
    asked = f"{{{task['messages']}}}" if task.get("messages") else asked
    prompt = controls.text("pair-prompt", "Prompt that both replies answer", asked, area=True)
    return {
        "file": task["file"],
        "sheet": task["sheet"],
        "separator": task.get("separator"),
        "prompt": prompt,
        "positive": f"{{{positive}}}",
        "negative": f"{{{negative}}}",
        "tasks": [_name(questions.name)],
    }


def _helpful(questions: Questions) -> Keys:
    if not questions.table:
        return {}
    usual = f"Think carefully, then answer.\n\n{questions.keys['weak_prompt'] or ''}".strip()
    if not (prompt := controls.text("helpful", "Helpful prompt", usual, area=True).strip()):
        raise UserError("Write a helpful prompt, or choose another way to get a vector.")
    return {"strong_prompt": prompt}


def _placement(strengths: str, meaning: str) -> tuple[Any, Any]:
    """Returns the layer or layers, and the strengths, among which dev chooses."""
    left, right = st.columns(2)
    with left:
        tried = _strengths(strengths, f"{meaning} Dev items choose among them.")
    with right:
        layers = _layers("40% of the way up", "Counted from 0. Dev items choose among several.")
    return layers[0] if layers and len(layers) == 1 else layers, tried


def _strengths(default: str, hint: str) -> Sequence[float] | None:
    typed = controls.text("strengths", "Strengths", default, placeholder="Usual", help=hint)
    return numbers(typed, "Strengths", float, _MOST_STRENGTHS)


def _layers(placeholder: str, hint: str) -> Sequence[float] | None:
    typed = controls.text("layers", "Layers", placeholder=placeholder, help=hint)
    return numbers(typed, "Layers", int, _MOST_LAYERS)


def _among(key: str, label: str, words: dict[str, str], within: Any) -> str:
    return controls.choose(key, label, words, describe=words.__getitem__, within=within)
