"""Which SAE features each vector moves, read from its test replies at the chosen strength."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from rich.filesize import decimal

from reasonscope.backend.sae import SaeInfo
from reasonscope.backend.sae.sources import find, published, sae_for, to_store
from reasonscope.errors import UserError
from reasonscope.precompute.inside import explanations, features, saes
from reasonscope.precompute.inside.features import no_features
from reasonscope.precompute.runtime.stage import (
    Output,
    Part,
    Plan,
    Stage,
    Unfinished,
    Worker,
    card_of,
    ready,
)
from reasonscope.precompute.sweep.replay import TESTED, StoredReply, by_item, stored_replies
from reasonscope.store import Tables
from reasonscope.study import Study
from reasonscope.vectors import UNSTEERED

Arms = dict[tuple[str, str], int]  # by task and vector, the highest layer that the vector acts on

# Replies alone can be too few tokens to train on, as a likelihood task's may have only one.
PROMPT_TOKENS = 64

# The unsteered replies, and those under the listed vectors at their chosen strengths.
_COMPARED = f"""task = $1 AND {TESTED} AND (arm = '{UNSTEERED}' OR (task, arm, strength) IN (
    SELECT task, arm, strength FROM judged_arms WHERE list_contains($2, arm)))"""
_PLAIN = f"arm = '{UNSTEERED}' AND variant = 'weak' AND sample = 0"
_UNEXPLAINED = """SELECT task, arm FROM judged_arms ANTI JOIN feature_changes USING (task, arm)
ANTI JOIN (FROM notes WHERE kind = 'no_features') USING (task, arm) ORDER BY ALL"""
_LISTED = """SELECT sae, feature FROM feature_shifts UNION SELECT name, feature FROM saes,
(SELECT feature FROM feature_deltas UNION SELECT feature FROM top_features) WHERE role = 'features'
"""


def plan(study: Study, results: Tables) -> Plan:
    """Measure the features of every judged arm, or leave a note that says why it has none."""
    vectors, named = results.vectors(role="judged"), study.features.layer
    judged = results.rows("SELECT task, arm FROM judged_arms ORDER BY ALL")
    arms = {(row["task"], row["arm"]): max(vectors[row["arm"]].weights) for row in judged}
    above = {arm: top for arm, top in arms.items() if named is not None and top > named}
    reason = f"It acts above features.layer, which is {named}. Raise that key, or remove it."
    if above:
        yield [ready({"notes": no_features(above, reason)})]
    own = {arm: top for arm, top in arms.items() if arm not in above and vectors[arm[1]].task}
    others = {arm: top for arm, top in arms.items() if arm not in above | own}

    if sae := sae_for(results, "features"):
        yield from _own(study, results, sae, own)
        below = {arm: top for arm, top in others.items() if top <= sae.layer}
        yield from _shifts(study, results, sae, below)
        others = {arm: top for arm, top in others.items() if arm not in below}
    if others:
        role = "higher" if sae else "features"
        yield [_sae_part(study, results, role, others)]
        if sae := sae_for(results, role):
            yield from _shifts(study, results, sae, others)
    if left := [(row["task"], row["arm"]) for row in results.rows(_UNEXPLAINED)]:
        reason = "Its test replies are empty, or it changed no feature's activation in them."
        yield [ready({"notes": no_features(left, reason)})]
    yield saes.direction_parts(results, _LISTED)


def _own(study: Study, results: Tables, sae: SaeInfo, arms: Arms) -> Plan:
    """Measure the tasks' own vectors, then explain their features and relate those of the tasks."""
    yield [
        Part(features.measure_settings, inputs, study.model, len(inputs.items), files=sae.files)
        for inputs in _inputs(study, results, sae, arms)
    ]
    listed = "SELECT feature FROM feature_deltas UNION SELECT feature FROM top_features ORDER BY 1"
    yield [ready(explanations.explain(sae, results.column(listed)))]
    yield [explanations.neighbour_part(study, results, sae)]


def _shifts(study: Study, results: Tables, sae: SaeInfo, arms: Arms) -> Plan:
    """Measure contrasts and imported vectors, then explain the features that still need it."""
    parts = []
    for inputs in _inputs(study, results, sae, arms):
        attempt = features.measure_shifts, inputs, [(inputs.task, arm) for arm in inputs.vectors]
        parts.append(Part(_attempt, attempt, study.model, len(inputs.items), files=sae.files))
    yield parts
    listed = """SELECT feature FROM feature_shifts WHERE sae = $1
        EXCEPT SELECT feature FROM feature_explanations WHERE sae = $1 ORDER BY 1"""
    # Neuronpedia is not waited for again if it has just failed.
    failed = results.rows("FROM notes WHERE kind = 'neuronpedia'")
    if not failed and (lacking := results.column(listed, [sae.name])):
        yield [ready(explanations.explain(sae, lacking))]


def _inputs(study: Study, results: Tables, sae: SaeInfo, arms: Arms) -> Iterator[features.Inputs]:
    """The replies of these arms, and the unsteered ones, for each task that has any."""
    for task in dict.fromkeys(task for task, _ in arms):
        names = [arm for own, arm in arms if own == task]
        replies = stored_replies(study, results, _COMPARED, [task, names])
        if items := [_comparable(item) for item in by_item(replies)[: study.features.items]]:
            yield features.Inputs(task, sae, items, study.sae.min_explained_variance)


def _comparable(item: list[StoredReply]) -> list[StoredReply]:
    """On a likelihood task, every arm reads the option that the unsteered model prefers.

    Otherwise a changed answer would move the features of its letter, whatever the vector does.
    """
    plain = next(reply for reply in item if reply.arm == UNSTEERED)
    return [replace(reply, tokens=plain.tokens) for reply in item] if plain.asked else item


def _layer(study: Study, steered: int) -> int:
    """As `features_layer`, but a published SAE further up is preferred to training one."""
    card, layer = card_of(study), saes.features_layer(study, steered)
    above = range(layer, card.n_layers) if study.features.layer is None else ()
    return next((n for n in above if published(saes.settings_of(study), card.name, n)), layer)


def _sae_part(study: Study, results: Tables, role: str, arms: Arms) -> Part:
    """The part that stores one SAE for all these arms, so that their features can be compared."""
    layer = _layer(study, max(arms.values()))
    try:
        # This is done on the driver, since a worker may not see the SAE's folder.
        if found := find(saes.settings_of(study), card_of(study), layer):
            return ready(to_store({role: found}))
    except UserError as error:
        return ready({"notes": no_features(arms, str(error))})
    inputs = saes.training(
        study, {role: layer}, stored_replies(study, results, _PLAIN), PROMPT_TOKENS
    )
    return Part(_attempt, (saes.train, inputs, list(arms)), study.model, len(inputs.replies))


def _attempt(
    inputs: tuple[Callable[[Any, Worker], Output], Any, list[tuple[str, str]]], worker: Worker
) -> Output:
    """Do some work for some arms. If their SAE cannot be had, say so, and let the study go on."""
    work, given, arms = inputs
    try:
        return work(given, worker)
    except UserError as error:
        return Unfinished(notes=no_features(arms, f"{error} Then run the study again."))


def preview(study: Study) -> Iterator[str]:
    """A dry run's line on what the features of contrasts and imported vectors cost."""
    if not saes.analyses_others(study):
        return
    card, settings = card_of(study), saes.settings_of(study)
    # Dev may choose another layer, but the SAEs of one release are alike in size.
    layer, feature_bytes = _layer(study, study.layers[0]), 2 * 4 * card.d_model
    if settings.folder:
        cost = "is read from sae.folder"
    elif source := published(settings, card.name, layer):
        cost = f"is downloaded from {source[0]}"
        with suppress(UserError):  # The study runs without it, so it is valid too.
            if found := find(settings, card, layer):
                cost += f" (up to {decimal(found[0].width * feature_bytes)})"
    else:
        size = decimal(settings.expansion * card.d_model * feature_bytes)
        cost = f"of {size} is trained on the unsteered replies and the ends of their prompts"
    yield (
        f"Features of contrasts and imported vectors: after the verdicts, at most one SAE {cost}, "
        f"and up to {study.features.items:,} test replies of each arm are read again. That can "
        "double the time of a small study. To skip it, set features.enabled = false."
    )


STAGE = Stage(
    "features",
    plan,
    needs=("sweep", "sae", "refine"),
    wanted=lambda study: saes.analyses(study) or saes.analyses_others(study),
    check=lambda study: saes.features_layer(study, 0),
)
