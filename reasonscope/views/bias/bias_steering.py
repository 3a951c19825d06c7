"""What steering does to a model's tendency, and to its sensitivity to evidence."""

import numpy as np
import pandas as pd

from reasonscope.evidence import stats
from reasonscope.store import Tables
from reasonscope.vectors import UNSTEERED
from reasonscope.views.bias import behaviour
from reasonscope.views.bias.behaviour import Responder, spread
from reasonscope.views.formats import cell

LEAD = "Parent's lead, in log-odds"


def _by_item(responder: Responder) -> dict[str, tuple[stats.Array, stats.Bounds]]:
    asked = [condition for condition in responder.conditions if condition != "h2"]  # a copy of h1
    lead = responder.get("margin", *asked).mean(0)
    return responder.by_item() | ({} if np.isnan(lead).all() else {LEAD: (lead, stats.UNBOUNDED)})


def curves(results: Tables) -> dict[str, pd.DataFrame]:
    """For each figure, by vector and strength. Strength 0 is unsteered, on the same puzzles."""
    frame = behaviour.answers(
        results,
        """(model, readout, format, condition, item) IN (
            SELECT (model, readout, format, condition, item) FROM bias_answers WHERE arm != ?)""",
        UNSTEERED,
    )
    plain, rows = frame[frame["arm"] == UNSTEERED], []
    if plain.empty:
        return {}
    before = _by_item(behaviour.responder_of(UNSTEERED, plain))
    for arm, steered in frame.drop(plain.index).groupby("arm"):
        for strength, answers in pd.concat([plain, steered]).groupby("strength"):
            responder = behaviour.responder_of(str(arm), answers)
            about = {"Vector": arm, "Strength": strength, "Puzzles": len(responder.answers)}
            for name, (values, bounds) in _by_item(responder).items():
                change = stats.difference(values, before[name][0], bounds=bounds)
                row = about | spread(name, stats.mean(values, bounds=bounds))
                row |= {"Change": change.value, "Paired p": change.p()}
                rows.append((name, row | {"Usable": responder.share("usable").value}))
    return {name: pd.DataFrame(row for key, row in rows if key == name) for name in before}


def title(curve: pd.DataFrame, name: str) -> str:
    """The largest change that is significant, allowing for every vector and strength tried."""
    steered, what = curve[curve["Strength"] != 0], name.partition(",")[0].lower()
    moved = steered[steered["Paired p"] * len(steered) < 0.05]
    if moved.empty:
        return f"No vector moves the {what} significantly"
    top = moved.loc[moved["Change"].abs().idxmax()]
    return (
        f"{top['Vector']} moves the {what} by {cell(top['Change'], '+.2f')} at strength "
        f"{cell(top['Strength'], 'g')}, the largest significant change"
    )


def sentences(results: Tables) -> list[str]:
    return [f"Steering the puzzles: {title(c, name)}." for name, c in curves(results).items()]
