"""Each verdict's figures, read back from a results file of any format."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from reasonscope.evidence.claims import COLLAPSE, LEVEL, SHIFT, SMALLEST
from reasonscope.evidence.verdict import BIAS, CLAIMS, FORMAT, HARMS
from reasonscope.store import Tables

Row = dict[str, Any]

_VERDICTS = """
SELECT v.*, score_name, continuous, behaviour, open_behaviour, mode, steer_from,
    readout = 'likelihood' AS likelihood,
    (SELECT count(DISTINCT layer) FROM layer_map m WHERE m.task = v.task
        AND m.vector IN (arm, parent)) AS layers_tried,
    (SELECT min(layer) FROM vectors WHERE name = arm) AS layer
FROM verdicts v JOIN scored_tasks USING (task)
JOIN (SELECT DISTINCT name, mode, steer_from, parent FROM vectors) ON name = arm
{} ORDER BY v.position
"""
_ONE_OR_ALL = "WHERE task = coalesce(?, task) AND arm = coalesce(?, arm)"
# The level is shared among the strengths, or one of them would often seem to gain by luck.
_GAINS = f"""
SELECT strength, e.score - delta AS before, e.score AS after
FROM effects e JOIN verdict_curves c USING (task, arm, strength)
WHERE task = ? AND arm = ? AND (split, variant, decoding) = ('test', 'weak', 'greedy') AND fluent
QUALIFY p < {LEVEL} / count(*) OVER () AND least(delta, discrimination) >= {SMALLEST}
ORDER BY delta DESC, abs(strength) LIMIT 1
"""


@dataclass(frozen=True)
class Figures:
    """A row of `verdicts`, with what `scored_tasks` says of its task, and the rows behind it."""

    verdict: Row
    evidence: list[Row]
    side_effects: dict[str, Row]  # by aspect

    @property
    def key(self) -> tuple[str, str]:
        """The task and the vector."""
        return self.verdict["task"], self.verdict["arm"]

    @property
    def cause(self) -> Row | None:
        """The side effect that gave the verdict its label."""
        return next((row for row in self.side_effects.values() if row["decides"]), None)

    def get(self, measure: str) -> Row:
        """Returns a measure's row of `evidence`, which is empty if the measure does not apply."""
        return next((row for row in self.evidence if row["measure"] == measure), {})


def read_figures(results: Tables, task: str | None = None, arm: str | None = None) -> list[Figures]:
    """Returns the figures of every verdict, or only of those on a given task and arm."""
    rows: dict[tuple[str, str, str], list[Row]] = defaultdict(list)
    for table in ("evidence", "side_effects"):
        for row in results.rows(f"FROM {table} {_ONE_OR_ALL}", [task, arm]):
            rows[table, row["task"], row["arm"]].append(row)
    found = []
    for verdict in results.rows(_VERDICTS.format(_ONE_OR_ALL), [task, arm]):
        key = verdict["task"], verdict["arm"]
        evidence = rows["evidence", *key]
        sides = {row["aspect"]: row for row in rows["side_effects", *key]}
        found.append(Figures(verdict, evidence, sides or _at_one_strength(verdict, evidence)))
    return found


def passed_over(results: Tables, figures: Figures) -> Row | None:
    """Returns the scores at a strength that gains on test, where dev chose another that failed."""
    row = figures.verdict
    if row["verdict"] in CLAIMS or row["behaviour"]:
        return None
    best = next(iter(results.rows(_GAINS, figures.key)), None)
    return best if best and best["strength"] != row["strength"] else None


def _at_one_strength(verdict: Row, evidence: list[Row]) -> dict[str, Row]:
    """Format 1 has no `side_effects`, so they are taken from the chosen strength's evidence."""
    aspects = dict.fromkeys(["stated_share", "forced_share"], "bias")
    aspects |= {"parse_rate": "format", "collapsed": "fluency"}
    aspect = {BIAS: "bias", FORMAT: "format", HARMS: "harm"}.get(verdict["verdict"])
    sides: dict[str, Row] = {}
    for row in sorted(evidence, key=lambda row: row["change"] or 0):
        decides = (row["measure"], row["option"]) == (verdict["measure"], verdict["option"])
        decides = decides and aspect is not None
        own = "fluency" if row["measure"] == "kl" and decides else aspects.get(row["measure"])
        own = own or (aspect if decides else None)
        if own and not sides.get(own, {}).get("decides"):
            least = COLLAPSE if own == "fluency" else SHIFT
            clear = row["p"] < verdict["alpha"] and abs(row["change"]) >= least
            sides[own] = row | {"found": decides or clear, "decides": decides, "start": 0.0}
            sides[own] |= {"strength": verdict["strength"]}
    return sides
