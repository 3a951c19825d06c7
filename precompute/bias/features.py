"""The SAE features that tell parent-answering puzzles from child-answering ones."""

from dataclasses import replace
from itertools import accumulate

import numpy as np

from reasonscope.backend.analysis.likelihood import split_shared
from reasonscope.backend.model.pieces import Pieces
from reasonscope.backend.rows import Span
from reasonscope.backend.sae.fit import fit_row, misfit
from reasonscope.backend.sae.sources import find_or_train, on_engine, to_store
from reasonscope.backend.sae.tap import FeatureTap
from reasonscope.precompute.bias.decoding import differing_features
from reasonscope.precompute.bias.mechanism import note
from reasonscope.precompute.bias.prompts import as_choice
from reasonscope.precompute.bias.selection import Sample
from reasonscope.precompute.runtime.stage import Output, Worker
from reasonscope.study.sae import SaeSettings

CONTEXT = 6  # A feature's peak is shown with this many tokens, the last of which fired.


def compare(inputs: tuple[Sample, int, SaeSettings], worker: Worker) -> Output:
    """Rows of `bias_features` for one layer, whose SAE is trained on the puzzles if it has none."""
    sample, layer, source = inputs
    rows = [as_choice(worker.card, puzzle, sample.template).row for puzzle in sample.puzzles]
    # The instruction is the same in every puzzle, so only what follows it is read.
    instruction, _ = split_shared([row.prompt for row in rows])
    rows = [replace(row, read=Span(len(instruction) - len(row.prompt))) for row in rows]
    starts = accumulate((len(row.reply) - row.read.start for row in rows), initial=0)
    training = [row for row, start in zip(rows, starts, strict=False) if start < source.tokens]
    found = find_or_train(worker.engine, source, layer, training)
    sae = on_engine(worker.engine, *found)
    tap = FeatureTap(sae, range(len(rows)), len(rows))
    worker.engine.run(rows, [tap])

    totals, places, pieces = tap.totals(), tap.peaks()[1], Pieces(worker.card)
    fit = fit_row("bias", "the puzzles", f"layer {layer}", len(rows), totals.of(*range(len(rows))))
    about = {**to_store({"bias": found}), "sae_fit": [fit]}
    if notes := misfit(fit, source.min_explained_variance, f"layer {layer} has no features"):
        return {**about, **note(notes[0]["message"])}
    features = differing_features(totals.mean.numpy(), np.array(sample.parent))
    for feature in features:
        index, position = places[feature["feature"]].tolist()
        row = rows[index]
        tokens = [*row.prompt, *row.reply][: len(row.prompt) + position + 1]
        *before, token = pieces.split(tokens[-CONTEXT:])
        feature |= {"sae": sae.info.name, "layer": layer, "peak": f"{''.join(before)}[{token}]"}
    return about | {"bias_features": features}
