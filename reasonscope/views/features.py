"""The exhibits about SAE features, and what is known of each feature's meaning."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import partial
from textwrap import shorten
from typing import Any

import pandas as pd

from reasonscope.clients.neuronpedia import MISMATCH, Feature, FeatureId, Listing, Neuronpedia
from reasonscope.store import Results
from reasonscope.study import published
from reasonscope.study.published import SETTINGS, short_name
from reasonscope.vectors import UNSTEERED
from reasonscope.views import charts
from reasonscope.views.exhibit import Exhibit
from reasonscope.views.formats import cell
from reasonscope.views.refinement import confound
from reasonscope.views.spans import judged
from reasonscope.views.wording import extent

CONTEXTS = 5  # shown for each feature
CHANGE = "Change in mean activation"
MEASURES = {"decoder": "Decoder cosine", "explanation": "Explanation", "contexts": "Contexts"}
_FITTED_ON = {
    "subspace": "On the replies of each task's training pairs.",
    "features": "On test replies. Steering pushes activations away from what the SAE has seen: the "
    "less it explains of an arm, the less its features say about that arm.",
}
_MISLEADS = "The SAE fits these replies worse than a constant guess, so its features may mislead. "
_READ = {
    "generation": "over the tokens of each arm's own test replies. They include the effect of the "
    "text having changed.",
    "likelihood": "over the same tokens in both: each test prompt's last, any prefill, and the "
    "option that the unsteered model prefers.",
}
_ORDER = f"list_position({list(SETTINGS)}, setting)"


@dataclass
class Meanings:
    """What is known of some features of one SAE without asking the network."""

    sae: str = ""  # its name in the run, or its id on Neuronpedia
    listing: Listing | None = None
    mismatch: str | None = None  # why the id that the SAE claims is not used
    explained: dict[int, Feature] = field(default_factory=dict)
    contexts: dict[int, list[dict[str, Any]]] = field(default_factory=dict)

    def id(self, feature: int) -> FeatureId | None:
        """Returns a feature's id on Neuronpedia, or None if the SAE is not listed there."""
        return FeatureId(self.listing.id, int(feature)) if self.listing else None

    def label(self, feature: int) -> str:
        """Returns a feature's explanation, or else the tokens that it fires on, or nothing."""
        if (known := self.explained.get(feature)) and known.explanations:
            return known.explanations[0]
        tokens = [context["token"] for context in self.contexts.get(feature, [])]
        shown = list(dict.fromkeys(map(quoted, filter(None, tokens))))
        return "fires on " + ", ".join(shown[:3]) if shown else ""

    def unfetched(self, features: Iterable[int]) -> list[FeatureId]:
        """Returns the ids of those features that Neuronpedia has not yet been asked about."""
        return [id for f in features if f not in self.explained and (id := self.id(f))]


def quoted(token: str) -> str:
    """Returns a token in quotes, with a mark for a line break or for a space alone."""
    shown = token.replace("\n", "↵").strip()
    return f"“{shown or '␣'}”"


def meanings(run: Results | None, sae: str, features: Iterable[int]) -> Meanings:
    """Returns what the run and the local cache know of these features of the SAE named `sae`."""
    if run is None:
        return Meanings(sae)
    listed = sorted(set(map(int, features)))
    listing = next(map(Listing.of, run.rows("FROM saes WHERE name = ?", [sae])), None)
    found, mine = Meanings(sae), "WHERE sae = $1 AND list_contains($2, feature)"
    if listing:
        client = Neuronpedia()
        noted = "SELECT message FROM notes WHERE kind = ? AND contains(message, ?)"
        found.mismatch = client.mismatch(listing) or run.value(noted, [MISMATCH, f" {listing.id} "])
    if listing and not found.mismatch:
        found.listing = listing
        for row in run.rows(f"FROM feature_explanations {mine}", [sae, listed]):
            found.explained[row["feature"]] = Feature.model_validate(row | {"examples": []})
        if client.vouches_for(listing):
            cached = client.cached(found.unfetched(listed))
            found.explained |= {id.feature: one for id, one in cached.items()}
    for row in run.rows(
        f"""FROM (
            SELECT DISTINCT ON (feature, before, token, after) c.*, task, arm
            FROM feature_contexts c JOIN replies USING (reply_id) {mine} ORDER BY activation DESC)
        QUALIFY row_number() OVER (PARTITION BY feature ORDER BY activation DESC) <= {CONTEXTS}
        ORDER BY activation DESC""",
        [sae, listed],
    ):
        found.contexts.setdefault(row["feature"], []).append(row)
    return found


def sae_of(run: Results, role: str) -> dict[str, Any] | None:
    """Returns the row of `saes` with this role, if there is one."""
    return next(iter(run.rows("FROM saes WHERE role = ?", [role])), None)


def sae_sentence(run: Results, sae: dict[str, Any]) -> str:
    """Returns where an SAE comes from, and above all whether it was made for another model."""
    what = f"SAE of {sae['width']:,} features at layer {sae['layer']}"
    if sae["origin"] == "trained":
        return f"{what}, trained on this model's own activations."
    what += f" ({sae['name']})." if sae["origin"] == "published" else ", from the study's folder."
    ours, theirs = short_name(run.run["model"]), short_name(sae["trained_on"])
    if not theirs or theirs == ours:
        return what
    other = "the base model" if ours.startswith(theirs) else "another model"
    return f"{what} It and its explanations come from {other}, {sae['trained_on']}."


def fit(run: Results, role: str) -> Exhibit | None:
    """Returns how much of the activations the SAE with this role explains, if the run has one."""
    table = run.frame(
        f"""SELECT task AS "Task", setting AS "Replies read", f.replies AS "Replies",
            tokens AS "Tokens", explained_variance AS "Variance explained",
            active AS "Active features a token"
        FROM sae_fit f JOIN tasks USING (task) WHERE role = ? ORDER BY position, {_ORDER}""",
        [role],
    )
    if table.empty or not (sae := sae_of(run, role)):
        return None
    title = f"The SAE explains {extent(table['Variance explained'], '.0%')} of the variance"
    formats = {"Tokens": ",", "Variance explained": ".1%", "Active features a token": ".1f"}
    note = sae_sentence(run, sae)
    return Exhibit(f"sae-fit-{role}", title, _FITTED_ON[role], table, note=note, formats=formats)


def sae_for_vector(run: Results, task: str, vector: str) -> dict[str, Any] | None:
    """Returns the row of `saes` that a vector's features on a task belong to, if it has any."""
    sql = "FROM saes WHERE name IN (SELECT sae FROM feature_changes WHERE task = ? AND arm = ?)"
    return next(iter(run.rows(f"{sql} ORDER BY role <> 'features'", [task, vector])), None)


def why_none(run: Results, task: str, vector: str) -> str:
    """Returns why a judged vector has no features on a task."""
    noted = "SELECT message FROM notes WHERE (kind, task, arm) = ('no_features', ?, ?)"
    older = "An earlier version of Reasonscope made this run. Run its study again to measure them."
    reason = run.missing("features") or older
    return run.value(noted, [task, vector]) or f"{vector} has no features on {task}. {reason}"


def deltas(run: Results, sae: dict[str, Any], task: str, vector: str) -> Exhibit:
    """Returns the features of this SAE that a vector raises and lowers most on a task."""
    rows = "FROM feature_changes JOIN tasks USING (task) WHERE task = ? AND arm = ?"
    table = run.frame(
        f"""SELECT feature AS "Feature", after - before AS "{CHANGE}", before AS "Before",
            after AS "After" {rows} ORDER BY 2 DESC, 1""",
        [task, vector],
    )
    about = run.rows(f"SELECT baseline, explained_variance, readout {rows}", [task, vector])[0]
    top, verb = (table.iloc[0], "raises") if table[CHANGE][0] > 0 else (table.iloc[-1], "lowers")
    if about["baseline"] == UNSTEERED:
        cause, caveat = "Steering" + f" with {vector}" * (vector != task), ""
    else:
        cause, caveat = "Refinement", confound(run, task)
    explained = about["explained_variance"]
    fitted = f"It explains {cell(explained, '.0%')} of the variance under {vector}."
    return Exhibit(
        "feature-deltas",
        f"{cause} {verb} feature {top['Feature']:.0f} most on {task}: its mean activation goes "
        f"from {top['Before']:.2f} to {top['After']:.2f}",
        f"{_MISLEADS * (explained is not None and explained <= 0)}"
        f"The largest rises and falls from {about['baseline']} to {vector} at its chosen strength, "
        f"{_READ[about['readout']]} Click a bar.",
        table,
        note=f"{sae_sentence(run, sae)} {fitted} {caveat}",
    )


def as_bars(deltas: Exhibit, known: Meanings) -> Exhibit:
    """Returns that exhibit as a chart, with each bar labelled by its feature's meaning."""
    labels = [f"#{feature} {known.label(feature)}" for feature in deltas.table["Feature"]]
    table = deltas.table.assign(Meaning=[shorten(text, 58, placeholder="…") for text in labels])
    chart = partial(charts.intervals, table, "Meaning", CHANGE, pick=True)
    return replace(deltas, table=table, chart=chart)


def neighbours(run: Results, task: str, vector: str, feature: int) -> Exhibit | None:
    """Returns the other tasks' features that are most like one which a task's own vector raised."""
    table = run.frame(
        """SELECT other_task AS "Task", measure AS "Nearest by", neighbour AS "Feature",
            similarity AS "Similarity"
        FROM feature_neighbours n JOIN tasks t ON t.task = other_task
        WHERE n.task = ? AND feature = ? AND (n.task, ?) IN (SELECT task, name FROM judged_vectors)
        ORDER BY position, measure <> 'decoder'""",
        [task, feature, vector],
    ).replace({"Nearest by": MEASURES})
    if table.empty:
        return None
    by_one_measure = table[table["Nearest by"] == table["Nearest by"].iloc[0]]
    other, measure, nearest, similarity = table.loc[by_one_measure["Similarity"].idxmax()]
    found = f"nearest to feature {nearest} of {other} ({measure.lower()} {similarity:.2f})"
    if same := list(dict.fromkeys(table["Task"][table["Feature"] == feature])):
        found = f"itself a top feature of {' and '.join(same)}"
    how = (
        "The nearest among each other task's 100 most active features under naive steering: by "
        "direction, and by the words that explanations or contexts share."
    )
    return Exhibit("neighbours", f"Feature {feature} is {found}", how, table)


def coactivation(run: Results) -> Exhibit:
    """Returns the overlap of every two settings, each named "task, setting"."""
    order = [f"{t}.position, {_ORDER.replace('setting', f'setting_{t}')}" for t in "ab"]
    table = run.frame(
        f"""SELECT task_a || ', ' || setting_a AS "Setting",
            task_b || ', ' || setting_b AS "Compared with",
            similarity AS "Co-activation", shared AS "Shared features"
        FROM coactivation JOIN tasks a ON a.task = task_a JOIN tasks b ON b.task = task_b
        ORDER BY {", ".join(order)}"""
    )
    means = ", ".join(f"{mean:.2f} {setting}" for setting, mean in _pairs(run).mean().items())
    one_task = "How far the settings share their most active features"
    axes = "Compared with", "Setting"
    return Exhibit(
        "coactivation",
        f"Mean co-activation between tasks: {means}" if means else one_task,
        "Overlap of two settings' 100 most active features, weighted by mean activation: 1 is "
        "identical and 0 is none shared. Click a cell to open the shared features.",
        table,
        partial(charts.heatmap, table, *axes, "Co-activation", signed=False, limit=1, pick=True),
        confound(run),
    )


def _pairs(run: Results) -> pd.DataFrame:
    """Returns a row for each pair of tasks, with their co-activation under each setting."""
    table = run.frame(
        """SELECT task_a || ' and ' || task_b AS "Tasks", setting_a AS setting, similarity
        FROM coactivation JOIN tasks a ON a.task = task_a JOIN tasks b ON b.task = task_b
        WHERE setting_a = setting_b AND a.position < b.position ORDER BY a.position, b.position"""
    )
    wide = table.pivot_table("similarity", "Tasks", "setting", sort=False)
    return wide[[setting for setting in SETTINGS if setting in wide]].rename_axis(columns=None)


def between_tasks(run: Results, beside: bool = False) -> Exhibit | None:
    """Returns the overlap of each pair of tasks, if there are two. `beside` adds the paper's."""
    if not len(pairs := _pairs(run)):
        return None
    tasks, setting = pairs.stack().idxmax()
    return Exhibit(
        "coactivation-pairs",
        f"The overlap is largest for {tasks}, {setting}: {pairs.loc[tasks, setting]:.2f}",
        "Both tasks under the same setting. A rise means that they draw closer.",
        published.beside(pairs, published.coactivation() if beside else None, "Tasks"),
        note=published.NOTE * beside,
    )


def shared(run: Results, first: str, second: str) -> Exhibit:
    """Returns the features behind the cell of `coactivation` that these two settings name."""
    table = run.frame(
        """SELECT feature AS "Feature", a.mean AS "Mean in the first",
            b.mean AS "Mean in the second"
        FROM top_features a JOIN top_features b USING (feature)
        WHERE a.task || ', ' || a.setting = ? AND b.task || ', ' || b.setting = ?
        ORDER BY least(a.mean, b.mean) DESC, feature""",
        [first, second],
    )
    title = f"{len(table)} features are shared by “{first}” and “{second}”"
    return Exhibit("shared-features", title, "Those that add most to the cell come first.", table)


def sentences(run: Results) -> list[str]:
    """Returns, for a report, what each judged vector does to features, or why it has none."""
    if run.missing("features"):
        return []
    fitted = fit(run, "features")
    lines = [f"{fitted.note} {fitted.title}."] if fitted else []
    for task, vector in judged(run):
        if not (sae := sae_for_vector(run, task, vector)):
            lines.append(why_none(run, task, vector))
            continue
        exhibit = deltas(run, sae, task, vector)
        told = fitted and sae == sae_of(run, "features")
        # The fit of the other settings would hide this one's.
        warning = _MISLEADS * (_MISLEADS in exhibit.how)
        note = exhibit.note if warning or not told else ""
        lines.append(f"{exhibit.title}. {warning}{note}".strip())
    if between_tasks(run):
        lines.append(f"{coactivation(run).title}. {confound(run)}".strip())
    return lines
