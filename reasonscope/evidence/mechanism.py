"""The statistics of the fixed-bias study's probes and activation patches."""

from typing import Any

import numpy as np
import pandas as pd
from scipy.special import ndtri

from reasonscope.evidence import stats
from reasonscope.store import Tables


def first_readable(probe: pd.DataFrame) -> int | None:
    """Returns the first layer at which a probe beats chance, allowing for trying every layer."""
    margin = probe["Balanced accuracy"] - probe["Low"]
    widened = margin * ndtri(1 - 0.025 / max(len(probe), 1)) / ndtri(0.975)
    layers = probe["Layer"][probe["Balanced accuracy"] - widened > 0.5]
    return int(layers.min()) if len(layers) else None


def patching(results: Tables, donor: str | None = None) -> pd.DataFrame:
    """Returns the effect of patching by site and layer, for donors with one answer or either.

    The two patches of a pair of puzzles count as one group.
    """
    sql = "FROM bias_patches WHERE donor_answer = coalesce(?, donor_answer)"
    rows = results.frame(sql, [donor])
    sites = reversed(list(rows.groupby("site")))  # the residual stream comes before attention
    return pd.DataFrame(row for _, own in sites for row in _effects(own))


def _effects(rows: pd.DataFrame) -> list[dict[str, Any]]:
    wide = rows.pivot(index=["item", "donor_answer"], columns="layer")
    before, donor, after = (wide[c].to_numpy() for c in ("recipient", "donor", "patched"))
    pairs, towards = wide.index.get_level_values("item"), np.sign(donor - before)
    flips = stats.mean((after > 0) != (before > 0), pairs, stats.SHARE)
    # A ratio of means, since one pair's gap may be nearly nothing.
    moved, gap = towards * (after - before), np.abs(donor - before)
    recovered = stats.interval(lambda w: stats.average(w, moved) / stats.average(w, gap), pairs)
    low, high = (np.where(np.isfinite(end), end, np.nan) for end in (recovered.low, recovered.high))
    return [
        {"Site": rows["site"].iloc[0], "Layer": layer, "Pairs": pairs.nunique()}
        | {"Flips": flips.value[n], "Flips low": flips.low[n], "Flips high": flips.high[n]}
        | {"Logit difference recovered": recovered.value[n], "Low": low[n], "High": high[n]}
        for n, layer in enumerate(wide["patched"])
    ]
