"""What a run found, as plain sentences. The Overview page and every report read them here."""

from dataclasses import dataclass

from reasonscope.evidence import paths, verdict
from reasonscope.evidence.answers import CUT_OFF_ADVICE, CUT_OFF_SHARE
from reasonscope.evidence.claims import LEVEL
from reasonscope.evidence.stored import Row, read_figures
from reasonscope.store import Results
from reasonscope.study.verdict import VerdictSettings
from reasonscope.vectors import UNSTEERED
from reasonscope.views import features, heads, reach, refinement, spans, training
from reasonscope.views.bias import behaviour
from reasonscope.views.story import Story

NOTES = "Before you rely on these figures"
BRACKETS = "Square brackets hold paired 95% intervals."
# A task's own vector is always tried on that task, and a refinement has a parent.
_UNTRIED = """SELECT name FROM judged_vectors
WHERE task IS NULL AND parent IS NULL AND name NOT IN (SELECT arm FROM verdicts) ORDER BY name"""

ANALYSES = {
    "Refinement": refinement.sentences,
    "Features": features.sentences,
    "Heads that carry the effect": heads.sentences,
    "Phrases that steering favours": spans.sentences,
    "Fixed bias": behaviour.sentences,
}


@dataclass(frozen=True)
class Finding:
    """The verdict on one vector and task, in words."""

    task: str
    vector: str
    strength: float  # chosen on dev
    verdict: str
    headline: str  # the label, and what to do
    sentence: str  # the headline, the reach, then the aspects
    caveats: tuple[str, ...]
    aspects: dict[str, str]  # what happened to reasoning, bias, format and fluency
    shown_at: float  # the strength whose replies show the verdict
    reach: str  # where a claim holds and what it costs; empty for other verdicts
    gist: str  # the one fact behind the verdict, as a clause

    @property
    def title(self) -> str:
        """The vector, the task and the label, as a heading."""
        return f"{self.vector} on {self.task}: {self.verdict}"


def verdicts(results: Results) -> list[Finding]:
    """Returns a finding for each judged vector on each of its tasks."""
    found = []
    for figures in read_figures(results):
        row = figures.verdict
        story = Story.of(results, figures)
        headline, aspects = story.headline(), story.aspects(paths.lessens_bias(results, figures))
        if shuffled := training.beside_shuffled(results, *figures.key):
            aspects[next(iter(aspects))] += f" {shuffled}"
        where = reach.sentence(results, *figures.key)
        told = [headline, where, *(f"{name}: {text}" for name, text in aspects.items())]
        sentence = " ".join(filter(None, told))
        caveats = story.caveats() + reach.untried(results, *figures.key)
        about = row["task"], row["arm"], row["strength"], row["verdict"]
        shown_at = (figures.cause or row)["strength"]
        told_as = headline, sentence, caveats, aspects
        found.append(Finding(*about, *told_as, shown_at, where, story.gist()))
    return found


def analyses(results: Results) -> dict[str, list[str]]:
    """Returns the sentences of every other analysis that has results, by heading."""
    return {title: lines for title, tell in ANALYSES.items() if (lines := tell(results))}


def notes(results: Results) -> list[str]:
    """Returns the warnings that hold for the whole run."""
    lines = []
    if results.run["random_weights"]:
        lines.append("The model's weights were random, so only this run's timings mean anything.")
    if late := results.column("SELECT stage FROM stages WHERE state <> 'done' ORDER BY position"):
        lines.append(f"Unfinished stages: {', '.join(late)}. Resume with: {results.run['command']}")
    lines += results.column("SELECT error FROM stages WHERE error IS NOT NULL ORDER BY position")
    if results.missing("verdicts") is None:
        lines += _fewer_controls(results.study["verdict"]) + _many_verdicts(results)
        lines += [
            f"{name} has no verdict, as it was tried on no task. List one under its tasks."
            for name in results.column(_UNTRIED)
        ]
    sql = "SELECT message FROM notes WHERE coalesce(arm, $1) = $1"
    return list(dict.fromkeys(lines + _cut_off(results) + results.column(sql, [UNSTEERED])))


def _cut_off(results: Results) -> list[str]:
    """Returns one line for all tasks. A steered arm's share is a caveat of its verdict."""
    rows = results.rows(
        """SELECT task, max(cut_off) AS share FROM effects JOIN tasks USING (task)
        WHERE arm = ? AND split = 'test' AND variant IN ('weak', 'strong')
        GROUP BY task, position HAVING share > ? ORDER BY position""",
        [UNSTEERED, CUT_OFF_SHARE],
    )
    shares = ", ".join(f"{row['share']:.0%} on {row['task']}" for row in rows)
    line = f"Unsteered test replies hit the token limit: up to {shares}. {CUT_OFF_ADVICE}"
    return [line] if rows else []


def _many_verdicts(results: Results) -> list[str]:
    """Each verdict has its own level, so that adding a vector changes no other's."""
    labels = results.column("SELECT verdict FROM verdicts WHERE settled IS NOT NULL")
    if len(labels) * LEVEL / 2 <= 0.05 or not set(labels) & set(verdict.CLAIMS):
        return []
    return [
        f"This run has {len(labels)} verdicts. A vector with no effect earns a claim at most about "
        f"one time in {2 / LEVEL:.0f}, and a lucky random direction up to about one time in 15. "
        "Check a claim that you picked from among them on fresh items."
    ]


def _fewer_controls(settings: Row) -> list[str]:
    cuts = [
        f"{key} = {str(settings[key]).lower()} (usually {str(usual).lower()})"
        for key, usual in VerdictSettings().model_dump(exclude={"max_kl", "cost_task"}).items()
        if settings[key] < usual
    ]
    return [f"The verdicts rest on fewer controls than usual: {', '.join(cuts)}."] if cuts else []
