"""The parts that score stored replies. They stand apart from writing, so either can be redone."""

from dataclasses import dataclass
from functools import cache
from itertools import groupby
from operator import itemgetter

from reasonscope.precompute.runtime.stage import (
    GRADING_TURN,
    Output,
    Part,
    Worker,
    card_of,
    chunks,
)
from reasonscope.precompute.sweep.checks import starts_in_thought
from reasonscope.precompute.sweep.variants import as_asked
from reasonscope.precompute.tasks.task import Grade, Item, Scorer, Task
from reasonscope.store import Tables
from reasonscope.study import Study


@dataclass(frozen=True)
class Marking:
    scorer: Scorer
    items: dict[str, Item]
    thinking: bool  # the prompt opens a thought
    replies: list[tuple[int, str, str, bool]]  # reply_id, item, text, cut off


def score(marking: Marking, worker: Worker) -> Output:
    @cache  # gentle steering often leaves a reply as it was
    def graded(item: str, text: str, cut_off: bool) -> Grade:
        return marking.scorer.grade(text, marking.items[item], marking.thinking, cut_off)

    with GRADING_TURN:
        grades = {reply_id: graded(*reply) for reply_id, *reply in marking.replies}
    rows = []
    for reply_id, grade in grades.items():
        start, stop = grade.span or (None, None)
        rows.append(
            {"reply_id": reply_id, "answer": grade.answer, "score": grade.score}
            | {"answer_start": start, "answer_stop": stop, "first_answer": grade.first}
        )
    return {"scores": rows}


SCORES_A_PART = 2048


def score_parts(study: Study, results: Tables, task: Task) -> list[Part]:
    unscored = results.arrow(
        """SELECT variant, reply_id, item_id, text, finish = 'length' AS cut_off
        FROM replies ANTI JOIN scores USING (reply_id) ORDER BY variant, item_id, reply_id"""
    )
    thinking = starts_in_thought(card_of(study), study)
    items = {item.id: item for item in task.items}
    parts = []
    for variant, rows in groupby(zip(*unscored.to_pydict().values(), strict=True), itemgetter(0)):
        for chunk in chunks([row[1:] for row in rows], SCORES_A_PART):
            used = {item: as_asked(items[item], variant) for _, item, _, _ in chunk}
            parts.append(Part(score, Marking(task.scorer, used, thinking, list(chunk)), size=0))
    return parts
