"""What head patching found, as frames and sentences."""

import math
from dataclasses import replace
from typing import Any

import pandas as pd

from reasonscope import spans, stats, wording
from reasonscope.formats import cell
from reasonscope.refinement_tables import confound
from reasonscope.score_tables import trial_name
from reasonscope.store import Results

LOGITS, COSINE = "logit difference", "cosine distance"
TOP = 10
NO_HEAD = "No head stands out from noise"
HOW = {
    LOGITS: "Each head in turn is undone: given its unsteered output. A cell is the change in the "
    "right option's lead, in logits. Orange: the lead falls, so the head carried help from the "
    "vector. Blue: it rises.",
    COSINE: "Each head in turn is undone: given its unsteered output. A cell is how far the last "
    "hidden state moves, in cosine distance.",
}
_ROUNDING = {
    LOGITS: "So a small effect on one item means nothing: read the means, whose intervals include "
    "this noise.",
    COSINE: "That puts a floor under every distance, which averaging does not remove: trust only "
    "the heads that stand well above the rest.",
}


def rounding(run: Results, measure: str) -> str:
    """A warning, unless the run was surely in float32."""
    devices = run.run["hardware"].split("; ")
    on_gpu = any(device and not device.startswith(("CPU", "MPS")) for device in devices)
    if run.study["dtype"] == "float32" or (run.study["dtype"] == "auto" and not on_gpu):
        return ""
    return (
        "In half precision, the default on a GPU, rounding can be as large as one head's effect. "
        f'{_ROUNDING[measure]} A study with dtype = "float32" has no such noise.'
    )


def refined_of(task: str) -> str:
    return f"{task}/complementary"


def role(vector: str, task: str) -> str:
    return {task: "Naive: ", refined_of(task): "Refined: "}.get(vector, "")


def compared(task: str, vector: str, present: list[str]) -> list[str]:
    """The naive and the refined vector if the choice is either, and both were patched."""
    pair = [task, refined_of(task)]
    return pair if vector in pair and set(pair) <= set(present) else [vector]


def about(run: Results, task: str, vector: str) -> dict[str, Any]:
    return run.rows(
        """SELECT any_value(measure) AS measure, any_value(strength) AS strength,
            count(*) AS items, count(*) FILTER (positions > 0) AS steered
        FROM patched_replies WHERE task = ? AND arm = ?""",
        [task, vector],
    )[0]


def grid(run: Results, task: str, vector: str, minus: str | None = None) -> pd.DataFrame:
    return run.frame(
        """SELECT layer AS "Layer", head AS "Head", effect AS "Effect", low AS "From",
            high AS "To", items AS "Items"
        FROM head_grids WHERE task = ? AND arm = ? AND minus IS NOT DISTINCT FROM ?
        ORDER BY layer, head""",
        [task, vector, minus],
    )


def name(layer: float, head: float) -> str:
    return f"L{layer:.0f} H{head:.0f}"


def top(grid: pd.DataFrame, count: int | None = TOP) -> pd.DataFrame:
    """The heads with the largest mean effects, of either sign, indexed by name."""
    ranked = grid.sort_values("Effect", key=abs, ascending=False, kind="stable").iloc[:count]
    return ranked.set_axis(list(map(name, ranked["Layer"], ranked["Head"])))


def number_format(largest: float) -> str:
    """Three figures of the largest effect: cosine distances are far smaller than logits."""
    return f"+.{max(1, 2 - math.floor(math.log10(largest or 1)))}f"


def estimate(head: pd.Series, spec: str) -> str:
    if head["Items"] == 1:
        return cell(head["Effect"], spec)
    return wording.estimate(head["Effect"], head["From"], head["To"], spec)


def stands_out(grid: pd.DataFrame) -> bool:
    """Whether any head's signed effect survives false-discovery control at 5%."""
    unit = stats.Estimate(grid["Effect"].to_numpy(), 1.0, grid["Items"].to_numpy())
    errors = (grid["To"] - grid["Effect"]).to_numpy(float) / unit.margin()
    return bool((stats.false_discovery(replace(unit, se=errors).p()) < 0.05).any())


def concentration(grid: pd.DataFrame, signed: bool = True) -> str:
    largest, total = top(grid), grid["Effect"].abs().sum()
    if not total:
        return "No head carries any of the effect"
    share = largest["Effect"].abs().sum() / total
    carried = f"{len(largest)} of {len(grid)} heads carry {share:.0%} of the effect"
    return carried if not signed or stands_out(grid) else f"{NO_HEAD}, though {carried}"


def difference_title(difference: pd.DataFrame, spec: str) -> str:
    if not stands_out(difference):
        return "Refinement changes no head's effect by more than noise"
    most = top(difference)["Effect"]
    return f"Refinement changes {most.index[0]} most, by {cell(most.iloc[0], spec)}"


def certainty(grid: pd.DataFrame, signed: bool = True) -> str:
    if grid["Items"].max() == 1:
        return "One item gives no interval."
    if not signed:
        return "A distance is never negative, so an interval above zero is no finding."
    clear = ((grid["From"] > 0) | (grid["To"] < 0)).sum()
    return (
        f"{clear} of {len(grid)} intervals leave out zero (95%, {grid['Items'].max():,} items); "
        f"chance alone could give about {len(grid) / 20:.0f}."
    )


def turnover(naive: pd.DataFrame, refined: pd.DataFrame) -> pd.DataFrame:
    """The heads in either vector's top ten: kept, gained or lost by refinement."""
    before, after = top(naive).index, top(refined).index
    both = naive.merge(refined, on=["Layer", "Head"], suffixes=(" naive", " refined"))
    both = both.set_axis(list(map(name, both["Layer"], both["Head"])))
    fates = {head: "kept" for head in after if head in before}
    fates |= {head: "gained" for head in after if head not in before}
    fates |= {head: "lost" for head in before if head not in after}
    table = pd.DataFrame({"Head": list(fates), "Refinement": list(fates.values())}, index=[*fates])
    table = table.assign(Naive=both["Effect naive"], Refined=both["Effect refined"])
    return table.reset_index(drop=True)


def turnover_title(naive: pd.DataFrame, refined: pd.DataFrame, signed: bool = True) -> str:
    fates = turnover(naive, refined)["Refinement"]
    gained, kept = ((fates == fate).sum() for fate in ("gained", "kept"))
    title = f"Refinement keeps {kept} of the top {kept + gained} heads and replaces {gained}"
    noise = signed and not (stands_out(naive) or stands_out(refined))
    return f"{title}, but these ranks may be noise" if noise else title


def controls(run: Results, task: str, vectors: list[str]) -> pd.DataFrame:
    """The mean effect of patching all heads at once, beside that of not steering at all."""
    rows = []
    for vector in vectors:
        found = run.frame(
            """SELECT group_id, all_heads AS "All heads undone", no_steering AS "Vector removed"
            FROM patched_replies JOIN items USING (task, item_id)
            WHERE task = ? AND arm = ? AND all_heads IS NOT NULL""",
            [task, vector],
        )
        for control in found.columns[1:] if len(found) else ():
            mean = stats.mean(found[control], found["group_id"])
            ends = (mean.low, mean.high) if mean.n > 1 else (mean.value, mean.value)
            rows.append((control, vector, mean.value, *ends))
    return pd.DataFrame(rows, columns=["Control", "Vector", "Effect", "From", "To"])


def controls_title(table: pd.DataFrame) -> str:
    """Of the first vector."""
    patched, removed = table[:2].to_dict("records")
    spec, vector = number_format(abs(removed["Effect"])), removed["Vector"]
    if removed["From"] < 0 < removed["To"] and patched["From"] < 0 < patched["To"]:
        return f"Neither undoing all heads nor removing {vector} has a clear mean effect"
    return (
        f"Undoing all heads has an effect of {cell(patched['Effect'], spec)}, and removing "
        f"{vector} of {cell(removed['Effect'], spec)}"
    )


def items(run: Results, task: str, vector: str, layer: int, head: int) -> pd.DataFrame:
    """One head's effect on each item, the largest first."""
    return run.frame(
        """SELECT item_id AS "Item", effect::DOUBLE AS "This head", all_heads AS "All heads",
            no_steering AS "Vector removed", positions AS "Steered positions"
        FROM patched_replies JOIN head_effects USING (reply_id)
        WHERE task = ? AND arm = ? AND layer = ? AND head = ? ORDER BY abs(effect) DESC, item_id""",
        [task, vector, layer, head],
    )


def unpatched(about: dict[str, Any], vector: str) -> str:
    """Why a vector has no grid."""
    if about["steered"]:
        return f"{vector} acts on the last layer, so there is no head above it to patch."
    return (
        f"None of the {about['items']:,} replies under {vector} has a steered position before its "
        'answer, so there is nothing to patch. Set steer_from = "last_prompt_token", or ask for '
        "reasoning before the answer."
    )


def sentences(run: Results) -> list[str]:
    """For the report."""
    lines = []
    for task, vectors in spans.vectors(run, "patched_replies").items():
        grids = {vector: grid(run, task, vector) for vector in vectors}
        signed = about(run, task, vectors[0])["measure"] == LOGITS
        for vector, own in grids.items():
            lines.append(
                f"{trial_name(vector, task)}: {concentration(own, signed)}. "
                f"{certainty(own, signed)}"
                if len(own)
                else unpatched(about(run, task, vector), vector)
            )
        naive, refined = (grids.get(v, pd.DataFrame()) for v in (task, refined_of(task)))
        if len(naive) and len(refined):
            named = turnover(naive, refined).groupby("Refinement")["Head"].agg(", ".join)
            listed = "; ".join(f"{fate}: {heads}" for fate, heads in named.items())
            title = turnover_title(naive, refined, signed)
            lines.append(f"{task}: {title} ({listed}). {confound(run, task)}".strip())
    measures = run.column("SELECT DISTINCT measure FROM patched_replies WHERE positions > 0")
    return lines + [line for measure in sorted(measures) if (line := rounding(run, measure))]
