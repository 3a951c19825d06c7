"""Does each model follow the evidence, or always generalise the same way?"""

from collections.abc import Iterable
from functools import partial

import pandas as pd
import streamlit as st

from reasonscope.evidence import bias
from reasonscope.ui import controls, selection, shell, widgets
from reasonscope.ui.controls import choose
from reasonscope.vectors import UNSTEERED
from reasonscope.views.bias import behaviour, puzzles, steering
from reasonscope.views.exhibit import Exhibit
from reasonscope.views.formats import cell
from reasonscope.views.markup import md

ALL_VECTORS, ALL_MODELS = "All vectors", "All models"
# The selections of the Puzzles view, each of which rests on those before it.
NARROWING = ["model", "arm", "strength", "set", "level", "puzzle"]


def open_puzzles(**values: object) -> None:
    selection.select(**dict.fromkeys(NARROWING) | values, view="Puzzles")


def open_model(row: pd.Series) -> None:
    if row["Model"] in set(arms["name"]):  # a published figure has no answers here
        sets = {behaviour.describe(each): each for each in arms["condition"]}
        open_puzzles(model=row["Model"], set=sets.get(str(row.get("Puzzles"))))


def open_point(point: pd.Series) -> None:
    steered = arms[arms["arm"] == point["Vector"]].iloc[0]
    at = {"arm": point["Vector"], "strength": point["Strength"]} if point["Strength"] else {}
    condition = "h2" if bias.TENDENCY in point else None  # the tendency is measured on Set 1
    open_puzzles(format=steered["format"], model=steered["name"], set=condition, **at)


def fold(key: str, label: str, exhibits: Iterable[Exhibit]) -> None:
    with controls.expander(key, label) as is_open:
        widgets.show_all(exhibits if is_open else ())


def show_evidence() -> None:
    responders = bias.responders(run, format)
    widgets.show(behaviour.sensitivity(responders, format), open_model)
    widgets.points(map(behaviour.sentence, responders))
    exhibits = behaviour.conservation(responders, format)
    if first := next(exhibits, None):
        widgets.show(first)
        fold("tendency", "The tendency to name the parent, and the overlap of H1 and H2", exhibits)


def show_sets() -> None:
    accuracy, *changes, failures = behaviour.sets(bias.responders(run, format), format)
    widgets.show(accuracy, open_model)
    widgets.show_all(changes)
    fold("failures", "Hedges and unusable replies in each set", [failures])


def show_steering() -> None:
    if not (vectors := steering.vectors(run)):
        lacking = "There was no vector to steer with. Mechanism and Overview say why."
        return widgets.notice(run.missing("steer-bias") or lacking)
    options = [ALL_VECTORS, *vectors] if vectors[1:] else vectors
    chosen = choose("steered", "Vector", options, default=steering.strongest(run), width=340)
    for exhibit in steering.curves(run, None if chosen == ALL_VECTORS else chosen):
        widgets.show(exhibit, open_point)


def show_puzzles() -> None:
    row, own = st.container(horizontal=True), arms[arms["format"] == format]

    def after(key: str) -> list[str]:
        return NARROWING[NARROWING.index(key) + 1 :]

    with row:
        names = sorted(set(own["name"]))
        options = [ALL_MODELS, *names] if names[1:] else names
        if (name := choose("model", "Model", options, clears=after("model"))) != ALL_MODELS:
            own = own[own["name"] == name]
        arm = choose("arm", "Steering", [UNSTEERED, *sorted(own["arm"])], clears=after("arm"))
        own, strength = own[own["arm"] == arm], 0.0
        if arm != UNSTEERED:
            tried, signed = sorted(set(own["strength"])), partial(cell, spec="+g")
            strength = choose("strength", "Strength", tried, describe=signed, clears=["level"])
        own, style = own[own["strength"] == strength], {"describe": behaviour.describe}
        sets = own["condition"]
        condition = choose("set", "Set", sets, default="siblings", clears=after("set"), **style)
        numbers = puzzles.levels(run, own[own["condition"] == condition])
        counts = {level: f"{level} ({len(found):,})" for level, found in numbers.items()}
        level = choose("level", "Answered with", counts, describe=counts.get, clears=["puzzle"])
        number = choose("puzzle", "Puzzle", numbers[level]) if numbers[level] else None
    if number is None:
        return widgets.notice("No puzzle of this set was answered so. Choose another answer.")
    puzzle = puzzles.puzzle(run, format, condition, number, arm, strength)
    picture, words = st.columns(2)
    with picture:
        widgets.show(puzzles.tree(puzzle))
    with words:
        widgets.text(puzzle["prompt"], "Prompt")
        asked = {"format": format, "set": condition, "puzzle": number}
        steered = {"vector": arm, "strength": strength} if strength else {}
        selection.link("live", "Send to Live", ":material/bolt:", **asked, **steered)
        for answer in puzzle["answers"]:
            if name in (ALL_MODELS, answer["name"]):
                widgets.text(answer["text"] or f"({answer['finish']})", answer["label"])
                if answer["rules"] and answer["rules"] != [answer["text"].strip()]:
                    st.caption(md("Read as: " + " ".join(answer["rules"])))


run = shell.start(
    "Behaviour", "Does a model follow the evidence, or always generalise the same way?"
)
shell.require(run, "bias_answers", "behaviour")
if not (formats := behaviour.formats(run)):
    widgets.notice(run.missing("behaviour") or "No model has answered the puzzles.")
    st.stop()
st.caption(puzzles.INTRODUCTION)
arms = puzzles.arms(run)
views = {"Evidence": show_evidence, "Sets": show_sets}
views |= {"Steering": show_steering, "Puzzles": show_puzzles}
with st.container(horizontal=True):
    view, format = choose("view", "Show", views, buttons=True), formats[0]
    if formats[1:] or selection.selected("format") not in (None, format):
        style = {"describe": str.capitalize, "buttons": True, "clears": NARROWING}
        format = choose("format", "Format", formats, **style)
views[view]()
