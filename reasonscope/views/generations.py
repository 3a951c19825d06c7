"""Finding replies. Filters run in DuckDB, and only the replies on show have their text read."""

import json
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd

from reasonscope.store import Results
from reasonscope.vectors import UNSTEERED
from reasonscope.views.formats import cell
from reasonscope.views.scores import by_likelihood

# `a` is the reply and `b` its baseline: the same item and sample, as a rule without steering.
OUTCOMES = {
    "all": "true",
    "fixed": "a.score > b.score",
    "broken": "a.score < b.score",
    "unparsed": "a.answer IS NULL AND a.score IS NOT NULL",
    "truncated": "a.finish = 'length'",
    "unscored": "a.score IS NULL",
}
_VARIANTS = {
    "weak": "",
    "strong": ", strong prompt",
    "swapped": ", options swapped",
    "crossed": ", under another question",
}


@dataclass(frozen=True)
class Arm:
    """One way of answering a task's items."""

    task: str
    split: str
    arm: str = UNSTEERED
    strength: float = 0.0
    variant: str = "weak"
    sample: int = 0

    @property
    def baseline(self) -> "Arm":
        """The unsteered arm that this one is compared with."""
        variant = self.variant.replace("strong", "weak")
        return replace(self, arm=UNSTEERED, strength=0.0, variant=variant)

    @property
    def label(self) -> str:
        """The vector, its strength and the prompt's variant, in words."""
        at = f" at {cell(self.strength, '+g')}" if self.strength else ""
        return f"{self.arm}{at}{_VARIANTS.get(self.variant, '')}"


@dataclass(frozen=True)
class ScoredReply:
    """A stored reply, with the answer that was read from it."""

    arm: Arm
    text: str
    answer: str | None
    score: float | None  # None where a judge gave none
    marks: list[tuple[int, int]]  # where the answer is in the text
    truncated: bool
    further: dict[str, float | None]  # by name


def arms(run: Results) -> pd.DataFrame:
    """Returns every `Arm` as a row. A task's own vectors come first, and test before dev."""
    return run.frame(
        f"""SELECT a.*, (task, arm, strength) IN (SELECT task, arm, strength FROM choices) AS chosen
        FROM (SELECT DISTINCT task, split, arm, strength, variant, sample FROM replies) a
        JOIN tasks USING (task) LEFT JOIN (SELECT name, parent FROM judged_vectors) ON name = arm
        ORDER BY position, coalesce(parent, arm) <> task,
            parent IS NOT NULL OR name IS NULL AND arm <> '{UNSTEERED}', arm = '{UNSTEERED}',
            count(DISTINCT strength) OVER (PARTITION BY task, arm) DESC, arm,
            list_position(['test', 'dev'], split), variant DESC, strength, sample"""
    )


def rivals(every: pd.DataFrame, arm: Arm) -> dict[str, Arm]:
    """Returns, by name, the other vectors that answered as `arm` did, at their chosen strengths.

    `every` is the frame from `arms`.
    """
    alike = every[every["chosen"] & (every["arm"] != arm.arm)]
    for key in ("task", "split", "variant", "sample"):
        alike = alike[alike[key] == getattr(arm, key)]
    pairs = zip(alike["arm"], alike["strength"], strict=True)
    return {name: replace(arm, arm=name, strength=strength) for name, strength in pairs}


def _among(wanted: list[Arm], **lists: list[str]) -> tuple[str, dict[str, Any]]:
    """Returns a condition, with its values, that these arms' replies meet and few others do."""
    for key in Arm.__dataclass_fields__:
        lists[key] = sorted({getattr(arm, key) for arm in wanted})
    # DuckDB applies these forms before it reads a row's text, and IN only afterwards.
    conditions = [
        f'"{key}" = ${key}s[1]' if len(values) == 1 else f'list_position(${key}s, "{key}") > 0'
        for key, values in lists.items()
    ]
    return " AND ".join(conditions), {f"{key}s": values for key, values in lists.items()}


def find(run: Results, arm: Arm, search: str = "", against: Arm | None = None) -> pd.DataFrame:
    """A row for each item that matches, in order, with a flag for each of `OUTCOMES`.

    `search` is looked for, in any letter case, in the item's id, its prompt and both replies.
    Given an arm to compare `against` in place of the baseline, only their shared items are found.
    """
    flags = ", ".join(f'coalesce({rule}, false) AS "{name}"' for name, rule in OUTCOMES.items())
    other = against or arm.baseline
    among, values = _among([arm, other])
    values |= {"arm": arm.arm, "strength": arm.strength, "variant": arm.variant}
    values |= {"b_arm": other.arm, "b_strength": other.strength, "b_variant": other.variant}
    own = "arm = $arm AND strength = $strength AND variant = $variant"
    baseline = "arm = $b_arm AND strength = $b_strength AND variant = $b_variant"
    asked = "items WHERE task = $tasks[1] AND split = $splits[1]"
    found = run.frame(
        f"""WITH scored AS MATERIALIZED (
            SELECT item_id, arm, strength, variant, finish, answer, score
            FROM generations WHERE {among}
        )
        SELECT item_id, {flags} FROM (FROM scored WHERE {own}) a
        {"" if against else "LEFT"} JOIN (FROM scored WHERE {baseline}) b USING (item_id)
        JOIN (FROM {asked}) USING (item_id) ORDER BY position""",
        values,
    )
    if not search:
        return found
    holds = "contains(lower({}), lower($search))".format
    matches = run.frame(
        f"""WITH searched AS MATERIALIZED (
            SELECT item_id, arm, strength, variant, {holds("text")} AS has
            FROM replies WHERE {among}
        )
        SELECT item_id FROM searched WHERE has AND ({own} OR {baseline})
        UNION SELECT item_id FROM {asked} AND ({holds("prompt")} OR {holds("item_id")})""",
        values | {"search": search},
    )
    return found.merge(matches)


def category_label(column: str | None, value: str | None) -> str:
    """Returns the name by which a reader chooses a category."""
    return f"{column}: {'(the rest)' if value is None else value}"


def categories(run: Results, task: str, split: str) -> dict[str, list[str]]:
    """Returns the ids of a split's items by category, if the task's results are given by any."""
    found: dict[str, list[str]] = {}
    sql = "SELECT DISTINCT by_column, category FROM categories WHERE task = ?"
    if listed := {tuple(row.values()) for row in run.rows(sql, [task])}:
        sql = (
            "SELECT item_id, item ->> 'categories' AS cells FROM items WHERE task = ? AND split = ?"
        )
        for row in run.rows(sql, [task, split]):
            for column, value in json.loads(row["cells"]).items():
                pooled = (column, value) not in listed and (column, None) in listed
                for each in [value, None] if pooled else [value]:
                    found.setdefault(category_label(column, each), []).append(row["item_id"])
    return dict(sorted(found.items()))


def telling(found: pd.DataFrame, count: int) -> list[str]:
    """Returns the ids of `count` items from `find`.

    Fixed and broken ones come in turn, so that neither kind is flattered, and then the rest.
    """
    ranked = found.assign(
        same=~(found["fixed"] | found["broken"]), turn=found.groupby(["fixed", "broken"]).cumcount()
    )
    return ranked.sort_values(["same", "turn", "broken"])["item_id"].head(count).tolist()


def items(run: Results, arm: Arm, item_ids: list[str]) -> dict[str, dict[str, Any]]:
    """Returns these items by id, each with its `gold` and the `messages` of this arm's prompt."""
    sql = "SELECT item_id, item FROM items WHERE task = ? AND split = ? AND item_id IN ?"
    found = {}
    for row in run.rows(sql, [arm.task, arm.split, item_ids]):
        item = json.loads(row["item"])
        item = (arm.variant == "swapped" and item.get("swapped")) or item
        found[row["item_id"]] = item | {"messages": item.get(arm.variant) or item["weak"]}
    return found


def split_of(run: Results, task: str, item_id: str | None) -> str | None:
    """Returns an item's split, or None if the task has no such item."""
    return run.value("SELECT split FROM items WHERE task = ? AND item_id = ?", [task, item_id])


def replies(run: Results, wanted: list[Arm], item_ids: list[str]) -> dict[str, list[ScoredReply]]:
    """Returns, by item, its reply under each of these arms of one task and split, if it has one."""
    among, values = _among(wanted, item_id=item_ids)
    rows = run.rows(
        f"""SELECT item_id, task, split, arm, strength, variant, sample, text, finish, answer,
            score, answer_start, answer_stop, reply_id FROM generations WHERE {among}""",
        values,
    )
    further: dict[int, dict[str, float | None]] = {row["reply_id"]: {} for row in rows}
    sql = "FROM other_scores WHERE reply_id IN ? ORDER BY name"
    for row in run.rows(sql, [list(further)]):
        further[row["reply_id"]][row["name"]] = row["score"]
    found = {}
    for row in rows:
        arm = Arm(*(row[key] for key in Arm.__dataclass_fields__))
        marks = [] if row["answer_start"] is None else [(row["answer_start"], row["answer_stop"])]
        cut, others = row["finish"] == "length", further[row["reply_id"]]
        found[row["item_id"], arm] = ScoredReply(
            arm, row["text"], row["answer"], row["score"], marks, cut, others
        )
    return {
        item: [found[item, arm] for arm in dict.fromkeys(wanted) if (item, arm) in found]
        for item in item_ids
    }


def outcomes(run: Results, task: str, found: pd.DataFrame) -> list[str]:
    """Returns those of `OUTCOMES` that can befall a task's replies, given a frame from `find`."""
    possible = dict.fromkeys(["unparsed", "truncated"], not by_likelihood(run, task))
    possible["unscored"] = bool(found["unscored"].any())
    return [name for name in OUTCOMES if possible.get(name, True)]


def summary(run: Results, arm: Arm, found: pd.DataFrame, against: Arm | None = None) -> str:
    """Returns a title that counts the outcomes in a frame from `find`."""
    count = found[list(OUTCOMES)].sum()
    unread = f"{count['unparsed']:,} of {count['all']:,} replies have no answer"
    if count["unscored"]:
        unread = f"{count['unscored']:,} of {count['all']:,} replies have no score"
    if against:
        return (
            f"{arm.label} scores higher than {against.label} on {count['fixed']:,} and lower on "
            f"{count['broken']:,} of {count['all']:,} {arm.split} items"
        )
    if arm == arm.baseline and by_likelihood(run, arm.task):
        return f"The most probable option of {count['all']:,} {arm.split} items, without steering"
    if arm == arm.baseline:
        return f"Without steering, {unread} and {count['truncated']:,} were cut off"
    if not count["fixed"] + count["broken"]:
        return f"{arm.label} changes the score of none of {count['all']:,} {arm.split} items"
    return (
        f"{arm.label} scores higher on {count['fixed']:,} and lower on {count['broken']:,} "
        f"of {count['all']:,} {arm.split} items"
    )
