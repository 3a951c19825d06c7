"""Does each model follow the evidence, or always generalise the same way?"""

import streamlit as st

from reasonscope.evidence import bias
from reasonscope.ui import selection, shell, widgets
from reasonscope.ui.controls import choose
from reasonscope.views.bias import behaviour, puzzles, steering
from reasonscope.views.markup import md

LEVELS = ["any", "child", "parent", "both", "neither", "missing"]
ALL = "All vectors"


def show_evidence() -> None:
    responders = bias.responders(run, format)
    widgets.show(behaviour.sensitivity(responders, format))
    widgets.points(map(behaviour.sentence, responders))
    widgets.show_all(behaviour.conservation(responders, format))


def show_sets() -> None:
    widgets.show_all(behaviour.sets(bias.responders(run, format), format))


def show_steering() -> None:
    if not (vectors := steering.vectors(run)):
        lacking = "There was no vector to steer with. Mechanism and Overview say why."
        return widgets.notice(run.missing("steer-bias") or lacking)
    chosen = choose("steered", "Vector", [ALL, *vectors] if vectors[1:] else vectors, width=340)
    widgets.show_all(steering.curves(run, None if chosen == ALL else chosen))


def show_puzzles() -> None:
    left, middle, right = st.columns(3)
    sets, describe = puzzles.conditions(run, format), behaviour.describe
    condition = choose("set", "Set", sets, default="siblings", describe=describe, within=left)
    level = choose("level", "Answered with", LEVELS, within=middle)
    if not (numbers := puzzles.numbers(run, format, condition, None if level == "any" else level)):
        return widgets.notice(
            "No puzzle of this set was answered so. Choose another answer or set."
        )
    number = choose("puzzle", f"Puzzle ({len(numbers)})", numbers, within=right)
    puzzle = puzzles.puzzle(run, format, condition, number)
    picture, words = st.columns(2)
    with picture:
        widgets.show(puzzles.tree(puzzle))
    with words:
        widgets.text(puzzle["prompt"], "Prompt")
        asked = {"format": format, "set": condition, "puzzle": number}
        selection.link("live", "Send to Live", ":material/bolt:", **asked)
        for answer in puzzle["answers"]:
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
views = {"Evidence": show_evidence, "Sets": show_sets}
views |= {"Steering": show_steering, "Puzzles": show_puzzles}
with st.container(horizontal=True):
    view, format = choose("view", "Show", views, buttons=True), formats[0]
    if len(formats) > 1:
        format = choose("format", "Format", formats, describe=str.capitalize, buttons=True)
views[view]()
