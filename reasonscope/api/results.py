"""A finished run, for a notebook or a script. This needs no torch."""

from pathlib import Path
from typing import TYPE_CHECKING

from reasonscope.store import Results
from reasonscope.vectors.export import export_vector

if TYPE_CHECKING:
    import pandas as pd


class Run(Results):
    """A run's results. `frame(sql)` queries any table, and `vectors()` gives the vectors by name.

    The methods import what presents results only when called, as that takes a second.
    """

    def verdicts(self) -> "pd.DataFrame":
        """A row for each vector and task: its verdict, its main figures, and a sentence."""
        from reasonscope.views.notebook import verdict_table

        return verdict_table(self)

    def curves(self, split: str = "test") -> "pd.DataFrame":
        """Each judged vector's greedy score at each strength, with its change from strength 0.

        Each further score or likelihood metric adds the columns NAME_score and NAME_change.
        """
        from reasonscope.views import further_scores

        curves = self.frame(
            """SELECT a.arm AS vector, a.task, e.strength, chosen, items, score, score_low,
                score_high, delta AS change, delta_low AS change_low, delta_high AS change_high,
                parse_rate AS answered
            FROM judged_arms a JOIN effects e ON e.task = a.task AND e.arm IN (a.arm, 'unsteered')
            WHERE split = ? AND variant = 'weak' AND decoding = 'greedy' ORDER BY ALL""",
            [split],
        )
        return further_scores.beside(self, curves, split)

    def layer_map(self) -> "pd.DataFrame":
        """What each vector did on dev at each layer and strength that dev chose among."""
        return self.frame("FROM layer_map ORDER BY task, vector, layer, strength")

    def ranking(self) -> "pd.DataFrame":
        """Each task's vectors, strong prompt and baseline in order. docs/ranking.md explains it."""
        from reasonscope.views import ranking

        return ranking.frame(self)

    def ranking_tests(self) -> "pd.DataFrame":
        """The paired test of each two rows of each task's ranking."""
        from reasonscope.views import ranking

        return self.frame(ranking.TESTS)

    def ranking_table(self, task: str | None = None, latex: bool = False) -> str:
        """A task's ranking as a Markdown or LaTeX table. Name the task if several are ranked."""
        from reasonscope.views import ranking

        return ranking.written(self, task, latex)

    def categories(self) -> "pd.DataFrame":
        """Each vector's test score, baseline and paired change for each value of a `by` column."""
        from reasonscope.views import categories

        return self.frame(categories.ROWS)

    def reach(self) -> "pd.DataFrame":
        """Where each claim holds: by category, on harder items, reworded, and on other tasks."""
        from reasonscope.views import reach

        return self.frame(reach.ROWS)

    def beside_trained(self) -> "pd.DataFrame":
        """Each other vector's share of each trained vector's gain, and their cosine."""
        from reasonscope.views import reach

        return self.frame(reach.BESIDE_TRAINED)

    def notes(self) -> list[str]:
        """What a reader should know about this run, such as a task that gave no vector."""
        return self.column("SELECT message FROM notes")

    def report(self, as_json: bool = False) -> str:
        """The findings as text, or as JSON with their evidence."""
        from reasonscope.views import report

        with self.naming_damage():
            return report.to_json(self) if as_json else report.to_text(self)

    def save_report(self, path: str | Path, force: bool = False) -> None:
        """Write one HTML file that opens offline. Only `force` replaces any other file."""
        from reasonscope.views import report

        with self.naming_damage():
            report.write_html(self, Path(path), force)

    def export(
        self, vector: str, path: str | Path, strength: float | None = None, force: bool = False
    ) -> str:
        """Write a vector for other tools, scaled to a strength, and say what the file holds.

        The default strength is the one that dev chose. Only `force` replaces someone else's file.
        """
        return export_vector(self, vector, Path(path), strength, force)

    def __repr__(self) -> str:
        return f"<Run of {self.run['model']} in {self.path}>"

    def _repr_html_(self) -> str:
        from reasonscope.views.notebook import summary_html

        return summary_html(self)


def open(run: str | Path) -> Run:
    """Open a run's folder, or its results file."""
    return Run(Path(run).expanduser())
