"""What head patching found: the exhibits of the Heads page, and the same in sentences."""

import math
from collections import defaultdict
from collections.abc import Iterable
from functools import partial
from typing import Any

import pandas as pd

from reasonscope.evidence import head_grids
from reasonscope.evidence.head_grids import COSINE, LOGITS, Question, standing_out, top
from reasonscope.store import Results
from reasonscope.views import charts, spans, wording
from reasonscope.views.exhibit import Exhibit
from reasonscope.views.formats import cell
from reasonscope.views.generations import Arm
from reasonscope.views.refinement import confound
from reasonscope.views.scores import trial_name

_OPTIONS = {
    "label": "“{}”",
    "place": "the option in place {}",
    "text": "the text “{}”",
    "length": "the {} option",
}
_ROUNDING = {
    LOGITS: "So a small effect on one item means nothing: read the means, whose intervals include "
    "this noise.",
    COSINE: "That puts a floor under every distance, which averaging does not remove: trust only "
    "the heads that stand well above the rest.",
}


def rounding(run: Results, measure: str) -> str:
    """Returns a warning about rounding in this measure, unless the run was surely in float32."""
    devices = run.run["hardware"].split("; ")
    on_gpu = any(device and not device.startswith(("CPU", "MPS")) for device in devices)
    if run.study["dtype"] == "float32" or (run.study["dtype"] == "auto" and not on_gpu):
        return ""
    return (
        "In half precision, the default on a GPU, rounding can be as large as one head's effect. "
        f'{_ROUNDING[measure]} A study with dtype = "float32" has no such noise.'
    )


def option(preference: str) -> str:
    """Returns a stored preference, such as "label B", as a reader should see it."""
    kind, _, value = preference.partition(" ")
    return _OPTIONS.get(kind, "{}").format(value)


def topic(question: Question) -> str:
    """Returns one word for a question."""
    if question.preference:
        return "Preference"
    return "Behaviour" if question.behaviour else "Reasoning"


def subject(question: Question) -> str:
    """Returns what a question's grid measures, to fit into a sentence."""
    if question.preference:
        return f"the preference for {option(question.preference)}"
    if not question.signed:
        return "the last hidden state"
    return f"the {'target' if question.behaviour else 'right'} option's lead"


def how(question: Question) -> str:
    """Returns how to read a question's grid."""
    if question.preference:
        cells = (
            f"the change in the lead of {option(question.preference)} over the other options, in "
            "logits, whichever is right. Orange: it falls, so the head carried a push towards that "
            "option. Blue: it rises."
        )
    elif question.signed:
        cells = (
            f"the change in {subject(question)}, in logits. Orange: the lead falls, so the head "
            "carried help from the vector. Blue: it rises."
        )
    else:
        cells = "how far the last hidden state moves, in cosine distance."
    return f"Each head in turn is undone: given its unsteered output. A cell is {cells}"


def no_preference(run: Results, question: Question) -> str:
    """Returns why a task has no preference to show."""
    if not question.signed:
        return "Open answers have no options, so there is no preference to measure."
    if run.run["format"] == 1:
        return (
            f"This file is in format 1, which holds only {subject(question)}: a head that carries "
            "a bias may cancel out there. Run the study again to measure the preference too."
        )
    return (
        "No label or text recurs across these items, and where the prompt shows each option is "
        "not known, so there is no preference to measure."
    )


def raised(run: Results, task: str, vector: str) -> str:
    """Returns why the preference is shown first, or nothing if it is not."""
    if not (verdict := head_grids.bias(run, task, vector)):
        return ""
    said = f"The verdict is that {vector} shifts a bias"
    patched = head_grids.about(run, task, vector)["strength"]
    if verdict["strength"] == patched:
        return f"{said}, so the preference comes first."
    return (
        f"{said} at {cell(verdict['strength'], '+g')}, so the preference comes first. Heads were "
        f"patched at {cell(patched, '+g')}, dev's choice, where the bias may differ."
    )


def mixed(run: Results, question: Question, vector: str) -> str:
    """Returns a warning if the items cannot tell this question from the others."""
    stored = head_grids.fitted(run, question, vector)
    if not stored or stored["separated"]:
        return ""
    return (
        f"The patched items vary too little in their answers and layout to tell {subject(question)}"
        f" from {'other effects' if question.preference else 'a preference'}, so this mixes them."
    )


def number_format(largest: float) -> str:
    """Returns a format with three figures of `largest`, as distances are far below logits."""
    return f"+.{max(1, 2 - math.floor(math.log10(largest or 1)))}f"


def estimate(head: pd.Series, spec: str) -> str:
    """Returns a row's effect as text, with its interval if it has one."""
    if pd.isna(head["To"]):
        return cell(head["Effect"], spec)
    return wording.estimate(head["Effect"], head["From"], head["To"], spec)


def _listed(names: Iterable[str], one: str, several: str) -> str:
    """Returns the names as a list in words, followed by the verb that agrees with them."""
    *rest, last = names
    return f"{', '.join(rest)} and {last} {several}" if rest else f"{last} {one}"


def finding(question: Question, grid: pd.DataFrame) -> str:
    """Returns a title that names the heads that stand out, and what each of them carries."""
    named, what = standing_out(grid)["Effect"], subject(question)
    if named.empty:
        return "No head stands out from " + (f"noise in {what}" if question.signed else "the rest")
    if not question.signed:
        return f"{_listed(named.index, 'stands', 'stand')} out from the rest"
    raises = named.iloc[0] < 0  # undoing a head takes away what it carried
    # The largest head may push against the vector, so each side's direction is spelled out.
    if question.preference:
        way, other_way = ("for", "against") if raises else ("against", "for")
        what, opposite = f"a preference {way} {option(question.preference)}", f"one {other_way} it"
    else:
        way, other_way = ("gain", "loss") if raises else ("loss", "gain")
        what, opposite = f"a {way} in {what}", f"a {other_way}"
    along = (named < 0) == raises
    said = f"{_listed(named.index[along], 'carries', 'carry')} {what}"
    if along.all():
        return said
    return f"{said}; {_listed(named.index[~along], 'carries', 'carry')} {opposite}"


def removal(run: Results, question: Question, vector: str) -> str:
    """Returns the vector's whole effect, which may be less than one head's, as heads offset."""
    removed = head_grids.controls(run, question, [vector]).iloc[-1]
    figure = estimate(removed, number_format(abs(removed["Effect"])))
    return (
        f"Removing the vector moves {subject(question)} by {figure}{' logits' * question.signed}."
    )


def figures(grid: pd.DataFrame, signed: bool = True) -> str:
    """Returns sentences on the largest head, on how concentrated the effect is, and how sure."""
    sizes, largest = grid["Effect"].abs(), top(grid)
    if not sizes.sum():
        return "No head carries any of the effect."
    spec = number_format(sizes.max())
    said = [
        f"Undoing {name} moves it by {estimate(head, spec)}."
        for name, head in standing_out(grid)[:1].iterrows()
    ]
    share = largest["Effect"].abs().sum() / sizes.sum()
    said.append(f"{len(largest)} of {len(grid)} heads carry {share:.0%} of the summed effects.")
    return " ".join([*said, certainty(grid, signed)])


def certainty(grid: pd.DataFrame, signed: bool = True) -> str:
    """Returns how many of a grid's heads are significant."""
    if grid["To"].isna().all():
        return "One item, or one group of items, gives no interval."
    counted = (
        f"{grid['Significant'].sum()} of {len(grid)} heads over {grid['Items'].max():,} items, at "
        f"a false discovery rate of {head_grids.FALSE_DISCOVERIES:.0%}."
    )
    if signed:
        return f"Clear of noise: {counted}"
    return (
        f"A distance is never negative, so each is tested against the median. Above it: {counted}"
    )


def difference_title(difference: pd.DataFrame, spec: str) -> str:
    """Returns a title that names the head whose effect refinement changes most."""
    most = standing_out(difference)["Effect"]
    if most.empty:
        return "Refinement changes no head's effect by more than noise"
    return f"Refinement changes {most.index[0]} most, by {cell(most.iloc[0], spec)}"


def turnover_title(naive: pd.DataFrame, refined: pd.DataFrame) -> str:
    """Returns a title that counts the top heads that two grids share."""
    fates = head_grids.turnover(naive, refined)["Refinement"]
    gained, kept = ((fates == fate).sum() for fate in ("gained", "kept"))
    title = f"Refinement keeps {kept} of the top {kept + gained} heads and replaces {gained}"
    clear = naive["Significant"].any() or refined["Significant"].any()
    return title if clear else f"{title}, but these ranks may be noise"


def unpatched(about: dict[str, Any], vector: str) -> str:
    """Returns why a vector has no grid, given its counts from `head_grids.about`."""
    if about["steered"]:
        return f"No block above {vector} has attention heads, so there is none to patch."
    return (
        f"None of the {about['items']:,} replies under {vector} has a steered position before its "
        'answer, so there is nothing to patch. Set steer_from = "last_prompt_token", or ask for '
        "reasoning before the answer."
    )


def why_none(run: Results, task: str, vector: str) -> str:
    """Returns why none of a judged vector's replies on a task was patched."""
    headless = run.value("SELECT message FROM notes WHERE kind = 'no_heads'")
    answered = run.value(
        """SELECT 1 FROM generations JOIN judged_arms USING (task, arm, strength)
        WHERE (task, arm, split, variant, sample) = (?, ?, 'test', 'weak', 0) AND answer NOTNULL""",
        [task, vector],
    )
    found = headless if answered else "None of its test replies gives an answer."
    return f"{vector} has no heads patched on {task}. {run.missing('heads') or found or ''}".strip()


def _told(run: Results, task: str, vector: str) -> str:
    """Returns both questions' findings, beginning with the one that the verdict raises."""
    if not (about := head_grids.about(run, task, vector))["gridded"]:
        return unpatched(about, vector)
    own, preferences = head_grids.questions(run, task, vector)
    reason = raised(run, task, vector) if preferences else ""
    said = []
    for question in [preferences[0], own] if reason else [own, *preferences[:1]]:
        grid = head_grids.grid(run, question, vector)
        said += [
            f"{finding(question, grid)}.",
            removal(run, question, vector),
            figures(grid, question.signed),
            mixed(run, question, vector),
        ]
    return f"{trial_name(run, vector, task)}: {' '.join(filter(None, [*said, reason]))}"


def compared(run: Results, task: str, vector: str, patched: list[str]) -> list[str]:
    """Returns the task's own vector and its refinement, or else `vector` alone.

    The two are compared when `vector` is one of them, and both are among those `patched`.
    """
    pair = [name for name in (task, head_grids.refinement_of(run, task)) if name in patched]
    return pair if len(pair) == 2 and vector in pair else [vector]


class Grids:
    """The exhibits of one question, for the vectors from `compared`, on one colour scale."""

    def __init__(self, run: Results, question: Question, vectors: list[str]) -> None:
        self.run, self.question = run, question
        grids = {name: head_grids.grid(run, question, name) for name in vectors}
        # A vector's patched items may lack a rare option, and it then has no grid for it.
        self.grids = {name: grid for name, grid in grids.items() if len(grid)}
        self.difference = pd.DataFrame()
        if len(self.grids) == 2:
            self.difference = head_grids.grid(run, question, vectors[1], minus=vectors[0])
        self.limit = pd.concat([*grids.values(), self.difference])["Effect"].abs().max()
        self.spec = number_format(self.limit)

    def of(self, vector: str) -> Exhibit:
        """Returns one vector's grid."""
        run, question, grid = self.run, self.question, self.grids[vector]
        task, about = question.task, head_grids.about(run, question.task, vector)
        roles = {task: "Naive: ", head_grids.refinement_of(run, task): "Refined: "}
        return Exhibit(
            f"heads-{list(self.grids).index(vector)}",
            roles.get(vector, "") + finding(question, grid),
            f"{Arm(task, 'test', vector, about['strength']).label}. {mixed(run, question, vector)}",
            *self._heatmap(grid, "Effect of undoing", question.signed),
            f"{removal(run, question, vector)} {figures(grid, question.signed)} "
            f"{about['steered']:,} of {about['items']:,} answered replies have a steered position "
            "before the answer.",
        )

    def refined_minus_naive(self) -> Exhibit:
        """Returns the grid of differences between the two vectors."""
        return Exhibit(
            "heads-difference",
            difference_title(self.difference, self.spec),
            "Refined minus naive, item by item, on the same colour scale. "
            + confound(self.run, self.question.task),
            *self._heatmap(self.difference, "Refined − naive", signed=True),
            certainty(self.difference),
        )

    def turnover(self) -> Exhibit:
        """Returns the top heads that refinement keeps, gains and loses."""
        return Exhibit(
            "heads-turnover",
            turnover_title(*self.grids.values()),
            "Heads are ranked by the size of their mean effect. With few items, the ranks are "
            "uncertain too.",
            head_grids.turnover(*self.grids.values()),
            formats=dict.fromkeys(["Naive", "Refined"], self.spec),
        )

    def one_head(self, vector: str, head: pd.Series) -> Exhibit:
        """Returns the effect on each item of a head, which is a row from `head_grids.ranked`."""
        run, question = self.run, self.question
        items = head_grids.items(run, question, vector, int(head["Layer"]), int(head["Head"]))
        return Exhibit(
            "head-items",
            f"Under {vector}, {head.name} has a mean effect of {estimate(head, self.spec)}",
            f"Its effect on {subject(question)}, item by item. Select a row to read that item's "
            "replies.",
            items,
            note=rounding(run, LOGITS if question.signed else COSINE),
            formats=dict.fromkeys(items.columns[1:4], self.spec),
        )

    def all_heads(self, vector: str) -> Exhibit:
        """Returns the effect of undoing every head, beside that of removing the vector."""
        table = head_grids.controls(self.run, self.question, [vector])
        spec = number_format(abs(table["Effect"].iloc[1]))
        patched, removed = (cell(effect, spec) for effect in table["Effect"])
        title = f"Undoing all heads has an effect of {patched}, and removing {vector} of {removed}"
        if ((table["From"] < 0) & (table["To"] > 0)).all():
            title = f"Neither undoing all heads nor removing {vector} has a clear mean effect"
        measure = LOGITS if self.question.signed else COSINE
        dots = partial(charts.intervals, table, "Control", "Effect", "From", "To")
        return Exhibit(
            "heads-controls",
            title,
            "Where the two are close, the vector acts through attention. The rest goes straight "
            "through the residual stream and the MLPs at the answer's position.",
            table,
            partial(dots, colour="Vector", value_format=".3~r"),
            f"{self.run.run['model']}, {measure} in {subject(self.question)}, 95% intervals.",
        )

    def _heatmap(self, grid: pd.DataFrame, value: str, signed: bool) -> tuple[pd.DataFrame, Any]:
        table = grid.rename(columns={"Effect": value})
        cells = partial(charts.heatmap, table, "Head", "Layer", value, star="Stands out", pick=True)
        return table, partial(cells, signed=signed, limit=self.limit, value_format=self.spec)


def _refined(run: Results, task: str, pair: list[str]) -> list[str]:
    """Returns what refinement changes, in the question that the naive vector's verdict raises."""
    own, preferences = head_grids.questions(run, task, task)
    question = preferences[0] if preferences and head_grids.bias(run, task, task) else own
    if not all(len(head_grids.grid(run, question, name)) for name in pair):
        return []
    shown = Grids(run, question, pair).turnover()
    named = shown.table.groupby("Refinement")["Head"].agg(", ".join)
    listed = "; ".join(f"{fate}: {heads}" for fate, heads in named.items())
    said = f"{task}, in {subject(question)}: {shown.title} ({listed}). {confound(run, task)}"
    return [said.strip()]


def sentences(run: Results) -> list[str]:
    """Returns what was found for each patched vector, then the warnings, for a report."""
    lacking, patched = defaultdict(list), spans.vectors(run, "patched_replies")
    judged = [] if run.missing("heads") else spans.judged(run)
    lines = [why_none(run, task, arm) for task, arm in judged if arm not in patched.get(task, ())]
    for task, vectors in patched.items():
        lines += [_told(run, task, vector) for vector in vectors]
        if len(pair := compared(run, task, task, vectors)) == 2:
            lines += _refined(run, task, pair)
        for vector in [v for v in vectors if head_grids.about(run, task, v)["gridded"]][:1]:
            own, preferences = head_grids.questions(run, task, vector)
            if not preferences:
                lacking[no_preference(run, own)].append(task)
    lines += [f"{', '.join(tasks)}: {reason}" for reason, tasks in lacking.items()]
    measures = run.column("SELECT DISTINCT measure FROM patched_replies WHERE positions > 0")
    return lines + [line for measure in sorted(measures) if (line := rounding(run, measure))]
