"""What steering does to a model's tendency, and to its sensitivity to evidence."""

from collections.abc import Iterator
from functools import partial

from reasonscope.evidence import bias
from reasonscope.evidence.bias import LEAD, SENSITIVITY, TENDENCY
from reasonscope.store import Results
from reasonscope.views import charts
from reasonscope.views.exhibit import Exhibit
from reasonscope.views.formats import cell

_RANGES = {TENDENCY: (0, 1), SENSITIVITY: (-1, 1)}
_READINGS = {
    TENDENCY: "Towards the parent, in Set 1. A vector that moves only this shifts a bias.",
    SENSITIVITY: "A vector that helps the model follow the evidence raises this.",
    LEAD: "The mean over the steered sets. It shows shifts that change no answer.",
}


def vectors(run: Results) -> list[str]:
    """Returns the vectors that puzzles were steered with."""
    return run.column("SELECT DISTINCT arm FROM bias_answers WHERE strength <> 0 ORDER BY arm")


def curves(run: Results, vector: str | None = None) -> Iterator[Exhibit]:
    """Yields each figure by strength, for one vector with its band or by default for all.

    A title gives the largest significant change, allowing for every vector and strength tried.
    """
    for name, table in bias.steering(run).items():
        steered, what = table[table["Strength"] != 0], name.partition(",")[0].lower()
        title = f"No vector moves the {what} significantly"
        if (top := bias.largest_change(steered, "Paired p", len(steered))) is not None:
            title = (
                f"{top['Vector']} moves the {what} by {cell(top['Change'], '+.2f')} at strength "
                f"{cell(top['Strength'], 'g')}, the largest significant change"
            )
        shown = table[table["Vector"] == vector] if vector else table
        lines = partial(charts.curve, shown, "Strength", *(bias.ends(name) if vector else [name]))
        bands = "95% bands." if vector else "Lines may coincide: choose a vector for its band."
        yield Exhibit(
            "steered-" + name.lower().replace("'", " ").split()[0],
            title,
            _READINGS[name],
            shown,
            partial(lines, colour="Vector", y_domain=_RANGES.get(name)),
            f"{run.run['model']}, {table['Puzzles'].max()} puzzles a set. {bands}",
        )
