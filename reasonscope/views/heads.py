"""What head patching found, in words."""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import pandas as pd

from reasonscope.evidence import head_grids
from reasonscope.evidence.head_grids import COSINE, LOGITS, Question, refined_of, standing_out, top
from reasonscope.store import Results
from reasonscope.views import spans, wording
from reasonscope.views.formats import cell
from reasonscope.views.refinement_tables import confound
from reasonscope.views.score_tables import trial_name

NO_HEAD = "No head stands out from noise"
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
    """A warning, unless the run was surely in float32."""
    devices = run.run["hardware"].split("; ")
    on_gpu = any(device and not device.startswith(("CPU", "MPS")) for device in devices)
    if run.study["dtype"] == "float32" or (run.study["dtype"] == "auto" and not on_gpu):
        return ""
    return (
        "In half precision, the default on a GPU, rounding can be as large as one head's effect. "
        f'{_ROUNDING[measure]} A study with dtype = "float32" has no such noise.'
    )


def role(vector: str, task: str) -> str:
    return {task: "Naive: ", refined_of(task): "Refined: "}.get(vector, "")


def option(preference: str) -> str:
    """A stored preference, such as "label B", as a reader should see it."""
    kind, _, value = preference.partition(" ")
    return _OPTIONS.get(kind, "{}").format(value)


def topic(question: Question) -> str:
    """One word for a question."""
    if question.preference:
        return "Preference"
    return "Behaviour" if question.behaviour else "Reasoning"


def subject(question: Question) -> str:
    """What a question's grid measures, to fit into a sentence."""
    if question.preference:
        return f"the preference for {option(question.preference)}"
    if not question.signed:
        return "the last hidden state"
    return f"the {'target' if question.behaviour else 'right'} option's lead"


def how(question: Question) -> str:
    """How to read a question's grid."""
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
    """Why a task has no preference to show."""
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
    """Why the preference comes first, if it does."""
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
    """A warning, if the items cannot tell this question from the others."""
    stored = head_grids.fitted(run, question, vector)
    if not stored or stored["separated"]:
        return ""
    return (
        f"The patched items vary too little in their answers and layout to tell {subject(question)}"
        f" from {'other effects' if question.preference else 'a preference'}, so this mixes them."
    )


def number_format(largest: float) -> str:
    """Three figures of the largest effect: cosine distances are far smaller than logits."""
    return f"+.{max(1, 2 - math.floor(math.log10(largest or 1)))}f"


def estimate(head: pd.Series, spec: str) -> str:
    if pd.isna(head["To"]):
        return cell(head["Effect"], spec)
    return wording.estimate(head["Effect"], head["From"], head["To"], spec)


def _listed(names: Iterable[str], one: str, several: str) -> str:
    """Names and their verb."""
    *rest, last = names
    return f"{', '.join(rest)} and {last} {several}" if rest else f"{last} {one}"


def finding(question: Question, grid: pd.DataFrame) -> str:
    """Names the heads that stand out, and what the largest of them carries."""
    named, what = standing_out(grid)["Effect"], subject(question)
    if named.empty:
        return f"{NO_HEAD} in {what}" if question.signed else "No head stands out from the rest"
    if not question.signed:
        return f"{_listed(named.index, 'stands', 'stand')} out from the rest"
    raises = named.iloc[0] < 0  # undoing a head takes away what it carried
    if question.preference:
        what = f"a preference {'for' if raises else 'against'} {option(question.preference)}"
    else:
        what = f"a {'gain' if raises else 'loss'} in {what}"
    along = (named < 0) == raises
    said = f"{_listed(named.index[along], 'carries', 'carry')} {what}"
    if along.all():
        return said
    return f"{said}; {_listed(named.index[~along], 'works', 'work')} against it"


def removal(run: Results, question: Question, vector: str) -> str:
    """The vector's whole effect, which may be less than one head's, since heads offset others."""
    removed = head_grids.controls(run, question, [vector]).iloc[-1]
    figure = estimate(removed, number_format(abs(removed["Effect"])))
    return (
        f"Removing the vector moves {subject(question)} by {figure}{' logits' * question.signed}."
    )


def figures(grid: pd.DataFrame, signed: bool = True) -> str:
    """The largest head that stands out, how concentrated the effect is, and how certain."""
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
    most = standing_out(difference)["Effect"]
    if most.empty:
        return "Refinement changes no head's effect by more than noise"
    return f"Refinement changes {most.index[0]} most, by {cell(most.iloc[0], spec)}"


def turnover_title(naive: pd.DataFrame, refined: pd.DataFrame) -> str:
    fates = head_grids.turnover(naive, refined)["Refinement"]
    gained, kept = ((fates == fate).sum() for fate in ("gained", "kept"))
    title = f"Refinement keeps {kept} of the top {kept + gained} heads and replaces {gained}"
    clear = naive["Significant"].any() or refined["Significant"].any()
    return title if clear else f"{title}, but these ranks may be noise"


def controls_title(table: pd.DataFrame, vector: str) -> str:
    patched, removed = table[table["Vector"] == vector].to_dict("records")
    spec = number_format(abs(removed["Effect"]))
    if removed["From"] < 0 < removed["To"] and patched["From"] < 0 < patched["To"]:
        return f"Neither undoing all heads nor removing {vector} has a clear mean effect"
    return (
        f"Undoing all heads has an effect of {cell(patched['Effect'], spec)}, and removing "
        f"{vector} of {cell(removed['Effect'], spec)}"
    )


def unpatched(about: dict[str, Any], vector: str) -> str:
    """Why a vector has no grid."""
    if about["steered"]:
        return f"{vector} acts on the last layer, so there is no head above it to patch."
    return (
        f"None of the {about['items']:,} replies under {vector} has a steered position before its "
        'answer, so there is nothing to patch. Set steer_from = "last_prompt_token", or ask for '
        "reasoning before the answer."
    )


def _told(run: Results, task: str, vector: str) -> str:
    """Both questions, beginning with the one that the verdict raises."""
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
    return f"{trial_name(vector, task)}: {' '.join(filter(None, [*said, reason]))}"


def _refined(run: Results, task: str) -> list[str]:
    """What refinement changes, in the question that the naive vector's verdict raises."""
    own, preferences = head_grids.questions(run, task, task)
    question = preferences[0] if preferences and head_grids.bias(run, task, task) else own
    naive, refined = (head_grids.grid(run, question, name) for name in (task, refined_of(task)))
    if naive.empty or refined.empty:
        return []
    named = head_grids.turnover(naive, refined).groupby("Refinement")["Head"].agg(", ".join)
    listed = "; ".join(f"{fate}: {heads}" for fate, heads in named.items())
    title = turnover_title(naive, refined)
    return [f"{task}, in {subject(question)}: {title} ({listed}). {confound(run, task)}".strip()]


def sentences(run: Results) -> list[str]:
    """For the report."""
    lines, lacking = [], defaultdict(list)
    for task, vectors in spans.vectors(run, "patched_replies").items():
        lines += [_told(run, task, vector) for vector in vectors]
        if {task, refined_of(task)} <= set(vectors):
            lines += _refined(run, task)
        for vector in [v for v in vectors if head_grids.about(run, task, v)["gridded"]][:1]:
            own, preferences = head_grids.questions(run, task, vector)
            if not preferences:
                lacking[no_preference(run, own)].append(task)
    lines += [f"{', '.join(tasks)}: {reason}" for reason, tasks in lacking.items()]
    measures = run.column("SELECT DISTINCT measure FROM patched_replies WHERE positions > 0")
    return lines + [line for measure in sorted(measures) if (line := rounding(run, measure))]
