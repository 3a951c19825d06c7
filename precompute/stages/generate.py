"""Strong and weak replies to the train items, their pooled activations, and the pairs."""

from reasonscope.precompute.runtime.stage import Plan, Stage, ready
from reasonscope.precompute.stages import judges
from reasonscope.precompute.sweep.replay import pooled_span
from reasonscope.precompute.sweep.replies import Pooling
from reasonscope.precompute.sweep.trials import Ask, answer
from reasonscope.store import Tables
from reasonscope.study import Study

# The scored train replies that have pooled activations, each compared with its task's thresholds.
POOLED = """
SELECT task, item_id, variant, sample, reply_id,
    score >= (scorer ->> 'success')::DOUBLE AS success,
    score < (scorer ->> 'failure')::DOUBLE AS failure
FROM generations JOIN tasks USING (task) SEMI JOIN _activations USING (reply_id)
WHERE score IS NOT NULL
"""

_PAIRS = f"""
SELECT task, item_id,
    arg_min(reply_id, sample) FILTER (variant = 'strong' AND success) AS strong_reply,
    arg_min(reply_id, sample) FILTER (variant = 'weak' AND failure) AS weak_reply
FROM ({POOLED}) GROUP BY ALL
HAVING strong_reply IS NOT NULL AND weak_reply IS NOT NULL ORDER BY ALL
"""


def train_asks(study: Study, task: str) -> list[Ask]:
    """The replies among which a task's pairs are sought."""
    samples = range(study.extraction.samples + 1)
    return [Ask(task, "train", variant=variant, samples=samples) for variant in ("strong", "weak")]


def plan(study: Study, results: Tables) -> Plan:
    """Yield the rounds that answer and score the train items, and then one that pairs them."""
    tasks = results.column("SELECT task FROM tasks WHERE extracts ORDER BY position")
    asks = [ask for task in tasks for ask in train_asks(study, task)]
    yield from answer(study, results, asks, Pooling(study.layers, pooled_span(study)))
    yield [ready({"pairs": results.arrow(_PAIRS)})]


# Every run that scores a reply passes through this stage, so it is the one that tries the judges.
STAGE = Stage("generate", plan, needs=("items",), check=judges.check, fetch=judges.try_each)
