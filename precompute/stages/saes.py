"""The SAEs of the tasks' own vectors: found or trained once, for all the parts that need them."""

from reasonscope.backend.sae.sources import find, to_store, try_loading
from reasonscope.precompute.inside.saes import (
    analyses,
    features_layer,
    refines,
    settings_of,
    train,
    training,
)
from reasonscope.precompute.runtime.stage import Part, Plan, Stage, card_of, ready
from reasonscope.precompute.sweep.pairs import steering_layer
from reasonscope.precompute.sweep.replay import stored_replies
from reasonscope.store import Tables
from reasonscope.study import Study


def _layers(study: Study, steered: int) -> dict[str, int]:
    """The layer of each role's SAE, given the steered layer."""
    layers = {"subspace": steered} if refines(study) else {}
    return layers | ({"features": features_layer(study, steered)} if analyses(study) else {})


def check(study: Study) -> None:
    """Refuse an SAE that does not fit the model, at any layer that may be steered."""
    for layer in sorted({n for steered in study.layers for n in _layers(study, steered).values()}):
        find(settings_of(study), card_of(study), layer)


def fetch(study: Study) -> None:
    """Download the SAEs. Those for the first candidate layer are enough to prove access."""
    layers = _layers(study, study.layers[0])
    for layer in sorted(set(layers.values())):
        try_loading(settings_of(study), card_of(study), layer, layer == layers.get("features"))


def plan(study: Study, results: Tables) -> Plan:
    """Store the SAEs that exist, and train the others."""
    naive = len(results.vectors(kind="naive"))
    layers = _layers(study, steering_layer(study, results)) if naive else {}
    if naive < 2:
        layers.pop("subspace", None)
    parts, lacking = [], {}
    for role, layer in layers.items():
        # This is done on the driver, since a worker may not see the SAE's folder.
        if found := find(settings_of(study), card_of(study), layer):
            parts.append(ready(to_store({role: found})))
        else:
            lacking[role] = layer
    if lacking:
        replies = stored_replies(study, results, "split = 'train' AND len(tokens) > 0")
        inputs = training(study, lacking, replies)
        parts.append(Part(train, inputs, study.model, len(inputs.replies)))
    yield parts


def _wanted(study: Study) -> bool:
    return refines(study) or analyses(study)


STAGE = Stage("sae", plan, ("vectors",), wanted=_wanted, check=check, fetch=fetch)
