"""Try the judges before any long work, and say at the end how many replies they left unscored."""

from reasonscope.clients.chat import key_for
from reasonscope.errors import UserError, located
from reasonscope.precompute.runtime.stage import Plan, Stage, digest, ready
from reasonscope.precompute.scorers.judge import advice, ask, question, read_score
from reasonscope.precompute.stages.items import load_tasks
from reasonscope.precompute.sweep.scoring import check_fit, further_graders
from reasonscope.precompute.tasks.task import Item
from reasonscope.store import Tables
from reasonscope.study import Study
from reasonscope.study.scorers import Judge

_ASKED = [{"role": "user", "content": "What is the capital of France?"}]
_SAMPLE = Item(id="trial", split="test", group="trial", gold="Paris", weak=_ASKED)

_UNSCORED = """
SELECT task, name, count(*) - count(score) AS unscored, count(*) AS replies FROM (
    SELECT task, scoring AS name, score FROM generations JOIN tasks USING (task)
    UNION ALL SELECT task, name, score FROM replies JOIN other_scores USING (reply_id)
) GROUP BY ALL HAVING unscored > 0 ORDER BY ALL
"""


def used(study: Study) -> dict[str, Judge]:
    """Return the judges that some task or training names, by name."""
    named = {name for spec in study.tasks.values() for name in (spec.scorer, *spec.scores)}
    named |= {spec.scorer for spec in study.trained.values()}
    return {name: judge for name, judge in study.scorers.items() if name in named}


def check(study: Study) -> None:
    """Refuse a judge that has no key, and a further scorer that is unknown or fits no task."""
    for name, judge in used(study).items():
        with located(f"scorers.{name}"):
            key_for(judge.base_url)
    graders = {task: found for task in study.tasks if (found := further_graders(study, task))}
    for name, task in load_tasks(study).items() if graders else ():
        for grader in graders.get(name, ()):
            check_fit(grader, task)


def try_each(study: Study) -> None:
    """Have each judge score a sample. It is asked anew for each study, but not on a resume."""
    for name, judge in used(study).items():
        with located(f"The trial call of scorers.{name}"):
            prompt = question(judge, _SAMPLE, "The capital of France is Paris.")
            [answer] = ask(judge, [prompt], tag=digest(study))
            if read_score(judge, answer) is None:
                raise UserError(advice(judge, answer))


def unscored_notes(results: Tables) -> list[dict[str, str]]:
    """Return a row of `notes` for each task and judge that left replies without a score."""
    message = (
        "On {task}, the judge {name} gave no score to {unscored:,} of {replies:,} replies. They "
        "are left out of its figures, and are not counted as 0."
    )
    return [
        {"task": row["task"], "kind": "unscored", "message": message.format(**row)}
        for row in results.rows(_UNSCORED)
    ]


def plan(study: Study, results: Tables) -> Plan:
    """Yield one round, which stores the notes."""
    yield [ready({"notes": unscored_notes(results)})]


STAGE = Stage("unscored", plan, needs=("sweep",), wanted=used, uses=("verdicts",))
