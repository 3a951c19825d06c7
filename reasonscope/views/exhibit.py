"""One finding with the table behind it. Pages and reports show the same exhibits."""

from collections.abc import Callable
from dataclasses import dataclass, field

import pandas as pd
from altair.utils.schemapi import debug_mode

from reasonscope.views import charts, latex
from reasonscope.views.formats import Formats


@dataclass(frozen=True)
class Exhibit:
    """A page shows the chart if there is one, and else the table. Every text is plain text."""

    name: str  # of its downloads, and unique on a page
    title: str  # the finding, as a sentence without its full stop
    how: str  # how to read it
    table: pd.DataFrame
    chart: Callable[[], charts.Chart] | None = None  # called only when the chart is shown
    note: str = ""
    formats: Formats = field(default_factory=dict)

    @property
    def words(self) -> list[str]:
        """Its own sentences and its columns' names, in which a reader may meet a term of art."""
        return [self.title, self.how, *map(str, self.table.columns), self.note]

    def latex(self) -> str:
        """Returns the table as LaTeX."""
        return latex.table(self.table, self.formats)

    def draw(self) -> charts.Chart | None:
        """Returns the chart, or None if there is none."""
        # Checking each part against Vega-Lite's schema takes longer than the rest of a page.
        with debug_mode(False):
            return self.chart() if self.chart else None
