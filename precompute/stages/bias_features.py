"""The SAE features that tell parent-answering puzzles from child-answering ones."""

from collections.abc import Iterable

from reasonscope.backend.sae import SaeInfo
from reasonscope.backend.sae.sources import find, for_weights, try_loading
from reasonscope.precompute.bias.decoding import FEWEST
from reasonscope.precompute.bias.features import compare
from reasonscope.precompute.bias.selection import answered, has_mechanism, settings
from reasonscope.precompute.inside.explanations import explain
from reasonscope.precompute.inside.saes import direction_parts
from reasonscope.precompute.runtime.stage import Part, Plan, Stage, card_of, ready
from reasonscope.precompute.sweep.checks import check_layer
from reasonscope.precompute.sweep.pairs import steering_layer
from reasonscope.store import Tables
from reasonscope.study import Study
from reasonscope.study.sae import SaeSettings


def _sources(study: Study, steered: Iterable[int]) -> dict[int, SaeSettings]:
    """The SAE settings of each layer to compare: those that are named, or else the steered one."""
    own = settings(study).mechanism
    named = own.sae_layers or dict.fromkeys(steered, own.sae or study.sae)
    return {layer: for_weights(source, study.random_weights) for layer, source in named.items()}


def check(study: Study) -> None:
    """Refuse a layer that the model lacks, or an SAE that does not fit it."""
    for layer, source in _sources(study, study.layers).items():
        check_layer(card_of(study), layer, "bias.mechanism.sae_layers")
        find(source, card_of(study), layer)


def fetch(study: Study) -> None:
    """Download the SAEs. Those for the first candidate layer are enough to prove access."""
    for layer, source in _sources(study, study.layers[:1]).items():
        try_loading(source, card_of(study), layer, explained=True)


def plan(study: Study, results: Tables) -> Plan:
    """Compare the features at each layer, then fetch their explanations."""
    if (sample := answered(study, results)).rarer < FEWEST:
        return
    sources = _sources(study, [steering_layer(study, results)])
    yield [Part(compare, (sample, *source), study.model) for source in sources.items()]
    used = results.rows("SELECT * EXCLUDE (role) FROM saes WHERE role = 'bias' ORDER BY layer")
    listed = "SELECT feature FROM bias_features WHERE sae = ? ORDER BY 1"
    yield [ready(explain(SaeInfo(**sae), results.column(listed, [sae["name"]]))) for sae in used]
    yield direction_parts(results, "SELECT sae, feature FROM bias_features")


def _wanted(study: Study) -> bool:
    return has_mechanism(study) and settings(study).mechanism.sae_layers != {}


STAGE = Stage("bias-features", plan, ("mechanism",), wanted=_wanted, check=check, fetch=fetch)
