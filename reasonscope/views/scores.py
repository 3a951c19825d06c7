"""What steering did to the scores: the exhibits of Overview, Strength and Compare."""

from dataclasses import replace
from functools import partial
from typing import Any

import pandas as pd

from reasonscope.store import Results
from reasonscope.study import published
from reasonscope.vectors import UNSTEERED
from reasonscope.views import charts
from reasonscope.views.exhibit import Exhibit
from reasonscope.views.formats import cell
from reasonscope.views.wording import clear_moves, counted, estimate, extent, figure, in_points

_FORMATS = {
    **dict.fromkeys(["Unsteered", "Mono", "Complementary", "Strong prompt"], ".1%"),
    **dict.fromkeys(["Score", "Answer found", "Cut off"], ".1%"),
    **{f"{name} answered": ".0%" for name in ("Unsteered", "Mono", "Complementary")},
    "Strength": "+g",
    "Raw coefficient": "+.4g",
}
_CHANGE = ["Change", "Change from", "Change to"]
_UNSCORED = "SELECT 1 FROM generations WHERE task = ? AND score IS NULL LIMIT 1"
_BENCHMARKS = {"JustLogic": "deductive", "DEER": "inductive", "ART": "abductive"}
_STEERED = {"naive": "Mono", "complementary": "Complementary"}


def score_name(run: Results, task: str) -> str:
    """Returns what a task's score is called, as a heading."""
    (about,) = run.rows("FROM scored_tasks WHERE task = ?", [task])
    name = about["score_name"]
    is_rate = about["behaviour"] and not about["continuous"]
    return "Behaviour rate" if is_rate else name[0].upper() + name[1:]


def by_likelihood(run: Results, task: str) -> bool:
    """Returns whether a task only scores its options, so that the model writes no reply."""
    return run.value("SELECT readout FROM tasks WHERE task = ?", [task]) == "likelihood"


def in_sentence(name: str) -> str:
    """Returns a score's name as it stands inside a sentence."""
    return name if name.isupper() else name.lower()


def points(change: float, low: float | None, high: float | None) -> str:
    """Returns a change of a share as text, in points, with its interval."""
    return estimate(change, low, high, "+.1%").replace("%", "")


def trial_name(run: Results, vector: str, task: str) -> str:
    """Returns "vector on task", or the vector alone if it is the task's own or refines that."""
    parent = run.value("SELECT parent FROM judged_vectors WHERE name = ?", [vector])
    return vector if task in (vector, parent) else f"{vector} on {task}"


def chosen_changes(run: Results) -> pd.DataFrame:
    """Returns each judged vector's greedy change on test, at the strength chosen on dev."""
    table = run.frame(
        """SELECT arm AS "Vector", task AS "Task", strength AS "Strength", delta AS "Change",
            delta_low AS "Change from", delta_high AS "Change to", score AS "Score",
            items AS "Items", fixed AS "Fixed", broken AS "Broken"
        FROM effects JOIN judged_arms USING (task, arm, strength) JOIN tasks USING (task)
        WHERE split = 'test' AND variant = 'weak' AND decoding = 'greedy' ORDER BY position, arm"""
    )
    return table.assign(Trial=list(map(partial(trial_name, run), table["Vector"], table["Task"])))


def changes(table: pd.DataFrame, colour: str) -> Exhibit | None:
    """Returns a chart of the rows of `chosen_changes`, coloured by the column `colour`."""
    if table.empty:
        return None
    moves = clear_moves(table["Change from"], table["Change to"])
    none = "No test score changes clearly: every 95% interval includes zero"
    style: dict[str, Any] = {"colour": colour, "value_format": "+.0%", "pick": True}
    return Exhibit(
        "changes",
        f"Of {counted(len(table), 'test score')}, {moves}" if moves else none,
        "Steered minus unsteered on test, at the strength chosen on dev. A gain here may still "
        "be bias or format. Click a point to read its replies.",
        table,
        partial(charts.intervals, table, "Trial", *_CHANGE, **style),
        "Paired 95% intervals, not corrected for their number. Sampled replies are left out.",
    )


def table_one(run: Results, parsed_only: bool = False, beside: str | None = None) -> Exhibit | None:
    """Returns the paper's Table 1, with its published figures for the model `beside`, if any.

    With `parsed_only`, scores are over the replies that have an answer, as in the paper.
    """
    effects = run.rows(
        f"""SELECT e.*, kind FROM effects e JOIN tasks USING (task)
        LEFT JOIN judged_arms USING (task, arm, strength)
        WHERE split = 'test' AND variant IN ('weak', 'strong')
            AND extracts = (SELECT bool_or(extracts) FROM tasks)
            AND (arm = '{UNSTEERED}' OR kind IN ?) ORDER BY position, decoding""",
        [list(_STEERED)],
    )
    if not effects:
        return None
    title, parts = "Over answered replies alone, each score may rest on different items", []
    how = "Beside each score is the share of replies that it rests on."
    if not parsed_only:
        for kind, name in _STEERED.items():
            if len(own := pd.DataFrame(each for each in effects if each["kind"] == kind)):
                moves = clear_moves(own["delta_low"], own["delta_high"]) or "none clearly moved"
                parts.append(f"of {counted(len(own), f'{name.lower()} score')}, {moves}")
        title = "; ".join(parts).capitalize() or "Test scores without steering"
        how = "Changes are in points. A clear one's 95% interval, uncorrected, leaves out zero."
    return Exhibit(
        "table-1",
        title,
        "Test scores as in the paper's Table 1. Mono steers with the task's naive vector, "
        f"complementary with its refinement. {how}",
        _by_setting(run, effects, parsed_only, beside),
        note=f"Rows marked Published are for {beside}. {published.NOTE}" * bool(beside),
        formats=_FORMATS,
    )


def _by_setting(run: Results, effects: list[Any], parsed_only: bool, beside: str | None) -> Any:
    """Returns a frame with a row for each task and decoding, and a column for each setting."""
    decodings = {"greedy": "Greedy", "sampled": f"Sampling@{run.study.get('samples')}"}
    aside = "answered" if parsed_only else "change"
    rows: dict[tuple[str, str], dict[str, Any]] = {}
    for effect in effects:
        task, decoding = effect["task"], effect["decoding"]
        name = task + " (METEOR)" * (score_name(run, task) == "METEOR")
        how = "Likelihood" if by_likelihood(run, task) else decodings[decoding]
        row = rows.setdefault((task, decoding), {"Task": name, "Decoding": how})
        plain = "Strong prompt" if effect["variant"] == "strong" else "Unsteered"
        column = _STEERED.get(effect["kind"], plain)
        row[column] = effect["parsed_score" if parsed_only else "score"]
        if parsed_only:
            row[f"{column} {aside}"] = effect["parse_rate"]
        elif effect["delta"] is not None:
            change, low, high = (effect[f"delta{end}"] for end in ("", "_low", "_high"))
            row[f"{column} {aside}"] = figure(change, low, high, "", points(change, low, high))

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


def _benchmark(run: Results, task: str) -> str | None:
    """Returns the paper's benchmark for this task's kind of reasoning."""
    spec = run.study.get("tasks", {}).get(task, {})
    names = {spec.get("benchmark"), spec.get("puzzles")}
    return next((name for name, kind in _BENCHMARKS.items() if names & {name.lower(), kind}), None)


def swept(run: Results) -> dict[str, list[str]]:
    """Returns, by task, the judged vectors that were tried on it at more than one strength."""
    rows = run.rows(
        """SELECT task, list(arm ORDER BY arm <> task, arm) AS vectors FROM (
            SELECT task, arm FROM effects WHERE arm IN (SELECT name FROM judged_vectors)
            GROUP BY ALL HAVING count(DISTINCT strength) > 1
        ) JOIN tasks USING (task) GROUP BY task, position ORDER BY position"""
    )
    return {row["task"]: row["vectors"] for row in rows}


def curves(run: Results, task: str, vector: str, split: str) -> pd.DataFrame:
    """Returns greedy scores by strength, for a vector and for its parent or its refinement.

    Each curve passes through the unsteered score at strength 0.
    """
    data = run.frame(
        f"""WITH family AS (
            SELECT name FROM judged_vectors WHERE coalesce(parent, name) = (
                SELECT coalesce(parent, name) FROM judged_vectors WHERE name = $vector)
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


def by_strength(run: Results, family: pd.DataFrame, task: str, vector: str, split: str) -> Exhibit:
    """Returns a chart of `family`, a frame from `curves`, with a title about one vector."""
    curve, measure = family[family["Vector"] == vector], score_name(run, task)
    floor = run.value("SELECT floor FROM tasks WHERE task = ?", [task])
    table = family.rename(columns={"Score": measure})
    unsteered = next(iter(curve["Score"][curve["Strength"] == 0]), None)
    lines = partial(charts.curve, table, "Strength", measure, "Score from", "Score to", pick=True)
    read = "greedy decoding. A reply without an answer scores 0."
    if by_likelihood(run, task):
        read = "by likelihood: the answer is the most probable option."
    elif run.value(_UNSCORED, [task]):
        read = "greedy decoding. A reply that the judge gave no score is left out."
    return Exhibit(
        "strength",
        curve_title(curve, measure, split),
        "Bands are 95% intervals, the dashed line is unsteered, and the ring marks the strength "
        "chosen on dev. Click a point to read its replies.",
        table,
        partial(lines, colour="Vector", baseline=unsteered, ring="Chosen on dev", y_format=".0%"),
        f"{run.run['model']}, {extent(curve['Items'], ',')} {split} items, {read}"
        + (f" A reply with no content scores {floor:.0%}." if floor else ""),
    )


def curve_title(curve: pd.DataFrame, measure: str, split: str) -> str:
    """Returns what the chosen strength did. Chance alone would flatter the best point."""
    chosen = curve[curve["Chosen on dev"]]
    if chosen.empty:
        return f"{measure} on {split} by strength"
    point = chosen.iloc[0]
    strength = cell(point["Strength"], "+g")
    if split == "dev":  # picked for looking best here, so its interval is no test
        return f"Dev chose strength {strength} for {point['Vector']}; only test can judge it"
    way = "rises" if point["Change from"] > 0 else "falls" if point["Change to"] < 0 else None
    change = points(*point[_CHANGE])
    return (
        f"With {point['Vector']} at its chosen strength, {strength}, "
        f"{in_sentence(measure)} "
        f"{way or 'shows no clear change'} on test: {change} points"
    )


def strengths(curve: pd.DataFrame) -> Exhibit:
    """Returns a table of one vector's score and its change at each strength."""
    table = curve[["Strength", "Raw coefficient", "Score"]].copy()
    changes = [in_points(*row) for row in curve[_CHANGE].to_numpy(float)]
    table["Change in points (paired 95% interval)"] = changes
    return Exhibit(
        "strengths",
        f"Across the strengths, the score is {extent(curve['Score'], '.1%')}",
        "Changes are from no steering.",
        table,
        note="What is added is the raw coefficient times the stored weights. For an extracted "
        "vector, its length is the strength times the median residual norm.",
        formats=_FORMATS,
    )


def answers_found(curve: pd.DataFrame) -> tuple[Exhibit, Exhibit]:
    """Returns a table and a chart of how often one vector's replies have an answer."""
    found = curve["Answer found"]
    where = f"least often at strength {cell(curve['Strength'][found.idxmin()], 'g')}"
    title = f"An answer is found in {found.min():.0%} to {found.max():.0%} of replies, {where}"
    if found.min() == found.max():
        title = f"An answer is found in {found.min():.0%} of replies at every strength"
    plain = strengths(curve)
    table = plain.table.join(curve[["Answer found", "Cut off"]])
    how = "A score that moves with the last two columns may reflect format, not reasoning."
    shares = curve.melt("Strength", ["Answer found", "Cut off"], "Replies", "Share of replies")
    chart = partial(charts.share_curve, shares, "Strength", "Share of replies", colour="Replies")
    return (
        replace(plain, title=title, how=how, table=table),
        Exhibit(
            "replies", title, "A reply is cut off when it hits the token limit.", shares, chart
        ),
    )
