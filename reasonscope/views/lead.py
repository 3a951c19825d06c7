"""A run's best finding: the sentence and picture that Overview and every report open with."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain

import pandas as pd

from reasonscope.evidence import verdict
from reasonscope.evidence.stored import Figures
from reasonscope.store import Results
from reasonscope.views import picture, reach, scores
from reasonscope.views.bias import behaviour
from reasonscope.views.exhibit import Exhibit
from reasonscope.views.story import Story

_DOES = {
    verdict.IMPROVES: "makes the model reason better",
    verdict.MOVES: "steers the model's behaviour",
    verdict.READOUT: "changes only the options' probabilities",
    verdict.BIAS: "only shifts a bias",
    verdict.FORMAT: "only changes how replies are written",
    verdict.HARMS: "does harm",
}


def exhibit(run: Results) -> Exhibit:
    """Returns the best finding as a title, over its picture if the run has anything to draw."""
    if planes := picture.planes(run):
        title = _sentence(run, list(chain(*planes.values())))
        found = picture.exhibit(run, *next(iter(planes.items())), title)
    else:
        found = _before_verdicts(run) if run.study.get("tasks") else _without_tasks(run)
    if run.run["random_weights"]:
        return replace(found, title="This run used random weights, so its figures mean nothing")
    return found


def others(run: Results) -> list[Exhibit]:
    """Returns the pictures of the verdicts that are measured otherwise than the best finding."""
    found = [
        picture.exhibit(run, plane, judged, _sentence(run, judged[:1]))
        for plane, judged in list(picture.planes(run).items())[1:]
    ]
    return [replace(each, name=f"{each.name}-{n}") for n, each in enumerate(found, 2) if each.chart]


def _sentence(run: Results, judged: Sequence[Figures]) -> str:
    """Tells the first of these verdicts, which is the best, and says so if none is a claim."""
    best, (task, vector) = judged[0], judged[0].key
    label, gist = best.verdict["verdict"], Story.of(run, best).gist()
    where = f"on the task “{task}”"
    if label in verdict.CLAIMS:
        limit = reach.limit(run, task, vector)
        return f"The vector “{vector}” {_DOES[label]} {where}: {gist}" + f", though {limit}" * bool(
            limit
        )
    for figures in judged:
        if promise := Story.of(run, figures).promise():
            return (
                f"No vector is shown to work yet, but “{figures.key[1]}” is worth a larger study "
                f"on the task “{figures.key[0]}”: {promise}"
            )
    for figures in judged:
        if beneath := Story.of(run, figures).beneath():
            return (
                f"No vector is shown to work yet. The vector “{figures.key[1]}” shifts a bias on "
                f"the task “{figures.key[0]}”, but {beneath}"
            )
    if label in _DOES:
        start = "No vector is shown to work, and" if judged[1:] else "The vector"
        return f"{start} “{vector}” {_DOES[label]} {where}: {gist}"
    if not judged[1:]:
        return f"There is no evidence that the vector “{vector}” works {where}: {gist}"
    alike = all(Story.of(run, figures).gist() == gist for figures in judged)
    whose = "" if alike else f"for “{vector}” {where}, "
    return f"There is no evidence that any vector works: {whose}{gist}"


def _before_verdicts(run: Results) -> Exhibit:
    """A score that moved is no finding until a verdict has ruled out bias and chance."""
    if not (missing := run.missing("verdicts")):
        return _words("This run has no verdicts", "No vector was tried on a task.")
    state = "is still running" if run.state() == "running" else "ended early"
    title = f"There is no verdict yet, as this run {state}"
    if so_far := scores.changes(scores.chosen_changes(run), "Task"):
        return replace(so_far, title=title, how=f"{missing} {so_far.title}. {so_far.how}")
    return _words(title, missing)


def _without_tasks(run: Results) -> Exhibit:
    how = "This study has no tasks, so it has no verdicts on vectors."
    if found := behaviour.sentences(run):
        return _words(found[0].partition(" (sensitivity")[0].rstrip("."), how)
    if run.study.get("bias") and (missing := run.missing("behaviour")):
        return _words("There is no finding yet", f"{how} {missing}")
    return _words("This run judged nothing", how)


def _words(title: str, how: str) -> Exhibit:
    return Exhibit("lead", title, how, pd.DataFrame())
