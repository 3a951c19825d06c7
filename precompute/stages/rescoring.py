"""Score the replies of a results file anew, into another file, without its model or its parts."""

from collections.abc import Iterator
from pathlib import Path

from reasonscope import schema, store
from reasonscope.disk import writing
from reasonscope.errors import UserError
from reasonscope.precompute.runtime.folder import to_arrow
from reasonscope.precompute.scorers.grader import Grader
from reasonscope.precompute.stages import judges
from reasonscope.precompute.sweep.effects import effect_tables
from reasonscope.precompute.sweep.scoring import check_fit, named_grader, score_requests
from reasonscope.precompute.tasks.stored import read_task
from reasonscope.precompute.tasks.task import Task
from reasonscope.study import Study
from reasonscope.thoughts import THINK
from reasonscope.vectors import UNSTEERED

# The chat template is not at hand. If it opens a thought, replies close one that they never opened.
_THINKING = f"""
SELECT avg((contains(text, $ends) AND NOT contains(text, $opens))::INTEGER) > 0.5 FROM replies
WHERE arm = '{UNSTEERED}' AND (finish = 'stop' OR contains(text, $ends))
"""
_FORGET = (
    "DELETE FROM other_effects WHERE task = $1 AND name = $2",
    """DELETE FROM other_scores
    WHERE name = $2 AND reply_id IN (SELECT reply_id FROM replies WHERE task = $1)""",
)


def rescore(results: store.Results, study: Study, out: Path) -> None:
    """Write a copy of `results` to `out`, with each scorer of the study as a further score.

    The main scores stay, because the strengths and the verdicts were chosen by them.
    """
    wanted = list(_wanted(results, study))
    if not wanted:
        raise UserError("The study names no new scorer. Add one to a task's scorer or scores.")
    thinking = bool(results.value(_THINKING, {"opens": THINK.opens, "ends": THINK.ends}))
    with writing.output(out) as draft, store.connect(draft) as con:
        judges.try_each(study)

        def add(table: str, rows: object) -> None:
            con.from_arrow(to_arrow(table, rows)).insert_into(table)

        schema.create(con)
        for table in schema.tables():
            if table.startswith("_"):
                con.execute(f'DROP TABLE "{table}"')
            else:
                add(table, results.arrow(f'FROM "{table}"'))
        con.execute("UPDATE run SET format = ?", [schema.FORMAT])
        con.execute("DELETE FROM notes WHERE kind = 'unscored'")
        copy = store.Tables(con)
        for task, grader in wanted:
            for statement in _FORGET:
                con.execute(statement, [task.name, grader.kind])
            for request in score_requests(copy, task, grader, thinking, True, "FROM replies"):
                add("other_scores", request.rows())
            add("other_effects", effect_tables(copy, task.name)["other_effects"])
            rubric = f" Its rubric: {grader.judge.rubric}" if grader.judge else ""
            said = (
                "again after the run. Tables and charts show the new scores, but the strengths, "
                "the verdicts and the findings' figures rest on its earlier scores"
                if grader.kind in results.study["tasks"][task.name].get("scores", ())
                else "after the run, so no strength or verdict rests on it"
            )
            message = f"On {task.name}, the further score {grader.kind} was given {said}.{rubric}"
            add("notes", [{"task": task.name, "kind": "rescored", "message": message}])
        add("notes", judges.unscored_notes(copy))


def _wanted(results: store.Results, study: Study) -> Iterator[tuple[Task, Grader]]:
    """Each of the study's scorers with its task, except a main judge that has not changed."""
    written = results.column("SELECT task FROM tasks WHERE readout = 'generation' ORDER BY 1")
    for name, spec in study.tasks.items():
        if spec.readout != "generation" or not (spec.scorer or spec.scores):
            continue
        if name not in written:
            raise UserError(
                f"{results.path} has no written replies to a task {name}. It has them for: "
                f"{', '.join(written) or 'none'}."
            )
        task = read_task(results, name)
        for scorer in dict.fromkeys(filter(None, (spec.scorer, *spec.scores))):
            check_fit(grader := named_grader(study, name, scorer), task)
            if not (grader.judge and grader.judge == task.scorer.judge):
                yield task, grader
