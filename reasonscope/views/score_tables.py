"""What steering did to the scores: the tables and sentences of Overview, Strength and Compare."""

from typing import Any

import pandas as pd

from reasonscope.store import Results
from reasonscope.study import published
from reasonscope.vectors import UNSTEERED
from reasonscope.views.formats import cell
from reasonscope.views.wording import clear_moves, counted, estimate

# Controls, ablations and a layer sweep's candidates are shown with the evidence that they serve.
FEATURED = "role = 'judged'"
FORMATS = {
    **dict.fromkeys(["Unsteered", "Mono", "Complementary", "Strong prompt"], ".1%"),
    **dict.fromkeys(["Score", "Answer found", "Cut off"], ".1%"),
    "Strength": "+g",
    "Raw coefficient": "+.4g",
}

_BENCHMARKS = {"JustLogic": "deductive", "DEER": "inductive", "ART": "abductive"}
_STEERED = {"naive": "Mono", "complementary": "Complementary"}


def score_name(run: Results, task: str) -> str:
    return run.value(
        """SELECT CASE WHEN behaviour THEN 'Behaviour rate'
            WHEN scoring = 'meteor' THEN 'METEOR' ELSE 'Accuracy' END FROM tasks WHERE task = ?""",
        [task],
    )


def points(change: float, low: float | None, high: float | None) -> str:
    """A change of a share, in points, with its interval."""
    return estimate(change, low, high, "+.1%").replace("%", "")


def trial_name(vector: str, task: str) -> str:
    return vector if vector.split("/")[0] == task else f"{vector} on {task}"


def changes(run: Results) -> pd.DataFrame:
    """Each featured vector's greedy change on test, at the strength chosen on dev."""
    data = run.frame(
        f"""SELECT arm AS "Vector", task AS "Task", strength AS "Strength", delta AS "Change",
            delta_low AS "Change from", delta_high AS "Change to", score AS "Score",
            items AS "Items", fixed AS "Fixed", broken AS "Broken"
        FROM effects JOIN tasks USING (task)
        WHERE chosen AND split = 'test' AND variant = 'weak' AND decoding = 'greedy' AND EXISTS (
            FROM vectors v WHERE name = arm AND {FEATURED}
            AND (kind = 'imported' OR coalesce(v.task, effects.task) = effects.task))
        ORDER BY position, arm"""
    )
    return data.assign(Trial=list(map(trial_name, data["Vector"], data["Task"])))


def changes_title(data: pd.DataFrame) -> str:
    if moves := clear_moves(data["Change from"], data["Change to"]):
        return f"Of {counted(len(data), 'test score')}, {moves}"
    return "No test score changes clearly: every 95% interval includes zero"


def _table_one_effects(run: Results) -> list[dict[str, Any]]:
    return run.rows(
        f"""SELECT e.*, kind FROM effects e JOIN tasks t USING (task)
        LEFT JOIN (SELECT DISTINCT name, task, kind FROM vectors WHERE {FEATURED}) v
            ON v.name = arm AND v.task = e.task
        WHERE split = 'test' AND variant IN ('weak', 'strong')
            AND extracts = (SELECT bool_or(extracts) FROM tasks)
            AND (arm = '{UNSTEERED}' OR chosen AND kind IN ('naive', 'complementary'))
        ORDER BY position, decoding"""
    )


def table_one(run: Results, parsed_only: bool = False, beside: str | None = None) -> pd.DataFrame:
    """The paper's Table 1, with its published figures for the model `beside` if one is named."""
    decodings = {"greedy": "Greedy", "sampled": f"Sampling@{run.study.get('samples')}"}
    aside = "answered" if parsed_only else "change"
    rows: dict[tuple[str, str], dict[str, Any]] = {}
    for effect in _table_one_effects(run):
        task, decoding = effect["task"], effect["decoding"]
        name = task + " (METEOR)" * (score_name(run, task) == "METEOR")
        row = rows.setdefault((task, decoding), {"Task": name, "Decoding": decodings[decoding]})
        plain = "Strong prompt" if effect["variant"] == "strong" else "Unsteered"
        column = _STEERED.get(effect["kind"], plain)
        row[column] = effect["parsed_score" if parsed_only else "score"]
        if parsed_only:
            row[f"{column} {aside}"] = cell(effect["parse_rate"], ".0%")
        elif effect["delta"] is not None:
            row[f"{column} {aside}"] = points(*(effect[f"delta{k}"] for k in ("", "_low", "_high")))

    table = []
    for (task, decoding), row in rows.items():
        table.append(row | ({"Source": "This run"} if beside else {}))
        if beside and (benchmark := _benchmark(run, task)):
            figures = published.scores(beside, decoding)[_BENCHMARKS[benchmark]]
            labels = {
                "Task": row["Task"],
                "Decoding": row["Decoding"].replace(decodings["sampled"], "Sampling@5"),
                "Source": f"Published: {benchmark}" + ", METEOR" * (benchmark == "DEER"),
            }
            table.append(labels | figures.rename({UNSTEERED: "Unsteered"} | _STEERED).to_dict())
    order = ["Task", "Decoding", "Source", "Unsteered", f"Unsteered {aside}"]
    order += [column + end for column in _STEERED.values() for end in ("", f" {aside}")]
    frame = pd.DataFrame(table)
    return frame[[column for column in [*order, "Strong prompt"] if column in frame]]


def table_one_title(run: Results, parsed_only: bool = False) -> str:
    if parsed_only:
        return "Over answered replies alone, each score may rest on different items"
    effects = pd.DataFrame(_table_one_effects(run))
    parts = []
    for kind, name in _STEERED.items():
        if len(own := effects[effects["kind"] == kind]):
            moves = clear_moves(own["delta_low"], own["delta_high"]) or "none clearly moved"
            parts.append(f"of {counted(len(own), f'{name.lower()} score')}, {moves}")
    return "; ".join(parts).capitalize() or "Test scores without steering"


def _benchmark(run: Results, task: str) -> str | None:
    """The paper's benchmark for this task's kind of reasoning."""
    spec = run.study.get("tasks", {}).get(task, {})
    names = {spec.get("benchmark"), spec.get("puzzles")}
    return next((name for name, kind in _BENCHMARKS.items() if names & {name.lower(), kind}), None)


def swept(run: Results) -> dict[str, list[str]]:
    """By task, the featured vectors that were tried on it at more than one strength."""
    rows = run.rows(
        f"""SELECT task, list(arm ORDER BY arm <> task, arm) AS vectors FROM (
            SELECT task, arm FROM effects WHERE arm IN (SELECT name FROM vectors WHERE {FEATURED})
            GROUP BY ALL HAVING count(DISTINCT strength) > 1
        ) JOIN tasks USING (task) GROUP BY task, position ORDER BY position"""
    )
    return {row["task"]: row["vectors"] for row in rows}


def chosen_strength(run: Results, task: str, vector: str) -> float | None:
    return run.value("SELECT strength FROM choices WHERE task = ? AND arm = ?", [task, vector])


def curves(run: Results, task: str, vector: str, split: str) -> pd.DataFrame:
    """Greedy scores by strength, of a vector and its refinement. Each passes through unsteered."""
    data = run.frame(
        f"""WITH family AS (
            SELECT DISTINCT name FROM vectors WHERE {FEATURED} AND (name = $vector
                OR kind <> 'imported' AND task = (SELECT any_value(task) FROM vectors
                    WHERE name = $vector AND kind <> 'imported'))
        ), tried AS (
            FROM effects WHERE task = $task AND split = $split AND variant = 'weak'
                AND decoding = 'greedy'
        )
        SELECT name AS "Vector", strength AS "Strength", score AS "Score",
            score_low AS "Score from", score_high AS "Score to", delta AS "Change",
            delta_low AS "Change from", delta_high AS "Change to", parse_rate AS "Answer found",
            cut_off AS "Cut off", items AS "Items", chosen AS "Chosen on dev"
        FROM family JOIN tried ON arm IN (name, '{UNSTEERED}')
        WHERE name IN (SELECT arm FROM tried) ORDER BY name, strength""",
        {"task": task, "vector": vector, "split": split},
    )
    # The view reads every reply, so it is asked for whole: the answer then serves every curve.
    rows = run.rows("SELECT arm, strength, avg(coefficient) AS raw FROM arms GROUP BY ALL")
    raw = {(row["arm"], row["strength"]): row["raw"] for row in rows}
    points = zip(data["Vector"], data["Strength"], strict=True)
    data.insert(2, "Raw coefficient", [raw.get(point, 0.0) for point in points])
    return data


def curve_title(curve: pd.DataFrame, measure: str, split: str) -> str:
    """What the chosen strength did; never the best point, which chance alone would flatter."""
    chosen = curve[curve["Chosen on dev"]]
    if chosen.empty:
        return f"{measure} on {split} by strength"
    point = chosen.iloc[0]
    strength = cell(point["Strength"], "+g")
    if split == "dev":  # picked for looking best here, so its interval is no test
        return f"Dev chose strength {strength} for {point['Vector']}; only test can judge it"
    way = "rises" if point["Change from"] > 0 else "falls" if point["Change to"] < 0 else None
    change = points(*point[["Change", "Change from", "Change to"]])
    return (
        f"With {point['Vector']} at its chosen strength, {strength}, "
        f"{measure if measure.isupper() else measure.lower()} "
        f"{way or 'shows no clear change'} on test: {change} points"
    )


def by_strength(curve: pd.DataFrame) -> pd.DataFrame:
    table = curve[["Strength", "Raw coefficient", "Score", "Answer found", "Cut off"]].copy()
    changes = zip(curve["Change"], curve["Change from"], curve["Change to"], strict=True)
    texts = [None if pd.isna(change[0]) else points(*change) for change in changes]
    table.insert(3, "Change in points (paired 95% interval)", texts)
    return table


def reply_health(curve: pd.DataFrame) -> pd.DataFrame:
    return curve.melt("Strength", ["Answer found", "Cut off"], "Replies", "Share of replies")


def health_title(curve: pd.DataFrame) -> str:
    worst = curve.loc[curve["Answer found"].idxmin()]
    if worst["Answer found"] == curve["Answer found"].max():
        return f"An answer is found in {worst['Answer found']:.0%} of replies at every strength"
    return (
        f"An answer is found in {worst['Answer found']:.0%} to {curve['Answer found'].max():.0%} "
        f"of replies, least often at strength {cell(worst['Strength'], 'g')}"
    )
