"""Queries and sentences about SAE features, for pages and reports."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from reasonscope.clients.neuronpedia import MISMATCH, Feature, FeatureId, Listing, Neuronpedia
from reasonscope.store import Results
from reasonscope.study.published import SETTINGS, short_name
from reasonscope.views.refinement_tables import confound
from reasonscope.views.wording import extent

CONTEXTS = 5
MEASURES = {"decoder": "Decoder cosine", "explanation": "Explanation", "contexts": "Contexts"}
_ORDER = f"list_position({list(SETTINGS)}, setting)"


@dataclass
class Meanings:
    """What is known of some features of one SAE without asking the network."""

    listing: Listing | None = None
    mismatch: str | None = None  # why the id that the SAE claims is not used
    explained: dict[int, Feature] = field(default_factory=dict)
    contexts: dict[int, list[dict[str, Any]]] = field(default_factory=dict)

    def id(self, feature: int) -> FeatureId | None:
        return FeatureId(self.listing.id, int(feature)) if self.listing else None

    def label(self, feature: int) -> str:
        if (known := self.explained.get(feature)) and known.explanations:
            return known.explanations[0]
        tokens = [context["token"].replace("\n", "↵") for context in self.contexts.get(feature, [])]
        shown = list(dict.fromkeys(f"“{token.strip() or '␣'}”" for token in tokens if token))
        return "fires on " + ", ".join(shown[:3]) if shown else ""

    def unfetched(self, features: Iterable[int]) -> list[FeatureId]:
        return [id for f in features if f not in self.explained and (id := self.id(f))]


def meanings(run: Results | None, sae: str, features: Iterable[int]) -> Meanings:
    if run is None:
        return Meanings()
    listed = sorted(set(map(int, features)))
    listing = next(map(Listing.of, run.rows("FROM saes WHERE name = ?", [sae])), None)
    found, mine = Meanings(), "WHERE sae = $1 AND list_contains($2, feature)"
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
    return next(iter(run.rows("FROM saes WHERE role = ?", [role])), None)


def sae_sentence(run: Results, sae: dict[str, Any]) -> str:
    """Where an SAE comes from, and above all whether it was made for another model."""
    what = f"SAE of {sae['width']:,} features at layer {sae['layer']}"
    if sae["origin"] == "trained":
        return f"{what}, trained on this model's own activations."
    what += f" ({sae['name']})." if sae["origin"] == "published" else ", from the study's folder."
    ours, theirs = short_name(run.run["model"]), short_name(sae["trained_on"])
    if not theirs or theirs == ours:
        return what
    other = "the base model" if ours.startswith(theirs) else "another model"
    return f"{what} It and its explanations come from {other}, {sae['trained_on']}."


def fit(run: Results, role: str) -> pd.DataFrame:
    return run.frame(
        f"""SELECT task AS "Task", setting AS "Replies read", f.replies AS "Replies",
            tokens AS "Tokens", explained_variance AS "Variance explained",
            active AS "Active features a token"
        FROM sae_fit f JOIN tasks USING (task) WHERE role = ? ORDER BY position, {_ORDER}""",
        [role],
    )


def fit_title(table: pd.DataFrame) -> str:
    return f"The SAE explains {extent(table['Variance explained'], '.0%')} of the variance"


def comparisons(run: Results) -> dict[str, dict[str, str]]:
    """By task: each setting that has deltas, with its baseline."""
    found: dict[str, dict[str, str]] = {}
    for row in run.rows(
        f"""SELECT DISTINCT task, setting, baseline, position
        FROM feature_deltas JOIN tasks USING (task) ORDER BY position, {_ORDER}"""
    ):
        found.setdefault(row["task"], {})[row["setting"]] = row["baseline"]
    return found


def deltas(run: Results, task: str, setting: str) -> pd.DataFrame:
    return run.frame(
        """SELECT feature AS "Feature", after - before AS "Change in mean activation",
            before AS "Before", after AS "After"
        FROM feature_deltas WHERE task = ? AND setting = ? ORDER BY 2 DESC, 1""",
        [task, setting],
    )


def deltas_title(table: pd.DataFrame, task: str, setting: str) -> str:
    rises = table["Change in mean activation"].iloc[0] > 0
    top, verb = (table.iloc[0], "raises") if rises else (table.iloc[-1], "lowers")
    cause = "Steering" if setting == "naive" else "Refinement"
    return (
        f"{cause} {verb} feature {top['Feature']:.0f} most on {task}: its mean activation goes "
        f"from {top['Before']:.2f} to {top['After']:.2f}"
    )


def neighbours(run: Results, task: str, feature: int) -> pd.DataFrame:
    table = run.frame(
        """SELECT other_task AS "Task", measure AS "Nearest by", neighbour AS "Feature",
            similarity AS "Similarity"
        FROM feature_neighbours n JOIN tasks t ON t.task = other_task
        WHERE n.task = ? AND feature = ? ORDER BY position, measure <> 'decoder'""",
        [task, feature],
    )
    return table.replace({"Nearest by": MEASURES})


def neighbours_title(table: pd.DataFrame, feature: int) -> str:
    if same := list(dict.fromkeys(table["Task"][table["Feature"] == feature])):
        return f"Feature {feature} is itself a top feature of {' and '.join(same)}"
    by_one_measure = table[table["Nearest by"] == table["Nearest by"].iloc[0]]
    best = by_one_measure.loc[by_one_measure["Similarity"].idxmax()]
    return (
        f"Feature {feature} is nearest to feature {best['Feature']} of {best['Task']} "
        f"({best['Nearest by'].lower()} {best['Similarity']:.2f})"
    )


def coactivation(run: Results) -> pd.DataFrame:
    """A setting is named "task, setting"; a task's name holds no comma."""
    order = [f"{t}.position, {_ORDER.replace('setting', f'setting_{t}')}" for t in "ab"]
    return run.frame(
        f"""SELECT task_a || ', ' || setting_a AS "Setting",
            task_b || ', ' || setting_b AS "Compared with",
            similarity AS "Co-activation", shared AS "Shared features"
        FROM coactivation JOIN tasks a ON a.task = task_a JOIN tasks b ON b.task = task_b
        ORDER BY {", ".join(order)}"""
    )


def between_tasks(run: Results) -> pd.DataFrame:
    """Co-activation of each pair of tasks under one and the same setting."""
    table = run.frame(
        """SELECT task_a || ' and ' || task_b AS "Tasks", setting_a AS setting, similarity
        FROM coactivation JOIN tasks a ON a.task = task_a JOIN tasks b ON b.task = task_b
        WHERE setting_a = setting_b AND a.position < b.position ORDER BY a.position, b.position"""
    )
    wide = table.pivot_table("similarity", "Tasks", "setting", sort=False)
    return wide[[setting for setting in SETTINGS if setting in wide]].rename_axis(columns=None)


def coactivation_title(pairs: pd.DataFrame) -> str:
    if pairs.empty:
        return "How far the settings share their most active features"
    means = ", ".join(f"{mean:.2f} {setting}" for setting, mean in pairs.mean().items())
    return f"Mean co-activation between tasks: {means}"


def closest_title(pairs: pd.DataFrame) -> str:
    tasks, setting = pairs.stack().idxmax()
    return f"The overlap is largest for {tasks}, {setting}: {pairs.loc[tasks, setting]:.2f}"


def shared(run: Results, first: str, second: str) -> pd.DataFrame:
    """The features behind one cell, by what they add to it."""
    return run.frame(
        """SELECT feature AS "Feature", a.mean AS "Mean in the first",
            b.mean AS "Mean in the second"
        FROM top_features a JOIN top_features b USING (feature)
        WHERE a.task || ', ' || a.setting = ? AND b.task || ', ' || b.setting = ?
        ORDER BY least(a.mean, b.mean) DESC, feature""",
        [first, second],
    )


def sentences(run: Results) -> list[str]:
    sae = sae_of(run, "features")
    found = comparisons(run)
    if sae is None or not found:
        return []
    lines = [f"{sae_sentence(run, sae)} {fit_title(fit(run, 'features'))}."]
    lines += [
        f"{deltas_title(deltas(run, task, setting), task, setting)}."
        for task, settings in found.items()
        for setting in settings
    ]
    if len(pairs := between_tasks(run)):
        lines.append(f"{coactivation_title(pairs)}. {confound(run)}".strip())
    return lines
