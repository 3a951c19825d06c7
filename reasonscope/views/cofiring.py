"""Which SAE features fire on the same tokens, from the places where a run saw each fire most."""

from functools import partial

import altair as alt
import pandas as pd

from reasonscope.store import Results
from reasonscope.views import charts
from reasonscope.views.exhibit import Exhibit
from reasonscope.views.features import CHANGE, Meanings, quoted
from reasonscope.views.markup import BLUE, ORANGE
from reasonscope.views.wording import counted

_COMPANIONS = 10  # shown for a feature
_DIGITS = 30  # of the features on a line of the map, which then fits a phone
_WAYS = {"Steering raises it": BLUE, "Steering lowers it": ORANGE}
_PEAKS = """SELECT DISTINCT feature, token, reply_id, before FROM feature_contexts WHERE sae = ?
ORDER BY ALL"""
_LIMIT = "A run keeps only each feature's strongest few tokens, so two may also share weaker ones."


def _peaks(run: Results, sae: str) -> pd.DataFrame:
    """A reply and the text before a token give its place. Tokens that read the same are one."""
    peaks = run.frame(_PEAKS, [sae])
    return peaks.assign(token=peaks["token"].map(quoted))


def shared_tokens(run: Results, sae: str, deltas: Exhibit, known: Meanings) -> Exhibit:
    """Returns the features of `features.deltas`, grouped under each token that several fire on."""
    peaks = _peaks(run, sae).rename(columns={"feature": "Feature", "token": "Token"})
    counts = peaks.groupby(["Token", "Feature"]).size().rename("Peaks on it").reset_index()
    table = counts.merge(deltas.table[["Feature", CHANGE]])
    table["Features"] = table.groupby("Token")["Feature"].transform("size")
    table = table[table["Features"] > 1].sort_values(
        ["Features", "Token", CHANGE], ascending=[False, True, False], ignore_index=True
    )
    table = table.drop(columns="Features").assign(Meaning=table["Feature"].map(known.label))
    how = (
        "Each row is a token, with the features that fire most strongly on it, though perhaps in "
        "different replies, tasks or arms."
    )
    if table.empty:
        title = "No two of the features that steering moves fire most on the same token"
        return Exhibit("shared-tokens", title, how, table, note=_LIMIT)
    top = table[table["Token"] == table["Token"][0]]
    rises, falls = (top[CHANGE] > 0).sum(), (top[CHANGE] < 0).sum()
    moves = [f"{way} {n}" for way, n in {"raises": rises, "lowers": falls}.items() if n]
    moved = len(deltas.table)
    alone = moved - table["Feature"].nunique()
    return Exhibit(
        "shared-tokens",
        f"{len(top)} of these {moved} features fire most on the same token, {top['Token'][0]}: "
        f"steering {' and '.join(moves)}",
        f"{how} Where one rises as another falls, steering may be trading them. Click a feature.",
        table,
        partial(_chart, table),
        f"Not drawn: {counted(alone, 'feature')} with no token in common. " * bool(alone) + _LIMIT,
    )


def _chart(table: pd.DataFrame) -> charts.Chart:
    place, across = (
        table.groupby("Token").cumcount(),
        _DIGITS // max(4, len(str(table["Feature"].max()))),
    )
    data = pd.DataFrame(
        {"feature": table["Feature"], "token": table["Token"], "meaning": table["Meaning"]}
        | {"change": table[CHANGE], "across": place % across, "row": table.index}
        | {"way": [list(_WAYS)[change < 0] for change in table[CHANGE].tolist()]}
    )
    # A token's further lines have names of their own, which the axis leaves blank.
    data["line"] = data["token"].where(
        place < across, "+" + (place // across).astype(str) + data["token"]
    )
    labels = alt.Axis(
        title=None, labelExpr="datum.label[0] == '+' ? '' : datum.label", labelFontSize=13
    )
    tips = {"feature:N": "Feature", "meaning:N": "Meaning"}
    tooltip = [alt.Tooltip(field, title=title) for field, title in tips.items()]
    base = alt.Chart().encode(
        alt.X("across:O", axis=None).scale(domain=list(range(across)), paddingInner=0.08),
        alt.Y("line:O", axis=labels).scale(
            domain=data["line"].unique().tolist(), paddingInner=0.16
        ),
        tooltip=[*tooltip, alt.Tooltip("change:Q", title=CHANGE, format="+.2f")],
    )
    key = charts.legend(_WAYS, symbolType="square")
    chips = base.mark_rect(cornerRadius=6, fillOpacity=0.4, strokeWidth=2, cursor="pointer").encode(
        alt.Fill("way:N", title=None, legend=key).scale(
            domain=list(_WAYS), range=[*_WAYS.values()]
        ),
        alt.StrokeValue("transparent", **charts.when_picked(charts.INK)),
    )
    numbers = base.mark_text(color=charts.INK, fontSize=12, cursor="pointer")
    layers = [chips.add_params(charts.PICK), numbers.encode(alt.Text("feature:N"))]
    return charts.layered(layers, alt.Step(32), data)


def companions(run: Results, sae: str, feature: int) -> Exhibit | None:
    """Returns the recorded features that fire on a feature's own tokens, if there are any."""
    peaks = _peaks(run, sae)
    mine = peaks["feature"] == feature
    own, others = peaks[mine], peaks[~mine]
    if (sharing := others[others["token"].isin(own["token"])]).empty:
        return None
    by_feature = sharing.groupby("feature")
    table = pd.DataFrame(
        {
            "Shared tokens": by_feature["token"].unique().map(", ".join),
            "Share of its peaks": by_feature.size() / others.groupby("feature").size(),
            "At the very same place": sharing.merge(own.drop(columns="feature"))
            .groupby("feature")
            .size(),
        }
    ).dropna(subset="Shared tokens")
    table = table.fillna(0).astype({"At the very same place": int}).rename_axis("Feature")
    table = table.sort_values(list(table)[:0:-1], ascending=False, kind="stable").reset_index()
    return Exhibit(
        "companions",
        f"Feature {feature} shares its tokens with {counted(len(table), 'other feature')}",
        "A peak is a place where a feature fires most. Those that peak on the very same token of "
        "the same reply come first.",
        table.head(_COMPANIONS),
        note=f"The closest {_COMPANIONS} are shown. " * (len(table) > _COMPANIONS) + _LIMIT,
        formats={"Share of its peaks": ".0%"},
    )
