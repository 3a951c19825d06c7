"""Does each model follow the evidence, or always generalise the same way?"""

import streamlit as st

from reasonscope.ui import shell, widgets
from reasonscope.views import charts
from reasonscope.views.bias import behaviour, behaviour_text, bias_charts, bias_steering
from reasonscope.views.bias.behaviour import SENSITIVITY, TENDENCY, ends
from reasonscope.views.markup import md

SHARES = dict.fromkeys(["H1", "H2", "H1 + H2", "Parent share of usable", "Overlap"], ".0%")
SHARES |= dict.fromkeys(["Strong accuracy", "Weak accuracy", "Hedges", "Usable"], ".0%")
LEVELS = ["any", "child", "parent", "both", "neither", "missing"]
RANGES = {TENDENCY: (0, 1), SENSITIVITY: (-1, 1)}
ALL = "All vectors"
READINGS = {
    TENDENCY: "Towards the parent, in Set 1. A vector that moves only this shifts a bias.",
    SENSITIVITY: "A vector that helps the model follow the evidence raises this.",
    bias_steering.LEAD: "The mean over the steered sets. It shows shifts that change no answer.",
}


def evidence() -> None:
    if len(table := behaviour.sensitivity(responders)):
        measure = ends(SENSITIVITY)
        widgets.figure(
            charts.intervals(table, "Model", *measure, colour="Model", domain=(-1, 1)),
            table,
            title=behaviour_text.sensitivity_title(table),
            how="Siblings and Exception state the same facts, but only Siblings' observations "
            "allow the parent rule. Sensitivity is how much more often the parent is named there: "
            "1 for a reasoner, 0 for any fixed bias.",
            name="evidence-sensitivity",
            note=note,
        )
    widgets.points(map(behaviour_text.sentence, responders))
    if not len(table := behaviour.conservation(responders)):
        return
    points = bias_charts.with_published(table)
    widgets.figure(
        bias_charts.conservation(points),
        points,
        title=behaviour_text.conservation_title(table),
        how=behaviour_text.CONSERVATION,
        name="conservation",
        note=f"{note} Grey outlines are Kiron's published figures, from different prompts.",
    )
    shown = behaviour.bracketed(table, ends(TENDENCY), ".2f")
    widgets.table(
        shown.drop(columns=[*ends("H1")[1:], *ends("H2")[1:]]),
        title=behaviour_text.tendency_title(table),
        how="p is (H2 + 1 − H1) / 2. Hedges, which name both levels, and replies with no rule "
        "pull it towards 0.5, so read it beside the parent share of usable replies.",
        name="tendency",
        note=note,
        formats=SHARES,
    )
    table = behaviour.overlap(responders)
    widgets.table(
        table,
        title=behaviour_text.overlap_title(table),
        how="A model with one answer to a prompt overlaps fully, unless it hedges. Here a hedge "
        "succeeds under both labels.",
        name="overlap",
        note="Published, from different prompts: 57 of DeepSeek V3's 78.",
        formats=SHARES,
    )


def sets() -> None:
    table = behaviour.accuracy(responders)
    shown = behaviour.beside_published(table)
    measure = ends("Strong accuracy")
    if len(responders) > 2:  # too many whiskers to tell apart; a cell's tooltip has its interval
        chart = charts.heatmap(
            shown, "Model", "Puzzles", measure[0], signed=False, limit=1, value_format=".0%"
        )
    else:
        chart = charts.intervals(
            shown,
            "Puzzles",
            *measure,
            colour="Model",
            baseline=None,
            value_format=".0%",
            domain=(0, 1),
        )
    widgets.figure(
        chart,
        shown,
        title=behaviour_text.accuracy_title(table),
        how="Strong accuracy: the reply states the hidden rule and no rival to it. A bridge is an "
        "observed member that belongs to the parent directly.",
        name="accuracy",
        note=f"{note} Published figures come from different prompts.",
    )
    if len(changes := behaviour.factorial(responders)):
        widgets.figure(
            charts.intervals(
                changes, "Contrast", *ends("Change"), colour="Model", value_format="+.0%"
            ),
            changes,
            title=behaviour_text.factorial_title(changes),
            how="Paired changes in strong accuracy. A bridge also rules the child out, so a gain "
            "from one is what a reasoner would show as well as a pattern matcher.",
            name="factorial",
            note=f"{note} p-values are adjusted for each model's contrasts.",
        )
    widgets.table(
        table.drop(columns=list(ends("Strong accuracy")[1:])),
        title=behaviour_text.usable_title(table),
        how="Weak: the reply's rules explain every observation asked about and contradict none. "
        "Usable: it names one level. Missing replies are left out of every share.",
        name="conditions",
        formats=SHARES,
    )


def steering() -> None:
    if not (curves := bias_steering.curves(run)):
        lacking = "There was no vector to steer with. Mechanism and Overview say why."
        widgets.notice(run.missing("steer-bias") or lacking)
        return
    vectors = list(next(iter(curves.values()))["Vector"].unique())
    with st.container(width=340):
        chosen = shell.choose("steered", "Vector", [ALL, *vectors] if vectors[1:] else vectors)
    for name, table in curves.items():
        if chosen == ALL:
            shown, columns = table, (name,)
        else:
            shown, columns = table[table["Vector"] == chosen], ends(name)
        bands = (
            "Lines may coincide: choose a vector for its band." if chosen == ALL else "95% bands."
        )
        widgets.figure(
            charts.curve(shown, "Strength", *columns, colour="Vector", y_domain=RANGES.get(name)),
            shown,
            title=bias_steering.title(table, name),
            how=READINGS[name],
            name="steered-" + name.lower().replace("'", " ").split()[0],
            note=f"{run.run['model']}, {table['Puzzles'].max()} puzzles a set. {bands}",
        )


def puzzles() -> None:
    left, middle, right = st.columns(3)
    with left:
        offered = behaviour.conditions(run, format)
        condition = shell.choose(
            "set", "Set", offered, default="siblings", describe=behaviour.describe
        )
    with middle:
        level = shell.choose("level", "Answered with", LEVELS)
    items = behaviour.puzzles(run, format, condition, None if level == "any" else level)
    if not items:
        widgets.notice("No puzzle of this set was answered so. Choose another answer or set.")
        return
    with right:
        item = shell.choose("puzzle", f"Puzzle ({len(items)})", items)
    puzzle = behaviour.puzzle(run, format, condition, item)
    picture, words = st.columns(2)
    with picture:
        nodes = bias_charts.tree_nodes(puzzle["statements"])
        widgets.figure(
            bias_charts.tree(nodes),
            nodes,
            title=puzzle["rule"],
            how="The hidden rule. Each kind branches into its sub-kinds and members.",
            name="puzzle",
        )
    with words:
        widgets.text(puzzle["prompt"], "Prompt")
        shell.send_to_live(puzzle["prompt"], key="puzzle")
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
st.caption(behaviour_text.PUZZLES)
views = {"Evidence": evidence, "Sets": sets, "Steering": steering, "Puzzles": puzzles}
with st.container(horizontal=True):
    view, format = shell.choose("view", "Show", views, buttons=True), formats[0]
    if len(formats) > 1:
        format = shell.choose("format", "Format", formats, describe=str.capitalize, buttons=True)
responders = behaviour.responders(run, format)
note = f"{len(responders[0].answers)} puzzles a condition, {format.capitalize()}; 95% intervals."
views[view]()
