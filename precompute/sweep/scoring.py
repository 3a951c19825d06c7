"""The parts that score stored replies. They stand apart from writing, so either can be redone."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter
from typing import Any

from reasonscope.errors import UserError, located
from reasonscope.precompute.runtime.stage import Output, Part, Worker, card_of, chunks
from reasonscope.precompute.scorers import MATCH
from reasonscope.precompute.scorers.grader import Grader
from reasonscope.precompute.sweep.checks import starts_in_thought
from reasonscope.precompute.sweep.variants import as_asked
from reasonscope.precompute.tasks.task import Item, Task
from reasonscope.store import Tables
from reasonscope.study import Study

REPLIES_PER_PART = 2048

# The replies that get further scores. Nothing reads those of the others, and a judge costs money.
FURTHER = "sample = 0 AND split <> 'train' AND variant <> 'crossed'"


@dataclass(frozen=True)
class ScoreRequest:
    """Some replies to one task, with all that is needed to score them."""

    grader: Grader
    items: dict[str, Item]
    thinking: bool  # the prompt opens a thought
    replies: list[tuple[int, str, str, bool]]  # reply_id, item_id, text, cut off
    further: bool  # it is one of the task's `scores`

    def rows(self) -> list[dict[str, Any]]:
        """Score the replies, and return their rows of `scores`, or of `other_scores` if further."""
        # Gentle steering often leaves a reply as it was, so equal replies are graded once.
        distinct = dict.fromkeys(reply[1:] for reply in self.replies)
        batch = [(self.items[item_id], text, cut_off) for item_id, text, cut_off in distinct]
        grades = dict(zip(distinct, self.grader.grade_all(batch, self.thinking), strict=True))
        rows = []
        for reply_id, item_id, text, cut_off in self.replies:
            grade = grades[item_id, text, cut_off]
            start, stop = grade.span or (None, None)
            found = {"answer_start": start, "answer_stop": stop, "first_answer": grade.first}
            about = {"name": self.grader.kind} if self.further else found | {"answer": grade.answer}
            rows.append({"reply_id": reply_id, "score": grade.score} | about)
        return rows


def score(request: ScoreRequest, worker: Worker) -> Output:
    """Return the table that holds a request's scores."""
    return {"other_scores" if request.further else "scores": request.rows()}


def further_graders(study: Study, task: str) -> list[Grader]:
    """Return a grader for each of a task's `scores`. An unknown name raises a UserError."""
    return [named_grader(study, task, name) for name in dict.fromkeys(study.tasks[task].scores)]


def only_reported(study: Study, task: str) -> list[str]:
    """Return the names of a task's further scores that may fall without blocking a claim."""
    return [grader.kind for grader in further_graders(study, task) if not grader.guard]


def named_grader(study: Study, task: str, name: str) -> Grader:
    """Return the study's judge of this name, or else the registered scorer, for a task."""
    with located(f"Task {task}"):
        return Grader(name, study.tasks[task].pattern, judge=study.scorers.get(name))


def check_fit(grader: Grader, task: Task) -> None:
    """Raise a UserError if a further scorer needs something that the task's items lack."""
    code, item = grader.code, task.items[0]
    for needed, given, what in (
        (code.has_options, item.options, "options"),
        (code.has_pattern, grader.pattern, "pattern"),
        (not code.behaviour, item.gold != MATCH, "right answers (gold)"),
    ):
        if needed and not given:
            raise UserError(f'Task {task.name} has no {what}, which "{grader.kind}" needs.')


def score_requests(
    results: Tables, task: Task, grader: Grader, thinking: bool, further: bool, replies: str
) -> Iterator[ScoreRequest]:
    """Yield the requests that score a task's replies among `replies`, which is a query."""
    listed = results.arrow(
        f"""SELECT variant, reply_id, item_id, text, finish = 'length' AS cut_off FROM ({replies})
        WHERE task = ? AND {FURTHER if further else "true"}
        ORDER BY variant, item_id, reply_id""",
        [task.name],
    )
    items = {item.id: item for item in task.items}
    for variant, rows in groupby(zip(*listed.to_pydict().values(), strict=True), itemgetter(0)):
        for chunk in chunks([row[1:] for row in rows], REPLIES_PER_PART):
            used = {item: as_asked(items[item], variant) for _, item, _, _ in chunk}
            yield ScoreRequest(grader, used, thinking, list(chunk), further)


def score_parts(study: Study, results: Tables, task: Task) -> list[Part]:
    """Return the parts that give the replies in `results` each score that they still lack."""
    thinking = starts_in_thought(card_of(study), study)
    unscored = "FROM replies ANTI JOIN scores USING (reply_id)"
    requests = list(score_requests(results, task, task.scorer, thinking, False, unscored))
    for grader in further_graders(study, task.name):
        requests += score_requests(results, task, grader, thinking, True, unscored)
    # A judge's parts only wait for answers, so they stay off the one thread that grades.
    return [Part(score, each, size=0, holds_gil=not each.grader.judge) for each in requests]
