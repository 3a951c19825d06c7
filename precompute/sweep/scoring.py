"""The parts that score stored replies. They stand apart from writing, so either can be redone."""

from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter

from reasonscope.precompute.runtime.stage import Output, Part, Worker, card_of, chunks
from reasonscope.precompute.scorers.grader import Grader
from reasonscope.precompute.sweep.checks import starts_in_thought
from reasonscope.precompute.sweep.variants import as_asked
from reasonscope.precompute.tasks.task import Item, Task
from reasonscope.store import Tables
from reasonscope.study import Study

REPLIES_PER_PART = 2048


@dataclass(frozen=True)
class ScoreRequest:
    """Some replies to one task, with all that is needed to score them."""

    grader: Grader
    items: dict[str, Item]
    thinking: bool  # the prompt opens a thought
    replies: list[tuple[int, str, str, bool]]  # reply_id, item_id, text, cut off


def score(request: ScoreRequest, worker: Worker) -> Output:
    """Return the rows of `scores` for a request's replies."""
    # Gentle steering often leaves a reply as it was, so equal replies are graded once.
    distinct = dict.fromkeys(reply[1:] for reply in request.replies)
    batch = [(request.items[item_id], text, cut_off) for item_id, text, cut_off in distinct]
    grades = dict(zip(distinct, request.grader.grade_all(batch, request.thinking), strict=True))
    rows = []
    for reply_id, item_id, text, cut_off in request.replies:
        grade = grades[item_id, text, cut_off]
        start, stop = grade.span or (None, None)
        rows.append(
            {"reply_id": reply_id, "answer": grade.answer, "score": grade.score}
            | {"answer_start": start, "answer_stop": stop, "first_answer": grade.first}
        )
    return {"scores": rows}


def score_parts(study: Study, results: Tables, task: Task) -> list[Part]:
    """Return the parts that score those replies in `results` that have no score yet."""
    unscored = results.arrow(
        """SELECT variant, reply_id, item_id, text, finish = 'length' AS cut_off
        FROM replies ANTI JOIN scores USING (reply_id) ORDER BY variant, item_id, reply_id"""
    )
    thinking = starts_in_thought(card_of(study), study)
    items = {item.id: item for item in task.items}
    parts = []
    for variant, rows in groupby(zip(*unscored.to_pydict().values(), strict=True), itemgetter(0)):
        for chunk in chunks([row[1:] for row in rows], REPLIES_PER_PART):
            used = {item: as_asked(items[item], variant) for _, item, _, _ in chunk}
            request = ScoreRequest(task.scorer, used, thinking, list(chunk))
            parts.append(Part(score, request, size=0, holds_gil=True))
    return parts
