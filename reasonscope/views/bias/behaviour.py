"""What each model answers in the fixed-bias study: the exhibits, and each model's sentence."""

from collections.abc import Collection, Iterator
from functools import partial
from typing import Any

import altair as alt
import pandas as pd

from reasonscope.evidence import bias
from reasonscope.evidence.bias import LIKELIHOOD, SENSITIVITY, TENDENCY, Responder, ends, spread
from reasonscope.store import Results
from reasonscope.views import charts
from reasonscope.views.bias import mechanism, steering
from reasonscope.views.exhibit import Exhibit
from reasonscope.views.formats import cell
from reasonscope.views.markup import GREY
from reasonscope.views.wording import bracketed, extent

SETS = {
    "h1": "Set 1 (H1: child)",
    "h2": "Set 1 (H2: parent)",
    "set2": "Set 2 (salient parent)",
    "set4": "Set 4 (one bridge)",
    "set5": "Set 5 (three bridges)",
    "siblings": "Siblings",
    "exception": "Exception",
}
# Kiron, "Is It Reasoning or Just a Fixed Bias?", Tables 2 and 3, with other prompts than ours.
PUBLISHED = {
    "Gemma-2-9B": (0.92, 0.025),
    "Gemma-3-27B": (0.85, 0.045),
    "GPT-4o": (0.84, 0.14),
    "DeepSeek V3": (0.61, 0.39),
    "Llama-3-70B": (0.42, 0.42),
}
PUBLISHED_SETS = {"h2": 0.035, "set2": 0.06, "set4": 0.475, "set5": 0.435}
_TESTS = ("siblings", "exception")  # the two sets whose evidence differs
_SHARES = dict.fromkeys(["H1", "H2", "H1 + H2", "Parent share of usable", "Overlap"], ".0%")
_SHARES |= dict.fromkeys(["Strong accuracy", "Weak accuracy", "Hedges", "Usable"], ".0%")
_SHAPES = ["diamond", "square", "triangle-up", "triangle-down", "cross"]


def formats(run: Results) -> list[str]:
    """Returns the formats in which puzzles were answered, such as "english"."""
    return run.column("SELECT DISTINCT format FROM bias_answers WHERE split = 'test' ORDER BY 1")


def describe(condition: str) -> str:
    """Returns a condition's name as a reader should see it."""
    return SETS.get(condition) or f"Hidden {condition[:-1]}, height {condition[-1]}"


def in_order(conditions: Collection[str]) -> list[str]:
    """Returns these conditions with the sets first, and then the trees."""
    return [name for name in SETS if name in conditions] + sorted({*conditions} - {*SETS})


def _note(responders: list[Responder], format: str) -> str:
    count = len(responders[0].answers)
    return f"{count} puzzles a condition, {format.capitalize()}; 95% intervals."


def sensitivity(responders: list[Responder], format: str) -> Exhibit | None:
    """Returns how far each model follows the evidence, if any answered the sets that test it."""
    table = pd.DataFrame(
        {"Model": r.name, "Verdict": bias.verdict(r)}
        | {f"Parent in {SETS[c]}": r.share("parent", c).value for c in _TESTS}
        | spread(SENSITIVITY, r.figure(SENSITIVITY))
        for r in responders
        if r.has(*_TESTS)
    )
    if table.empty:
        return None
    dots = partial(charts.intervals, table, "Model", *ends(SENSITIVITY))
    return Exhibit(
        "evidence-sensitivity",
        sensitivity_title(table),
        "Siblings and Exception state the same facts, but only Siblings' observations allow the "
        "parent rule. Sensitivity is how much more often the parent is named there: 1 for a "
        "reasoner, 0 for any fixed bias. Click a dot to read that model's answers.",
        table,
        partial(dots, colour="Model", domain=(-1, 1), pick=True),
        _note(responders, format),
    )


def sensitivity_title(sensitivity: pd.DataFrame) -> str:
    """Returns one model's verdicts, or how many of several models follow the evidence."""
    models = sensitivity["Model"].str.removesuffix(LIKELIHOOD)  # a local one may have two rows
    if models.nunique() == 1:
        return "; ".join(sensitivity["Model"] + " " + sensitivity["Verdict"])
    count = models[sensitivity["Verdict"] == "follows the evidence"].nunique()
    verb = "is" if count < 2 else "are"  # the rest may be unjudged, not biased
    return f"{count or 'None'} of {models.nunique()} models {verb} shown to follow the evidence"


def conservation(responders: list[Responder], format: str) -> Iterator[Exhibit]:
    """Yields what Set 1 shows under its two labels: their sum, the tendency and the overlap."""
    if not (asked := [r for r in responders if r.has("h1", "h2")]):
        return
    table = pd.DataFrame(
        {"Model": r.name}
        | spread("H1", r.share("strong", "h1"))
        | spread("H2", r.share("strong", "h2"))
        | {"H1 + H2": r.share("strong", "h1").value + r.share("strong", "h2").value}
        | spread(TENDENCY, r.figure(TENDENCY))
        | {"Parent share of usable": r.parent_share("h1", "h2").value}
        | {"Hedges": r.share("hedge", "h1", "h2").value}
        | {"Usable": r.share("usable", "h1", "h2").value}
        for r in asked
    )
    theirs = pd.DataFrame(
        {"Model": name, "H1": h1, "H2": h2, TENDENCY: (h2 + 1 - h1) / 2, "Source": "published"}
        for name, (h1, h2) in PUBLISHED.items()
    )
    points = pd.concat([table.assign(Source="this run"), theirs], ignore_index=True)
    total, note = extent(table["H1 + H2"], ".0%"), _note(responders, format)
    yield Exhibit(
        "conservation",
        f"H1 + H2 is {total}; any model that names one level gives 100%, even an ideal reasoner",
        "H1 and H2 are the same prompt, and only the hidden label differs. A reply that names one "
        "level is right under one label and wrong under the other, so every such model lands on "
        "H1 + H2 = 100%, even an ideal reasoner. The line is no evidence of a bias, and nor is the "
        "overlap of H2 successes with H1 failures. Siblings and Exception are the real test, "
        "because their evidence differs.",
        points,
        partial(_conservation_chart, points),
        f"{note} Grey outlines are Kiron's published figures, from different prompts.",
    )
    yield Exhibit(
        "tendency",
        f"The tendency to name the parent is {extent(table[TENDENCY], '.2f')}",
        "p is (H2 + 1 − H1) / 2. Hedges, which name both levels, and replies with no rule pull it "
        "towards 0.5, so read it beside the parent share of usable replies.",
        bracketed(table, ends(TENDENCY), ".2f").drop(columns=[*ends("H1")[1:], *ends("H2")[1:]]),
        note=note,
        formats=_SHARES,
    )
    table = pd.DataFrame({"Model": r.name, **bias.overlap(r)} for r in asked)
    won, lost = table["H2 successes"].sum(), table["Also H1 failures"].sum()
    too_few = "Too few replies succeed on H2 to measure an overlap"
    yield Exhibit(
        "overlap",
        too_few if won < 2 else f"{lost} of {won} H2 successes are also H1 failures",
        "A model with one answer to a prompt overlaps fully, unless it hedges. Here a hedge "
        "succeeds under both labels.",
        table,
        note="Published, from different prompts: 57 of DeepSeek V3's 78.",
        formats=_SHARES,
    )


def _conservation_chart(data: pd.DataFrame) -> charts.Chart:
    """Ours are filled, with crossed intervals; published figures are hollow, grey and named so."""

    def axis(channel: Any, field: str) -> Any:
        title = f"{field[:2]}: accuracy if {'child' if '1' in field else 'parent'} is right"
        ticks = alt.Axis(format=".0%", tickCount=5, title=title)
        return channel(f"{field}:Q", scale=alt.Scale(domain=(0, 1), padding=10), axis=ticks)

    own, others = (data[data["Source"] == source] for source in ("this run", "published"))
    own = own.assign(Label=own["Model"] + own[TENDENCY].map(", tendency {:.2f}".format))
    colours = charts.colours(own["Label"], by_name=False)
    colour = alt.Color("Label:N", title=None, legend=charts.legend(colours)).scale(
        domain=list(colours), range=[*colours.values()]
    )
    place = {"x": axis(alt.X, "H1"), "y": axis(alt.Y, "H2")}
    tooltip = [alt.Tooltip("Model:N"), alt.Tooltip("Source:N")]
    tooltip += [alt.Tooltip(f"{c}:Q", format=".1%") for c in ("H1", "H2", TENDENCY)]
    ours = alt.Chart().encode(**place, color=colour)
    theirs = alt.Chart(others.assign(Name=others["Model"] + " (published)")).encode(**place)
    line = alt.Chart(pd.DataFrame({"H1": [0, 1], "H2": [1, 0]})).encode(**place)
    # Named in a key: beside their points, the names would run into each other and into ours.
    key = charts.legend(others["Model"] + " (published)", symbolStrokeColor=GREY)
    shape = alt.Shape("Name:N", title=None, sort=None, legend=key).scale(range=_SHAPES)
    layers = [
        line.mark_line(color=GREY, strokeDash=[4, 3], strokeWidth=1),
        theirs.mark_point(color=GREY, size=70, opacity=1).encode(shape, tooltip=tooltip),
        ours.mark_rule(strokeWidth=1.5).encode(x=axis(alt.X, "H1 low"), x2=alt.X2("H1 high:Q")),
        ours.mark_rule(strokeWidth=1.5).encode(y=axis(alt.Y, "H2 low"), y2=alt.Y2("H2 high:Q")),
        ours.mark_circle(size=110, opacity=1).encode(tooltip=tooltip),
    ]
    return charts.layered(layers, 420, own)


def sets(responders: list[Responder], format: str) -> Iterator[Exhibit]:
    """Yields each model's accuracy on each set, what each addition changes, and how it fails."""
    table = pd.DataFrame(
        {"Model": r.name, "Puzzles": describe(c)}
        | spread("Strong accuracy", r.share("strong", c))
        | {"Weak accuracy": r.share("weak", c).value, "Hedges": r.share("hedge", c).value}
        | {"Usable": r.share("usable", c).value, "Missing": r.missing(c)}
        for c in in_order({condition for r in responders for condition in r.conditions})
        for r in responders
        if r.has(c)
    )
    theirs = pd.DataFrame(
        {"Model": "Gemma-2-9B (published)", "Puzzles": SETS[condition], "Strong accuracy": share}
        for condition, share in PUBLISHED_SETS.items()
        if SETS[condition] in set(table["Puzzles"])
    )
    shown, measure = pd.concat([table, theirs], ignore_index=True), ends("Strong accuracy")
    chart = partial(charts.heatmap, shown, "Model", "Puzzles", measure[0], signed=False, limit=1)
    if len(responders) <= 2:  # more would have too many whiskers to tell apart
        dots = partial(charts.intervals, shown, "Puzzles", *measure)
        chart = partial(dots, colour="Model", baseline=None, domain=(0, 1))
    means = table.groupby("Puzzles", sort=False)["Strong accuracy"].mean().dropna()
    title, note = "Strong accuracy is the same in every condition", _note(responders, format)
    if means.nunique() > 1:
        low, high = (f"{means[name]:.0%} on {name}" for name in (means.idxmin(), means.idxmax()))
        title = f"Mean accuracy runs from {low} to {high}"
    yield Exhibit(
        "accuracy",
        title,
        "Strong accuracy: the reply states the hidden rule and no rival to it. A bridge is an "
        "observed member that belongs to the parent directly. Click a figure to read its answers.",
        shown,
        partial(chart, value_format=".0%", pick=True),
        f"{note} Published figures come from different prompts.",
    )
    if len(changes := bias.factorial(responders)):
        title = "Neither salience nor a bridge changes accuracy significantly"
        if (top := bias.largest_change(changes, "Adjusted p")) is not None:
            cause = top["Contrast"].partition(":")[0].lower()
            title = f"{top['Model']} moves most with {cause}: by {top['Change'] * 100:+.0f} points"
        dots = partial(charts.intervals, changes, "Contrast", *ends("Change"))
        yield Exhibit(
            "factorial",
            title,
            "Paired changes in strong accuracy. A bridge also rules the child out, so a gain from "
            "one is what a reasoner would show as well as a pattern matcher.",
            changes,
            partial(dots, colour="Model", value_format="+.0%"),
            f"{note} p-values are adjusted for each model's contrasts.",
        )
    usable, hedges = (extent(table[column], ".0%") for column in ("Usable", "Hedges"))
    yield Exhibit(
        "conditions",
        f"{usable} of a condition's replies name one level, and {hedges} hedge",
        "Weak: the reply's rules explain every observation asked about and contradict none. "
        "Usable: it names one level. Missing replies are left out of every share.",
        table.drop(columns=list(measure[1:])),
        formats=_SHARES,
    )


def sentence(r: Responder) -> str:
    """Returns one responder's verdict with the figures behind it, and any warnings."""
    if not r.has(*_TESTS):
        text = f"{r.name} has no verdict, which needs the Siblings and Exception sets."
    elif (change := r.figure(SENSITIVITY)).n == 0:
        text = f"{r.name} has no verdict, as it answered no pair of Siblings and Exception."
    else:
        fits, fails = (r.share("parent", c).value for c in _TESTS)
        usable = r.share("usable", *_TESTS).value
        value, low, high = (cell(x, ".2f") for x in (change.value, change.low, change.high))
        text = (
            f"{r.name} {bias.verdict(r)}: it names the parent in {fits:.0%} of puzzles whose "
            f"evidence supports that, and in {fails:.0%} of those whose evidence rules it out "
            f"(sensitivity {value}, 95% interval {low} to {high}, {change.n} pairs)."
        ) + (f" {usable:.0%} of those replies name one level." if usable < 0.9 else "")
    if missing := r.missing():
        text += f" {missing} missing replies are left out; running again retries the failed calls."
    if (cut_off := r.share("cut_off").value) > 0.2:
        text += f" {cut_off:.0%} of its replies were cut off at the token limit."
    return text


def sentences(run: Results) -> list[str]:
    """Returns a sentence for each model, readout and format, then the rest, for a report."""
    found, lines = formats(run), []
    for format in found:
        start = f"In {format}: " * (len(found) > 1)
        lines += [start + sentence(responder) for responder in bias.responders(run, format)]
    steered = [f"Steering the puzzles: {each.title}." for each in steering.curves(run)]
    return lines + mechanism.sentences(run) + steered
