"""How every chart looks, and how its legend and labels adapt to a narrow screen."""

from collections.abc import Iterable
from typing import Any

import altair as alt

# The width of the chart's place on the page. Naming `width` has Vega ask again when that changes.
ROOM = "(0 * width + (containerSize()[0] || 600))"
LETTER, _SYMBOL = 6.2, 28  # pixels that a legend's entry takes
_PHONE = 290  # pixels for a legend on the narrowest screen; a longer entry takes two lines there
_LONG_NAME = "regexp('^(.{20,42}[ /.,_-]|.{42})(.{4,})')"
NARROW = f"{ROOM} < 560"
# On a phone, a long name takes two lines, so that the marks keep half of the width.
_BREAK = "regexp('^(.{6,20}[ /.])(.{3,})')"
_TWO_LINES = f"{NARROW} && length('' + datum.label) > 22 && test({_BREAK}, datum.label)"
_BROKEN = f"split(replace(datum.label, {_BREAK}, '$1\\n$2'), '\\n')"

PADDING = {"left": 2, "right": 8, "top": 4, "bottom": 6}  # Streamlit ignores it in a config
CONFIG = {
    "view": {"stroke": None},
    "scale": {"bandWithNestedOffsetPaddingInner": 0.45},  # parts one label's rows from the next's
    "axis": {"labelLimit": 320, "titleFontWeight": "normal", "titleFontSize": 12},
    "axisYBand": {
        "grid": False,
        "labelLimit": {"expr": f"{NARROW} ? 0.52 * {ROOM} : 360"},
        "labelExpr": f"{_TWO_LINES} ? {_BROKEN} : datum.label",
        "labelLineHeight": 12,
        "labelOffset": {"expr": f"{_TWO_LINES} ? -6 : 0"},
    },
    "axisBand": {"labelFlush": False, "ticks": False, "domain": False},
    "legend": {
        "orient": "top",
        # From the right, a legend can reach over the names on the left of the chart.
        "layout": {"top": {"anchor": "end", "direction": "vertical", "margin": 4, "offset": 10}},
        "labelLimit": {"expr": f"{ROOM} - 40"},
        "labelFontSize": 12,
        "titleFontSize": 12,
        "titleLimit": 0,
        "titleFontWeight": "normal",
        "clipHeight": 14,
    },
}


def legend(names: Iterable[object], **style: Any) -> alt.Legend:
    """Returns a legend above the chart, in as many columns as these names have room for."""
    widths = [LETTER * len(str(name)) + _SYMBOL for name in names]
    # Entries fill the rows in turn, and each column is as wide as its longest.
    columns = "1"
    for count in range(2, len(widths) + 1):
        needed = sum(max(widths[start::count]) for start in range(count))
        columns = f"{ROOM} > {needed:.0f} ? {count} : {columns}"
    usual: dict[str, Any] = {
        "symbolOpacity": 1,
        "symbolType": "circle",
        "columns": alt.ExprRef(columns),
    }
    if max(widths, default=0) > _PHONE:
        broken = f"split(replace(datum.label, {_LONG_NAME}, '$1\\n$2'), '\\n')"
        usual["labelExpr"] = f"{NARROW} ? {broken} : datum.label"
        usual["clipHeight"] = 0
    return alt.Legend(**usual | style)
