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


def strongest(run: Results) -> str | None:
    """Returns the vector with the largest significant change of the first figure that has one."""
    for table in bias.steering(run).values():
        steered = table[table["Strength"] != 0]
        if (top := bias.largest_change(steered, "Paired p", len(steered))) is not None:
            return str(top["Vector"])
    return None


def curves(run: Results, vector: str | None = None) -> Iterator[Exhibit]:
    """Yields each figure by strength, for one vector with its band or by default for all.

    A title gives the largest significant change among those shown, allowing for every vector and
    strength tried.
    """
    for name, table in bias.steering(run).items():
        shown = table[table["Vector"] == vector] if vector else table
        tests, what = int((table["Strength"] != 0).sum()), name.partition(",")[0].lower()
        who = f"{vector} does not move" if vector else "No vector moves"
        title = f"{who} the {what} significantly"
        top = bias.largest_change(shown[shown["Strength"] != 0], "Paired p", tests)
        if top is not None:
            title = (
                f"{top['Vector']} moves the {what} by {cell(top['Change'], '+.2f')} at strength "
                f"{cell(top['Strength'], 'g')}, {'its' if vector else 'the'} largest significant "
                "change"
            )
        lines = partial(charts.curve, shown, "Strength", *(bias.ends(name) if vector else [name]))
        bands = "95% bands." if vector else "Lines may coincide: choose a vector for its band."
        yield Exhibit(
            "steered-" + name.lower().replace("'", " ").split()[0],
            title,
            f"{_READINGS[name]} Click a point to read its answers.",
            shown,
            partial(lines, colour="Vector", y_domain=_RANGES.get(name), pick=True),
            f"{run.run['model']}, {table['Puzzles'].max()} puzzles a set. {bands}",
        )
