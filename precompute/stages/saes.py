"""The SAEs of a study: found or trained once, then handed to the parts that need them."""

from dataclasses import asdict, dataclass, replace
from itertools import chain, zip_longest
from typing import Any

from reasonscope.backend.model import ModelCard
from reasonscope.backend.rows import Row, Span
from reasonscope.backend.sae import Sae, SaeInfo, describe_published
from reasonscope.backend.sae.sources import (
    Found,
    find,
    find_or_train,
    for_weights,
    on_engine,
    published,
    try_loading,
)
from reasonscope.backend.sae.tap import Totals
from reasonscope.backend.steering import part_of_reply
from reasonscope.clients.neuronpedia import Listing, Neuronpedia
from reasonscope.errors import UserError
from reasonscope.precompute.runtime.stage import Output, Part, Plan, Stage, Worker, card_of, ready
from reasonscope.precompute.stages.generate import pooled_span
from reasonscope.precompute.sweep.pairs import steering_layer
from reasonscope.precompute.sweep.replay import Stored, stored_replies
from reasonscope.store import Tables
from reasonscope.study import Study
from reasonscope.study.sae import SaeSettings


@dataclass(frozen=True)
class Reading:
    """The positions of a reply that an SAE reads: those that the probes pooled."""

    span: Span
    part: str

    def row(self, reply: Stored, card: ModelCard) -> Row:
        read = part_of_reply(self.span, self.part, reply.thought_tokens)
        return replace(reply.row(card), read=read or Span(0, 0))


def reading(study: Study) -> Reading:
    return Reading(pooled_span(study), study.thinking.pool)


def refines(study: Study) -> bool:
    return study.refine.enabled and sum(task.extract for task in study.tasks.values()) > 1


def analyses(study: Study) -> bool:
    return study.features.enabled and any(task.extract for task in study.tasks.values())


def _layers(study: Study, steered: int) -> dict[str, int]:
    """By role."""
    last = card_of(study).n_layers - 1
    layers = {"subspace": steered} if refines(study) else {}
    if analyses(study):
        chosen = study.features.layer
        layers["features"] = min(steered + 1, last) if chosen is None else chosen
        if layers["features"] > last:
            raise UserError(f"features.layer is {chosen}, but the model's blocks end at {last}.")
    return layers


def _settings(study: Study) -> SaeSettings:
    return for_weights(study.sae, study.random_weights)


def check(study: Study) -> None:
    for layer in sorted({n for steered in study.layers for n in _layers(study, steered).values()}):
        find(_settings(study), card_of(study), layer)


def fetch(study: Study) -> None:
    """Of several candidate layers, only the first has its SAEs downloaded, as proof of access."""
    layers = _layers(study, study.layers[0])
    for layer in sorted(set(layers.values())):
        try_loading(_settings(study), card_of(study), layer)
    if "features" in layers:
        refuse_false_listing(_settings(study), card_of(study), layers["features"])


def refuse_false_listing(settings: SaeSettings, card: ModelCard, layer: int) -> None:
    """Refuses a folder's SAE that has another's Neuronpedia id, which its owner can correct."""
    found = find(settings, card, layer) if settings.folder else None
    if found and (listing := Listing.of(asdict(found[0]))):
        (client := Neuronpedia()).check(listing)
        if mismatch := client.mismatch(listing):
            raise UserError(f"{mismatch} Correct or remove neuronpedia_id in the SAE's cfg.json.")


def plan(study: Study, results: Tables) -> Plan:
    assert study.model
    naive = len(results.vectors(kind="naive"))
    layers = _layers(study, steering_layer(study, results)) if naive else {}
    if naive < 2:
        layers.pop("subspace", None)
    settings, parts, lacking = _settings(study), [], {}
    for role, layer in layers.items():
        # A folder is read on the driver, which alone is sure to see it.
        if settings.folder and (found := find(settings, card_of(study), layer)):
            parts.append(ready(_output({role: found})))
        elif source := published(settings, study.model, layer):
            parts.append(Part(_describe, (role, layer, *source), study.model))
        else:
            lacking[role] = layer
    if lacking:
        replies = _training_replies(study, results)
        sizes = settings.model_dump(include={"expansion", "active", "epochs"})
        parts.append(
            Part(_train, (lacking, sizes, reading(study), replies), study.model, len(replies))
        )
    yield parts


def _training_replies(study: Study, results: Tables) -> list[Stored]:
    """Train replies up to the budget, an item of each task in turn. An item's share prompts."""
    by_task: dict[str, dict[str, list[Stored]]] = {}
    for reply in stored_replies(study, results, "split = 'train' AND len(tokens) > 0"):
        by_task.setdefault(reply.task, {}).setdefault(reply.item_id, []).append(reply)
    replies, tokens = [], 0
    for item in chain(*zip_longest(*(items.values() for items in by_task.values()), fillvalue=[])):
        if tokens >= study.sae.tokens:
            break
        replies += item
        tokens += sum(len(reply.tokens) for reply in item)
    return replies


def _describe(inputs: tuple[str, int, str, str], worker: Worker) -> Output:
    role, layer, release, sae_id = inputs
    return _output({role: (describe_published(release, sae_id, worker.card, layer), None)})


def _train(
    inputs: tuple[dict[str, int], dict[str, int], Reading, list[Stored]], worker: Worker
) -> Output:
    layers, sizes, read, replies = inputs
    settings = SaeSettings.model_validate(sizes | {"train": True})
    rows = [read.row(reply, worker.card) for reply in replies]
    found = find_or_train(worker.engine, settings, sorted(set(layers.values())), rows)
    return _output({role: found[layer] for role, layer in layers.items()})


def _output(found: dict[str, Found]) -> Output:
    files = {info.file: path.read_bytes() for info, path in found.values() if info.file and path}
    return {"saes": [asdict(info) | {"role": role} for role, (info, _) in found.items()], **files}


def load(info: SaeInfo, worker: Worker) -> Sae:
    """In a part that lists `info.files`."""
    weights = worker.file(info.file) if info.file else None
    return worker.keep("sae", lambda: on_engine(worker.engine, info, weights), info.name)


def fit_row(role: str, task: str, setting: str, replies: int, totals: Totals) -> dict[str, Any]:
    """A row of `sae_fit`, from the totals of one group."""
    tokens = int(totals.tokens)
    return {
        "role": role,
        "task": task,
        "setting": setting,
        "replies": replies,
        "tokens": tokens,
        "explained_variance": float(totals.explained_variance) if tokens > 1 else None,
        "active": float(totals.active_per_token) if tokens else None,
    }


def misfit(fit: dict[str, Any], least: float, so: str) -> list[dict[str, Any]]:
    """A note, if the SAE plainly does not fit."""
    explained = fit["explained_variance"]
    if explained is not None and explained >= least:
        return []
    message = (
        f"The replies of {fit['task']} are too short to measure an SAE on, so {so}."
        if explained is None
        else f"The SAE explains {explained:.0%} of the variance on {fit['task']}, under the "
        f"{least:.0%} required, so {so}. Name another under [sae], or train one for longer."
    )
    return [{"task": fit["task"], "kind": "sae_misfit", "message": message}]


STAGE = Stage(
    "sae",
    plan,
    ("vectors",),
    wanted=lambda study: refines(study) or analyses(study),
    check=check,
    fetch=fetch,
)
