"""Which of a run's vectors have the most to show, so that pages and reports can lead with them."""

from collections.abc import Iterable, Mapping

from reasonscope.evidence import verdict
from reasonscope.evidence.stored import Figures, read_figures
from reasonscope.store import Tables

_LABELS = [
    *verdict.CLAIMS,
    verdict.READOUT,
    verdict.BIAS,
    verdict.HARMS,
    verdict.FORMAT,
    verdict.NO_EVIDENCE,
]
# Before the verdicts, only the scores can tell. The end of an interval nearer zero is what is sure.
_BY_SCORE = """SELECT task, arm FROM judged_arms JOIN tasks USING (task) LEFT JOIN (
    FROM effects WHERE split = 'test' AND variant = 'weak' AND decoding = 'greedy'
) USING (task, arm, strength)
ORDER BY greatest(delta_low, -delta_high) DESC NULLS LAST, position, arm"""


def best_first(results: Tables) -> list[tuple[str, str]]:
    """Returns each judged vector on each of its tasks, as (task, vector), the most telling first.

    Claims lead and verdicts of no evidence trail. Within a label, the larger effect comes first.
    Pairs that have no verdict yet follow, by how surely their test score moved.
    """
    judged = [figures.key for figures in sorted(read_figures(results), key=rank)]
    others = [(row["task"], row["arm"]) for row in results.rows(_BY_SCORE)]
    return list(dict.fromkeys(judged + others))


def ordered(results: Tables, vectors: Mapping[str, Iterable[str]]) -> dict[str, list[str]]:
    """Returns these vectors by task, with both the tasks and their vectors as in `best_first`.

    Those that are not judged keep their order, after the others.
    """
    place = {pair: n for n, pair in enumerate(best_first(results))}
    pairs = [(task, vector) for task, own in vectors.items() for vector in own]
    found: dict[str, list[str]] = {}
    for task, vector in sorted(pairs, key=lambda pair: place.get(pair, len(place))):
        found.setdefault(task, []).append(vector)
    return found


def rank(figures: Figures) -> tuple[int, float]:
    """Returns a key that sorts verdicts with the most telling first."""
    row = figures.verdict
    change = (figures.cause or figures.get(row["criterion"])).get("change") or 0.0
    label = _LABELS.index(row["verdict"]) if row["verdict"] in _LABELS else len(_LABELS)
    return label, -abs(change)
