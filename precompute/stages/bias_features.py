"""The SAE features that tell parent-answering puzzles from child-answering ones."""

from collections.abc import Iterable
from dataclasses import asdict
from itertools import accumulate

import numpy as np

from reasonscope.backend.model import ModelCard
from reasonscope.backend.model.pieces import Pieces
from reasonscope.backend.rows import Row, Span
from reasonscope.backend.sae import SaeInfo
from reasonscope.backend.sae.sources import find, for_weights, obtain, try_loading
from reasonscope.backend.sae.tap import FeatureTap
from reasonscope.precompute.bias.asking import pose, shared_length
from reasonscope.precompute.bias.decoding import FEWEST, differing_features
from reasonscope.precompute.inside.explanations import explain
from reasonscope.precompute.runtime.stage import Output, Part, Plan, Stage, Worker, card_of, ready
from reasonscope.precompute.stages import mechanism, saes
from reasonscope.precompute.stages.mechanism import Sample
from reasonscope.precompute.sweep.checks import check_layer
from reasonscope.precompute.sweep.pairs import steering_layer
from reasonscope.store import Tables
from reasonscope.study import Study
from reasonscope.study.sae import SaeSettings

CONTEXT = 6  # tokens


def _up_to(card: ModelCard, row: Row, position: int) -> str:
    tokens = [*row.prompt, *row.reply][: len(row.prompt) + position + 1]
    *before, token = Pieces(card).split(tokens[-CONTEXT:])
    return f"{''.join(before)}[{token}]"


def compare(inputs: tuple[Sample, int, SaeSettings], worker: Worker) -> Output:
    sample, layer, source = inputs
    posed = [pose(worker.card, puzzle, sample.template) for puzzle in sample.puzzles]
    instruction = shared_length([each.prompt for each in posed])  # the same in every puzzle
    rows = [Row(p.prompt, p.cue, read=Span(instruction - len(p.prompt))) for p in posed]
    starts = accumulate((len(row.reply) - row.read.start for row in rows), initial=0)
    training = [row for row, start in zip(rows, starts, strict=False) if start < source.tokens]
    sae = obtain(worker.engine, source, [layer], training)[layer]
    tap = FeatureTap(sae, range(len(rows)), len(rows))
    worker.engine.run(rows, [tap])

    totals, places = tap.totals(), tap.peaks()[1]
    whole = totals.of(*range(len(rows)))
    fit = saes.fit_row("bias", "the puzzles", f"layer {layer}", len(rows), whole)
    about = {"saes": [asdict(sae.info) | {"role": "bias"}], "sae_fit": [fit]}
    if misfit := saes.misfit(fit, source.min_explained_variance, f"layer {layer} has no features"):
        return about | {"notes": [mechanism.note(misfit[0]["message"])]}
    features = differing_features(totals.mean.numpy(), np.array(sample.parent))
    for row in features:
        index, position = places[row["feature"]].tolist()
        peak = _up_to(worker.card, rows[index], position)
        row |= {"sae": sae.info.name, "layer": layer, "peak": peak}
    return about | {"bias_features": features}


def _sources(study: Study, steered: Iterable[int]) -> dict[int, SaeSettings]:
    """By layer."""
    own = mechanism.settings(study)
    named = own.sae_layers or dict.fromkeys(steered, own.sae or study.sae)
    return {layer: for_weights(source, study.random_weights) for layer, source in named.items()}


def check(study: Study) -> None:
    for layer, source in _sources(study, study.layers).items():
        check_layer(card_of(study), layer, "bias.mechanism.sae_layers")
        find(source, card_of(study), layer)


def fetch(study: Study) -> None:
    for layer, source in _sources(study, study.layers[:1]).items():
        try_loading(source, card_of(study), layer)
        saes.refuse_false_listing(source, card_of(study), layer)


def plan(study: Study, results: Tables) -> Plan:
    sample = mechanism.answered(study, results)
    if sample.rarer < FEWEST:
        return
    sources = _sources(study, [steering_layer(study, results)])
    yield [Part(compare, (sample, *source), study.model) for source in sources.items()]
    used = results.rows("SELECT * EXCLUDE (role) FROM saes WHERE role = 'bias' ORDER BY layer")
    listed = "SELECT feature FROM bias_features WHERE sae = ? ORDER BY 1"
    yield [ready(explain(SaeInfo(**sae), results.column(listed, [sae["name"]]))) for sae in used]


STAGE = Stage(
    "bias-features",
    plan,
    ("mechanism",),
    wanted=lambda study: mechanism.wanted(study) and mechanism.settings(study).sae_layers != {},
    check=check,
    fetch=fetch,
)
