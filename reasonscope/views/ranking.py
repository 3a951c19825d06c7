"""Which vector does best on a task, and whether it beats simply prompting."""

from functools import partial
from itertools import groupby
from typing import Any

import pandas as pd

from reasonscope.errors import UserError
from reasonscope.evidence.ranking import LEVEL
from reasonscope.store import Results
from reasonscope.vectors import UNSTEERED
from reasonscope.views import charts, further_scores, scores
from reasonscope.views.exhibit import Exhibit
from reasonscope.views.formats import cell, to_text
from reasonscope.views.wording import bracketed, counted, extent, figure, in_points

NOTHING = (
    "There is nothing to rank: no task has two judged vectors, or one and a strong prompt. "
    "List several methods in a contrast, or give the task a strong_prompt."
)
# What a row of `ranking` or `categories` is called.
NAME = f"""CASE WHEN arm <> '{UNSTEERED}' THEN arm WHEN variant = 'strong' THEN 'Strong prompt'
    ELSE 'No steering' END"""

_ENDS = ("", "_low", "_high")
_ROWS = f"""
SELECT task, rank, {NAME} AS vector, method, layers, r.strength, verdict, r.measure, direction,
    value, value_low, value_high, e.items, score, score_low, score_high, tied_with
FROM ranking r JOIN tasks t USING (task)
LEFT JOIN (FROM effects WHERE split = 'test' AND decoding = 'greedy') e
    USING (task, arm, variant, strength)
LEFT JOIN (SELECT task, arm, verdict FROM verdicts) USING (task, arm)
LEFT JOIN (
    SELECT name AS arm, min(method) AS method, list(DISTINCT layer ORDER BY layer) AS layers
    FROM vectors GROUP BY name
) USING (arm)
ORDER BY t.position, rank
"""
TESTS = f"""
WITH named AS (SELECT task, rank, {NAME} AS vector FROM ranking)
SELECT t.task, a.vector, b.vector AS other, t.* EXCLUDE (task, rank, other_rank)
FROM ranking_tests t JOIN named a USING (task, rank)
JOIN named b ON (b.task, b.rank) = (t.task, other_rank)
ORDER BY t.task, t.rank, other_rank
"""


def tasks(run: Results) -> list[str]:
    """Returns the tasks that have a ranking."""
    return run.column("SELECT task FROM tasks SEMI JOIN ranking USING (task) ORDER BY position")


def why_none(run: Results) -> str:
    """Returns why a run has no ranking, and what would make one."""
    return run.missing("ranking") or NOTHING


def rows(run: Results) -> list[dict[str, Any]]:
    """Returns every task's rows in order, with their further scores."""
    further = further_scores.columns(run, "test")
    arms = run.rows("SELECT task, rank, arm, variant, strength FROM ranking")
    added = {(task, rank): further[task, *arm] for task, rank, *arm in map(dict.values, arms)}
    return [row | added[row["task"], row["rank"]] for row in run.rows(_ROWS)]


def frame(run: Results) -> pd.DataFrame:
    """Returns `rows` as a frame, which has its columns even without any."""
    return pd.DataFrame(rows(run)) if tasks(run) else run.frame(_ROWS)


def table(run: Results, task: str) -> Exhibit:
    """Returns a task's ranking as a compact table."""
    own = _of_task(run, task)
    score = scores.score_name(run, task)
    shown = {
        "Rank": own["rank"],
        "Vector": list(map(_with_method, own["vector"], own["method"])),
        "Verdict": own["verdict"],
    }
    if own["measure"][0] == "discrimination":
        shown["AUC"] = [
            None if pd.isna(v) else figure(v, a, b, ".3f") for v, a, b in _ends(own, "value")
        ]
    shown[f"{score} (%)"] = [in_points(v, a, b, ".1f") for v, a, b in _ends(own, "score")]
    further = {
        further_scores.label(column.removesuffix("_score")): own[column]
        for column in own.columns[own.columns.str.endswith("_score")]
    }
    sets = further_scores.alike({score: own["score"]} | further)
    shown |= {f"{name} (%)": 100 * further[name] for name in sets if name != score}
    same = "".join(f" Here {' = '.join([name, *rest])}." for name, rest in sets.items() if rest)
    # These come last, as a narrow screen shows only the first columns.
    shown["Tied with"] = own["tied_with"].map(_ranges)
    shown["Layer"] = own["layers"].map(_ranges)
    shown["Strength"] = own["strength"].where(own["strength"] != 0)
    data = pd.DataFrame(shown)
    return Exhibit(
        f"ranking-{tasks(run).index(task) + 1}",
        _title(own),
        f"{_order(own, score)} A row is tied with those that a paired test does not tell it from, "
        f"at {LEVEL} after Holm's correction. Only a verdict says whether a gain is real.",
        data,
        note=f"{run.run['model']}, {extent(own['items'], ',')} test items. Brackets hold each "
        f"row's own 95% interval; rows whose intervals overlap may still differ.{same}",
        formats=dict.fromkeys(data, ".1f") | {"Rank": "d", "Strength": "+g"},
    )


def written(run: Results, task: str | None, latex: bool) -> str:
    """Returns a task's `table` as Markdown or LaTeX. The task may be None if only one is ranked."""
    if not (ranked := tasks(run)):
        raise UserError(why_none(run))
    if task not in ranked and (task or len(ranked) > 1):
        raise UserError(f"Name one of the tasks that have a ranking: {', '.join(ranked)}.")
    shown = table(run, task or ranked[0])
    return shown.latex() if latex else to_text(shown.table, shown.formats)


def chart(run: Results, task: str) -> Exhibit:
    """Returns the measure that orders a task's rows, as a chart over their full figures."""
    own = _of_task(run, task).dropna(axis="columns", how="all").drop(columns="direction")
    is_auc = own["measure"][0] == "discrimination"
    measure = "Discrimination (AUC)" if is_auc else scores.score_name(run, task)
    data = own.assign(
        layers=own["layers"].map(_ranges),
        tied_with=own["tied_with"].map(_ranges),
        verdict=own["verdict"].fillna("unsteered"),
    ).rename(columns={"value": measure})
    drawn = data[["vector", measure, "value_low", "value_high", "verdict"]]
    baseline = next(iter(data[measure][data["vector"] == "No steering"]))
    style = {"colour": "verdict", "baseline": baseline, "value_format": ".2f" if is_auc else ".0%"}
    return Exhibit(
        "ranking-figures",
        f"{measure} runs from {extent(data[measure], '.3f' if is_auc else '.1%')}",
        "Each row with its 95% interval, coloured by its verdict. The dashed line is no steering.",
        data,
        partial(charts.intervals, drawn, *drawn.columns[:4], **style),
        "The CSV holds every figure of the ranking in full.",
    )


def pairs(run: Results, task: str) -> Exhibit:
    """Returns a task's paired tests."""
    own = run.frame(TESTS).query("task == @task").drop(columns="task")
    data = bracketed(own, ("difference", "difference_low", "difference_high"), "+.3f")
    return Exhibit(
        "ranking-tests",
        f"{(own['p_holm'] < LEVEL).sum()} of {counted(len(own), 'pair')} differ",
        "The vector minus the other, on the same test items. The 95% intervals are not corrected.",
        data.rename(columns={"p_holm": "Corrected p"}),
        formats=dict.fromkeys(["p", "Corrected p"], ".2g"),
    )


def _of_task(run: Results, task: str) -> pd.DataFrame:
    return pd.DataFrame(row for row in rows(run) if row["task"] == task)


def _title(own: pd.DataFrame) -> str:
    """Names a leader only if the tests tell it from no steering."""
    ranked = own[own["value"].notna()].to_dict("records")
    task, plain = own["task"][0], own[own["vector"] == "No steering"].iloc[0]
    clear = [row for row in ranked if row["rank"] not in (plain["rank"], *plain["tied_with"])]
    ahead = [row for row in clear if row["rank"] < plain["rank"]]
    behind = [row for row in clear if row["rank"] > plain["rank"]]
    if not plain["direction"]:
        ends = [*ahead[:1], *behind[-1:]]
        ways = ["raises" if row["value"] > plain["value"] else "lowers" for row in ends]
        moves = [f"{_named(row)} {way} it most" for row, way in zip(ends, ways, strict=True)]
        return f"On {task}, " + (
            f"the behaviour moves: {' and '.join(moves)}"
            if moves
            else "nothing clearly moves the behaviour"
        )
    if not ahead:
        return f"On {task}, nothing does clearly better than no steering"
    first = ranked[0]
    if first is not ahead[0]:
        return f"On {task}, {_named(ahead[0])} does clearly better than no steering"
    tied = counted(len(first["tied_with"]), "other row")
    lead = f"tied with {tied}" if first["tied_with"] else "clearly ahead of all the others"
    return f"On {task}, {_named(first)} comes first, {lead}"


def _named(row: dict[Any, Any]) -> str:
    return "the strong prompt" if pd.isna(row["verdict"]) else f"{row['vector']} ({row['verdict']})"


def _order(own: pd.DataFrame, score: str) -> str:
    is_auc, direction = own["measure"][0] == "discrimination", own["direction"][0]
    by = "discrimination (AUC)" if is_auc else scores.in_sentence(score)
    first = {1: "highest first", -1: "lowest first", 0: "with the largest move first"}
    return (
        f"Rows are in order of {by}, {first[direction]}."
        + " Rows below no steering move the behaviour the other way." * (not direction)
        + " A preference for a label, position, word or length cannot move the AUC." * is_auc
    )


def _with_method(vector: str, method: str | None) -> str:
    said = pd.isna(method) or vector.endswith(f".{method}")
    return vector if said else f"{vector} ({str(method).replace('_', ' ')})"


def _ends(own: pd.DataFrame, name: str) -> Any:
    return own[[name + end for end in _ENDS]].to_numpy(float)


def _ranges(numbers: list[int] | None) -> str:
    """Returns rising numbers as text in which each run is a range, or a dash without any."""
    runs = groupby(enumerate(numbers or ()), lambda pair: pair[1] - pair[0])
    spans = ([str(number) for _, number in run] for _, run in runs)
    return ", ".join("–".join(dict.fromkeys([span[0], span[-1]])) for span in spans) or cell(None)
