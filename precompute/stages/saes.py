"""The SAEs of a study: found or trained once, then handed to the parts that need them."""

from itertools import chain, groupby, zip_longest

from reasonscope.backend.sae.sources import find, for_weights, try_loading
from reasonscope.errors import UserError
from reasonscope.precompute.inside.saes import analyses, refines, stored, train
from reasonscope.precompute.runtime.stage import Part, Plan, Stage, card_of, ready
from reasonscope.precompute.sweep.pairs import steering_layer
from reasonscope.precompute.sweep.replay import StoredReply, by_item, stored_replies
from reasonscope.store import Tables
from reasonscope.study import Study
from reasonscope.study.sae import SaeSettings


def _layers(study: Study, steered: int) -> dict[str, int]:
    """The layer of each role's SAE, given the steered layer."""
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
    """Refuse an SAE that does not fit the model, at any layer that may be steered."""
    for layer in sorted({n for steered in study.layers for n in _layers(study, steered).values()}):
        find(_settings(study), card_of(study), layer)


def fetch(study: Study) -> None:
    """Download the SAEs. Those for the first candidate layer are enough to prove access."""
    layers = _layers(study, study.layers[0])
    for layer in sorted(set(layers.values())):
        try_loading(_settings(study), card_of(study), layer, layer == layers.get("features"))


def plan(study: Study, results: Tables) -> Plan:
    """Store the SAEs that exist, and train the others."""
    naive = len(results.vectors(kind="naive"))
    layers = _layers(study, steering_layer(study, results)) if naive else {}
    if naive < 2:
        layers.pop("subspace", None)
    parts, lacking = [], {}
    for role, layer in layers.items():
        # This is done on the driver, since a worker may not see the SAE's folder.
        if found := find(_settings(study), card_of(study), layer):
            parts.append(ready(stored({role: found})))
        else:
            lacking[role] = layer
    if lacking:
        replies = _training_replies(study, results)
        # The other settings stay out of the part's key, so that changing them trains nothing.
        sizes = SaeSettings(**study.sae.model_dump(include={"expansion", "active", "epochs"}))
        parts.append(Part(train, (lacking, sizes, replies), study.model, len(replies)))
    yield parts


def _training_replies(study: Study, results: Tables) -> list[StoredReply]:
    """Train replies up to the budget of tokens, taking a whole item of each task in turn."""
    items = by_item(stored_replies(study, results, "split = 'train' AND len(tokens) > 0"))
    by_task = [list(own) for _, own in groupby(items, lambda item: item[0].task)]
    replies, tokens = [], 0
    for item in chain(*zip_longest(*by_task, fillvalue=[])):
        if tokens >= study.sae.tokens:
            break
        replies += item
        tokens += sum(len(reply.tokens) for reply in item)
    return replies


def _wanted(study: Study) -> bool:
    return refines(study) or analyses(study)


STAGE = Stage("sae", plan, ("vectors",), wanted=_wanted, check=check, fetch=fetch)
