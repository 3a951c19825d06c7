"""What a run found, as plain sentences. The Overview page and every report read them here."""

from collections import defaultdict
from dataclasses import dataclass

from reasonscope import (
    behaviour_text,
    exhibits,
    feature_tables,
    heads,
    refinement_tables,
    spans,
    verdict,
)
from reasonscope.arms import UNSTEERED
from reasonscope.exhibits import Exhibit, Row
from reasonscope.formats import cell
from reasonscope.measures import CUT_OFF_ADVICE, CUT_OFF_SHARE
from reasonscope.store import Results
from reasonscope.study.verdict import VerdictSettings
from reasonscope.wording import counted

NOTES = "Before you rely on these figures"
BRACKETS = "Square brackets hold paired 95% intervals."

_VERDICTS = """
SELECT v.*, scoring, behaviour, mode, steer_from
FROM verdicts v JOIN tasks USING (task)
JOIN (SELECT DISTINCT name, mode, steer_from FROM vectors) ON name = arm ORDER BY v.position
"""
_DOUBTS = {
    "dprime": "the model's preference moved too and the d′ of its choices did not follow",
    "shared_score": "the parse rate moved too, and items answered both times did not follow",
    "own_score": "it did not outgrow the score against unrelated references",
    "one_answer": "every item has the same right answer, so a preference would do as much",
    "chance": "it did not end clearly above chance",
    "random": "a random direction did as well",
}
ANALYSES = {
    "Refinement": refinement_tables.sentences,
    "Features": feature_tables.sentences,
    "Heads that carry the effect": heads.sentences,
    "Phrases that steering favours": spans.sentences,
    "Fixed bias": behaviour_text.sentences,
}


@dataclass(frozen=True)
class Finding:
    task: str
    vector: str
    strength: float
    verdict: str
    headline: str  # the start of `sentence`: the score, and what decided the verdict
    sentence: str
    caveats: tuple[str, ...]

    @property
    def title(self) -> str:
        return f"{self.vector} on {self.task}: {self.verdict}"


def verdicts(results: Results) -> list[Finding]:
    """One for each vector on each of its tasks."""
    figures: dict[tuple[str, str], list[Row]] = defaultdict(list)
    for row in results.rows("FROM evidence"):
        figures[row["task"], row["arm"]].append(row)
    unreachable = results.column("SELECT task FROM notes WHERE kind = 'first_token'")
    found = []
    for row in results.rows(_VERDICTS):
        story = _Story(row, figures[row["task"], row["arm"]], row["task"] in unreachable)
        about = row["task"], row["arm"], row["strength"], row["verdict"]
        headline, rest = story.parts()
        told = " ".join(headline), " ".join(headline + rest)
        found.append(Finding(*about, *told, story.caveats()))
    return found


def summary(results: Results) -> Exhibit:
    """All the verdicts in one picture."""
    return exhibits.summary(results, results.rows(_VERDICTS))


def evidence(results: Results, finding: Finding) -> list[Exhibit]:
    """What a finding's sentence opens onto."""
    where = "WHERE task = ? AND arm = ?"
    (row,) = results.rows(f"FROM ({_VERDICTS}) {where}", [finding.task, finding.vector])
    return exhibits.behind(results, row)


def analyses(results: Results) -> dict[str, list[str]]:
    """The other analyses' sentences, by heading."""
    return {title: lines for title, tell in ANALYSES.items() if (lines := tell(results))}


def notes(results: Results) -> list[str]:
    """What holds for the whole run."""
    lines = []
    if results.run["random_weights"]:
        lines.append("The model's weights were random, so only this run's timings mean anything.")
    if late := results.column("SELECT stage FROM stages WHERE state <> 'done' ORDER BY position"):
        lines.append(f"Unfinished stages: {', '.join(late)}. Resume with: {results.run['command']}")
    lines += results.column("SELECT error FROM stages WHERE error IS NOT NULL ORDER BY position")
    if results.missing("verdicts") is None:
        lines += _fewer_controls(results.study["verdict"])
        lines += [
            f"{name} has no verdict, as it was tried on no task. List one under its tasks."
            for name in results.column(
                """SELECT DISTINCT name FROM vectors WHERE kind IN ('contrast', 'imported')
                AND name NOT IN (SELECT arm FROM verdicts) ORDER BY name"""
            )
        ]
    sql = "SELECT message FROM notes WHERE coalesce(arm, $1) = $1 AND kind <> 'cut_off'"
    return list(dict.fromkeys(lines + _cut_off(results) + results.column(sql, [UNSTEERED])))


def _cut_off(results: Results) -> list[str]:
    """One line for all tasks. A steered arm's share is a caveat of its verdict."""
    rows = results.rows(
        """SELECT task, max(cut_off) AS share FROM effects JOIN tasks USING (task)
        WHERE arm = ? AND split = 'test' AND variant <> 'swapped'
        GROUP BY task, position HAVING share > ? ORDER BY position""",
        [UNSTEERED, CUT_OFF_SHARE],
    )
    shares = ", ".join(f"{row['share']:.0%} on {row['task']}" for row in rows)
    line = f"Unsteered test replies hit the token limit: up to {shares}. {CUT_OFF_ADVICE}"
    return [line] if rows else []


def _fewer_controls(settings: Row) -> list[str]:
    cuts = [
        f"{key} = {str(settings[key]).lower()} (usually {str(usual).lower()})"
        for key, usual in VerdictSettings().model_dump(exclude={"max_kl", "cost_task"}).items()
        if settings[key] < usual
    ]
    return [f"The verdicts rest on fewer controls than usual: {', '.join(cuts)}."] if cuts else []


class _Story:
    """Tells one verdict from its figures."""

    def __init__(self, row: Row, figures: list[Row], first_token: bool) -> None:
        self.row = row
        self.unreachable = first_token and row["steer_from"] == "generated"
        wanted = (
            f for f in figures if f["option"] in (None, row["option"]) or f["measure"] == "cost"
        )
        self.figures = {figure["measure"]: figure for figure in wanted}

    def parts(self) -> tuple[list[str], list[str]]:
        """The sentences that decide the verdict, and the others."""
        row, main = self.row, self.row["criterion"]
        strength = cell(row["strength"], "+g")
        how = "Projected out" if row["mode"] == "ablate" else f"At strength {strength}"
        count = counted(row["items"], "test item")
        if not row["behaviour"]:
            count += f": {row['fixed']:,} fixed, {row['broken']:,} broken"
        lead = [f"{how}, {self._move('score', main == 'score')} on {count}."]
        rest: list[str] = []
        if main != "score":
            decides = row["measure"] == main and row["verdict"] != verdict.NO_EVIDENCE
            part = lead if decides or row["doubt"] else rest
            part.append(f"{_capital(self._move(main, True))}, where 0.5 is chance.")
        if row["doubt"]:
            lead.append(f"That change is significant, but does not count: {_DOUBTS[row['doubt']]}.")
        if row["measure"] != main:
            lead.append(f"{_capital(self._move(row['measure'], True))}.")
        elif row["verdict"] in verdict.CLAIMS:
            rest.append(f"No random direction of the {row['directions']} tried did as well.")
        elif row["verdict"] == verdict.NO_EVIDENCE:
            rest.append(self._reach())
        if "cost" in self.figures:
            lead.append(f"{_capital(self._move('cost', True))}.")
        return lead, rest

    def caveats(self) -> tuple[str, ...]:
        row, lines = self.row, []
        usual = VerdictSettings().confirm_directions
        if row["verdict"] in verdict.CLAIMS and row["directions"] < usual:
            lines.append(f"Only a screen: a full study tries {usual} random directions.")
        if row["verdict"] == verdict.MOVES and "cost" not in self.figures:
            lines.append("Its cost is unknown: add a task with right answers to measure it.")
        if self.unreachable and row["verdict"] != verdict.NO_EVIDENCE:
            lines.append(
                "Most answers come in the first token, which this vector cannot reach, so it left "
                'them as they were. To steer them, set steer_from = "last_prompt_token".'
            )
        if (cut := self.figures["cut_off"]["after"]) > CUT_OFF_SHARE:
            lines.append(f"{cut:.0%} of its replies hit the token limit.")
        return tuple(lines)

    def _move(self, measure: str, interval: bool) -> str:
        figure = self.figures[measure]
        name, spec = exhibits.name(self.row, figure), exhibits.spec(self.row, measure)
        before, after = (cell(figure[key], spec) for key in ("before", "after"))
        if measure == "kl":
            return f"{name} was {after} nats a token"
        move = f"stayed at {after}" if before == after else f"went from {before} to {after}"
        return f"{name} {move}" + f" ({exhibits.change(figure, spec)})" * interval

    def _reach(self) -> str:
        """What this sample could have found, and what would settle the question."""
        row = self.row
        if self.unreachable:
            return (
                "Most answers come in the first token, which this vector cannot reach, so this "
                'says little about it: set steer_from = "last_prompt_token".'
            )
        if row["detectable"] is None:
            return "These items are too few to find any change."
        spec = exhibits.spec(row, row["criterion"])
        found, smallest = (exhibits.size(x, spec) for x in (row["detectable"], verdict.SMALLEST))
        could = f"This sample could have found a change of {found}"
        if row["detectable"] >= 1:
            could = "This sample is too small to find any change"
        if row["items_needed"] <= row["items"]:
            return f"{could}, so it is large enough to settle one of {smallest}."
        return f"{could}; about {row['items_needed']:,} items would settle one of {smallest}."


def _capital(text: str) -> str:
    return text[:1].upper() + text[1:]
