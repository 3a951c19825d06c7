"""Charts and tables that report a click once. What stays selected is for the URL to say."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import pandas as pd
import streamlit as st

from reasonscope.ui import selection
from reasonscope.views import charts, formats, markup
from reasonscope.views.exhibit import Exhibit


def row_with(exhibit: Exhibit, values: Mapping[str, object]) -> int | None:
    """Returns the position of the first row that has these values, if any are given."""
    if not values:
        return None
    texts, rows = list(map(str, values.values())), exhibit.table[list(values)]
    matches = (all(map(selection.means, texts, row)) for row in rows.itertuples(index=False))
    return next((position for position, match in enumerate(matches) if match), None)


@dataclass(frozen=True)
class Clicks:
    """An exhibit, what a click on it does, and the position of the row that is marked."""

    exhibit: Exhibit
    on_click: Callable[[pd.Series], object]
    marked: int | None
    on_clear: Callable[[], object] | None

    def chart(self, spec: dict[str, Any]) -> None:
        """Draws the exhibit's chart, which can be clicked if it was made with `pick`."""
        draw = partial(st.vega_lite_chart, alt=self.exhibit.title)
        if "params" not in spec:  # its only parameter would be the selection
            draw(spec=spec)
            return
        if self.marked is not None:
            spec = spec | {"params": [spec["params"][0] | {"value": [{"row": self.marked}]}]}
        draw(spec=spec, **self._listen(lambda it: [point["row"] for point in it[charts.PICK.name]]))

    def table(self) -> None:
        """Draws the exhibit's table, with a box to tick on each row."""
        data, specs = self.exhibit.table, self.exhibit.formats
        cells = {formats.heading(c): partial(formats.cell, spec=specs.get(c)) for c in data.columns}
        marked: Any = {"selection": {"rows": [] if self.marked is None else [self.marked]}}
        st.dataframe(
            data.rename(columns=formats.heading).reset_index(drop=True).style.format(cells),
            height="content" if len(data) <= markup.LONG_TABLE else "auto",
            hide_index=True,
            alt=self.exhibit.title,
            selection_mode="single-row",
            selection_default=marked,
            **self._listen(lambda it: it["rows"]),
        )

    def _listen(self, rows_of: Callable[[Any], list[int]]) -> dict[str, Any]:
        """Returns a widget's keywords. The browser remembers a click, so each gets a new widget."""
        counts, name = st.session_state.setdefault("clicks", {}), self.exhibit.name
        key = f"{name}-{counts.get(name, 0)}-{self.marked}"

        def clicked() -> None:
            rows = rows_of(st.session_state[key]["selection"])
            if rows == [self.marked]:  # the browser is only reporting the mark that it was given
                return
            counts[name] = counts.get(name, 0) + 1
            if rows:
                self.on_click(self.exhibit.table.iloc[rows[0]])
            elif self.on_clear:
                self.on_clear()

        return {"key": key, "on_select": clicked}
