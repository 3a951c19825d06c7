"""Compare each task's judged vectors and its strong prompt: with each other, and by category."""

from collections.abc import Iterator, Mapping

from reasonscope.evidence.answers import Answers, Replies
from reasonscope.evidence.categories import by_category
from reasonscope.evidence.ranking import BASELINE, PROMPTING, Entrant, rank
from reasonscope.evidence.stored import Row
from reasonscope.precompute.runtime.stage import Part, Plan, Stage, ready
from reasonscope.precompute.tasks.stored import read_categories
from reasonscope.store import Tables
from reasonscope.study import Study
from reasonscope.vectors import UNSTEERED

FEWEST = 3  # with only one arm beside the baseline, its verdict says all that a ranking would


def _entrants(study: Study, results: Tables, task: str) -> dict[Entrant, Answers]:
    """The arms' greedy test replies. Extra puzzles are left out, as only some arms have them."""
    judged = results.rows("SELECT arm, strength FROM verdicts WHERE task = ? ORDER BY arm", [task])
    if not judged:
        return {}
    replies = Replies(results, task, ["test"], study.tasks[task].direction)
    curves = replies.read([UNSTEERED, *(row["arm"] for row in judged)])
    entrants = [BASELINE, *(Entrant(**row) for row in judged)]
    arms = {each: curves[each.arm][each.strength] for each in entrants}
    if prompted := replies.read([UNSTEERED], [PROMPTING.variant]):
        arms[PROMPTING] = prompted[UNSTEERED][0.0]
    return arms


def _stored(task: str, tables: Mapping[str, list[Row]]) -> Part:
    return ready({name: [{"task": task, **row} for row in rows] for name, rows in tables.items()})


def _rankings(study: Study, results: Tables) -> Iterator[Part]:
    for task in study.tasks:
        if len(arms := _entrants(study, results, task)) >= FEWEST:
            yield _stored(task, rank(arms))


def _categories(study: Study, results: Tables) -> Iterator[Part]:
    for task, spec in study.tasks.items():
        if spec.by_columns and (arms := _entrants(study, results, task)):
            cells = read_categories(results, task, ["test"], spec.by_columns)
            yield _stored(task, {"categories": by_category(arms, cells)})


def plan_ranking(study: Study, results: Tables) -> Plan:
    """Ranks each task that has several vectors, or a vector and a strong prompt."""
    yield list(_rankings(study, results))


def plan_categories(study: Study, results: Tables) -> Plan:
    """Splits each task's scores by the values of its `by` columns."""
    yield list(_categories(study, results))


STAGE = Stage("ranking", plan_ranking, needs=("verdicts",))
CATEGORIES = Stage(
    "categories",
    plan_categories,
    needs=("verdicts",),
    wanted=lambda study: any(task.by_columns for task in study.tasks.values()),
)
