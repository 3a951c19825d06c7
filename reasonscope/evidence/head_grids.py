"""What head patching found, as frames: the questions, their grids and the heads that stand out."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from reasonscope.evidence import stats
from reasonscope.evidence.stored import read_figures
from reasonscope.evidence.verdict import BIAS
from reasonscope.store import Results

LOGITS, COSINE = "logit difference", "cosine distance"
FALSE_DISCOVERIES = 0.05
ROUNDING = 1e-3  # logits
LARGE, FEW = 1 / 3, 5  # a head is named from this share of the largest effect, and so many at most
TOP = 10


@dataclass(frozen=True)
class Question:
    """What a grid measures: a preference such as "label B", or else the task's own measure."""

    task: str
    signed: bool  # False for open answers, which have only a distance
    behaviour: bool
    preference: str | None = None


def refinement_of(run: Results, vector: str) -> str | None:
    """Returns the name of the judged vector that refines this one, if there is one."""
    return run.value("SELECT name FROM judged_vectors WHERE parent = ?", [vector])


def about(run: Results, task: str, vector: str) -> dict[str, Any]:
    """Returns a vector's measure, its strength, and counts of its patched replies.

    `items` counts them all, `steered` those with a steered position before the answer, and
    `gridded` those that also have heads above the vector to patch.
    """
    return run.rows(
        """SELECT any_value(measure) AS measure, any_value(strength) AS strength,
            count(*) AS items, count(*) FILTER (positions > 0) AS steered,
            count(all_heads) AS gridded
        FROM patched_replies WHERE task = ? AND arm = ?""",
        [task, vector],
    )[0]


def bias(run: Results, task: str, vector: str) -> dict[str, Any] | None:
    """Returns the side effect that decided the vector's verdict, if that is a bias."""
    judged = read_figures(run, task, vector)
    return next((each.cause for each in judged if each.verdict["verdict"] == BIAS), None)


def _preference(bias: dict[str, Any]) -> str:
    """Returns a verdict's trait under the name that patching gives to that preference."""
    trait, option = bias.get("trait", "label"), bias["option"]
    if trait == "position":
        return f"place {option.replace('first', '1').removeprefix('number ')}"
    return f"{'text' if trait == 'word' else trait} {option}"


def questions(run: Results, task: str, vector: str) -> tuple[Question, list[Question]]:
    """Returns the task's own question, and a question for each preference.

    The preference that the verdict names comes first, then those that the vector favours most.
    """
    behaviour = run.value("SELECT behaviour FROM tasks WHERE task = ?", [task])
    own = Question(task, about(run, task, vector)["measure"] == LOGITS, behaviour)
    verdict = bias(run, task, vector)
    named = _preference(verdict) if verdict else None
    preferences = run.column(
        """SELECT preference FROM head_questions
        WHERE task = ? AND arm = ? AND preference IS NOT NULL
        ORDER BY lower(preference) IS DISTINCT FROM lower(?::VARCHAR), no_steering, preference""",
        [task, vector, named],
    )
    return own, [replace(own, preference=preference) for preference in preferences]


def grid(run: Results, question: Question, vector: str, minus: str | None = None) -> pd.DataFrame:
    """Returns each head's mean effect, less that under `minus` if it is given, as `tested` does."""
    found = run.frame(
        """SELECT layer AS "Layer", head AS "Head", effect AS "Effect", low AS "From",
            high AS "To", items AS "Items", coalesce(groups, items) AS groups
        FROM (FROM head_grids UNION ALL BY NAME FROM preference_grids)
        WHERE task = ? AND arm = ? AND minus IS NOT DISTINCT FROM ?
            AND preference IS NOT DISTINCT FROM ? ORDER BY layer, head""",
        [question.task, vector, minus, question.preference],
    )
    return tested(found, found.pop("groups").to_numpy(), question.signed, minus is not None)


def tested(
    grid: pd.DataFrame, groups: Any, logits: bool = True, difference: bool = False
) -> pd.DataFrame:
    """Adds whether each head is `Significant` over the grid, and whether it `Stands out`.

    With enough items nearly every head is significant, so one that stands out must be large too.
    A distance is never negative, so it is tested against the median head's.
    """
    signed, effects = logits or difference, grid["Effect"].to_numpy(float)
    excess = effects - (0 if signed else grid["Effect"].median())
    unit = stats.Estimate(excess, 1.0, groups)
    errors = (grid["To"].to_numpy(float) - effects) / unit.margin()
    sizes = np.abs(excess) if signed else excess
    significant = stats.false_discovery(replace(unit, se=errors).p()) < FALSE_DISCOVERIES
    significant &= sizes > ROUNDING * logits
    sizes = np.where(significant, sizes, 0)
    large = significant & (sizes >= LARGE * sizes.max(initial=0))
    large[np.argsort(-sizes, kind="stable")[FEW:]] = False
    return grid.assign(**{"Significant": significant, "Stands out": large})


def name(layer: float, head: float) -> str:
    """Returns a head's name, such as "L5 H7"."""
    return f"L{layer:.0f} H{head:.0f}"


def top(grid: pd.DataFrame, count: int | None = TOP) -> pd.DataFrame:
    """Returns the heads with the largest mean effects, of either sign, indexed by name."""
    ranked = grid.sort_values("Effect", key=abs, ascending=False, kind="stable").iloc[:count]
    return ranked.set_axis(list(map(name, ranked["Layer"], ranked["Head"])))


def ranked(grid: pd.DataFrame) -> pd.DataFrame:
    """Returns every head by name: those that stand out, then the rest, each group by size."""
    return top(grid, None).sort_values("Stands out", ascending=False, kind="stable")


def standing_out(grid: pd.DataFrame) -> pd.DataFrame:
    """Returns the heads that stand out, by name, with the largest first."""
    return top(grid[grid["Stands out"]])


def turnover(naive: pd.DataFrame, refined: pd.DataFrame) -> pd.DataFrame:
    """Returns the heads in either grid's top ten, as kept, gained or lost by refinement."""
    before, after = top(naive).index, top(refined).index
    fates = {head: "kept" for head in after if head in before}
    fates |= {head: "gained" for head in after if head not in before}
    fates |= {head: "lost" for head in before if head not in after}
    table = pd.DataFrame({"Refinement": fates}).rename_axis("Head")
    table = table.assign(Naive=top(naive, None)["Effect"], Refined=top(refined, None)["Effect"])
    return table.reset_index()


def fitted(run: Results, question: Question, vector: str) -> dict[str, Any] | None:
    """Returns the question's row of `head_questions`. Open answers and format 1 have none."""
    sql = "FROM head_questions WHERE task = ? AND arm = ? AND preference IS NOT DISTINCT FROM ?"
    return next(iter(run.rows(sql, [question.task, vector, question.preference])), None)


def controls(run: Results, question: Question, vectors: list[str]) -> pd.DataFrame:
    """Returns the mean effect of patching all heads at once, beside that of not steering at all."""
    rows = []
    for vector in vectors:
        stored = fitted(run, question, vector) or _plain_controls(run, question.task, vector)
        for key, control in (("all_heads", "All heads undone"), ("no_steering", "Vector removed")):
            ends = (stored[f"{key}_{end}"] for end in ("low", "high"))
            rows.append((control, vector, stored[key], *ends))
    table = pd.DataFrame(rows, columns=["Control", "Vector", "Effect", "From", "To"])
    return table.astype({"From": float, "To": float})


def _plain_controls(run: Results, task: str, vector: str) -> dict[str, float | None]:
    found = run.frame(
        """SELECT group_id, all_heads, no_steering FROM patched_replies
        JOIN items USING (task, item_id) WHERE task = ? AND arm = ? AND all_heads IS NOT NULL""",
        [task, vector],
    )
    figures: dict[str, float | None] = {}
    for key in found.columns[1:]:
        mean = stats.mean(found[key], found["group_id"])
        low, high = (mean.low, mean.high) if mean.n > 1 else (None, None)
        figures |= {key: mean.value, f"{key}_low": low, f"{key}_high": high}
    return figures


def items(run: Results, question: Question, vector: str, layer: int, head: int) -> pd.DataFrame:
    """Returns one head's effect on each item, with the largest first."""
    return run.frame(
        """SELECT item_id AS "Item", coalesce(leads[option + 1], effect)::DOUBLE AS "This head",
            coalesce(all_heads_leads[option + 1], all_heads) AS "All heads",
            coalesce(no_steering_leads[option + 1], no_steering) AS "Vector removed",
            positions AS "Steered positions"
        FROM patched_replies JOIN head_effects USING (reply_id)
        LEFT JOIN (FROM preferred_options WHERE preference = $2::VARCHAR) USING (task, item_id)
        WHERE task = $1 AND arm = $3 AND layer = $4 AND head = $5
            AND preference IS NOT DISTINCT FROM $2 ORDER BY abs("This head") DESC, item_id""",
        [question.task, question.preference, vector, layer, head],
    )
