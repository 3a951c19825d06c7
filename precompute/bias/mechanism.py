"""The parts that look inside a model as it chooses between child and parent.

Probes and the logit lens show where the choice can be read, and patching shows where it is used.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from reasonscope.backend.analysis.patching import Cell, patch
from reasonscope.backend.engine import Engine
from reasonscope.backend.engine.taps import Keep
from reasonscope.backend.rows import FINAL, Row, Site, Span
from reasonscope.evidence import stats
from reasonscope.precompute.bias.decoding import FEWEST, probe_rows
from reasonscope.precompute.bias.ontology import Puzzle, generate
from reasonscope.precompute.bias.prompts import Choice, Template, as_choice
from reasonscope.precompute.bias.selection import Sample
from reasonscope.precompute.runtime.stage import Output, Worker, chunks
from reasonscope.vectors import Vector, vector_rows

DIRECTION = "bias/parent-minus-child"
VARIANTS = 4  # This many variants of a puzzle are tried in search of the other answer.
ROWS_AT_ONCE = 128
_SITES = {"resid": "residual", "z": "attention"}  # as `bias_patches` names them


def _last(engine: Engine, rows: Sequence[Row], sites: Sequence[Site] = ()) -> Tensor:
    """Each row's last position, [row, site, d_model], at these sites or at every block's output."""
    found, sites = [], sites or [("resid", layer) for layer in range(engine.card.n_layers)]
    for some in chunks(rows, ROWS_AT_ONCE):
        taps = [Keep(site) for site in sites]
        engine.run([replace(row, read=Span(len(row.reply) - 1)) for row in some], taps)
        found += [torch.cat([tap.take(n) for tap in taps]) for n in range(len(some))]
    return torch.stack(found)


def read_answers(inputs: tuple[Sample, int, str], worker: Worker) -> Output:
    """The logit lens and, given enough of both answers, their probe and the vector between them.

    The inputs are the answered puzzles, and the vector's layer and `steer_from`.
    """
    sample, layer, steer_from = inputs
    engine, parent = worker.engine, np.array(sample.parent)
    choices = [as_choice(engine.card, puzzle, sample.template) for puzzle in sample.puzzles]
    x = _last(engine, [each.row for each in choices])  # [item, layer, d_model]
    margins = np.stack([choices[n].margin(engine.lens(each)).cpu() for n, each in enumerate(x)])
    lens = []
    for answer, chosen in (("child", ~parent), ("parent", parent)):
        if chosen.sum() > 1:
            mean = stats.mean(margins[chosen])
            lens += [
                {"answer": answer, "layer": n, "items": int(chosen.sum()), "margin": mean.value[n]}
                | {"low": mean.low[n], "high": mean.high[n]}
                for n in range(x.shape[1])
            ]
    if sample.rarer < FEWEST:
        return {"bias_lens": lens}
    at = x[:, layer].numpy()
    norm = float(np.median(np.linalg.norm(at, axis=-1)))
    direction = Vector(
        {layer: at[parent].mean(0) - at[~parent].mean(0)},
        DIRECTION,
        role="exploratory",
        kind="generalisation",
        method="mean_difference",
        residual_norm=norm,
        steer_from=steer_from,
    )
    worlds = [puzzle.world for puzzle in sample.puzzles]
    probes = probe_rows("answer", x, parent, worlds, worker.device)
    return {"bias_lens": lens, "bias_probes": probes, "vectors": vector_rows([direction])}


def contrasted(probe: str, puzzle: Puzzle) -> tuple[str, str]:
    """A true and a false example, as the start of a reply that ends on a kind's name.

    Kinds are named at random, and the two differ in nothing else that could give the label away.
    """
    links = [fact for fact in puzzle.facts if fact.every]
    if probe == "concept":  # the parent and a child, each as the subject of a rule
        ends = [links[0].predicate, links[0].subject]
        said = [links[0]._replace(subject=kind) for kind in ends]
    else:  # a leaf under its own middle kind, and a leaf of the other branch under the same one
        own = next(link for link in links if link.predicate != puzzle.kinds[0])
        other = next(s for s in links if s.predicate not in (puzzle.kinds[0], own.predicate))
        ends, said = [own.predicate] * 2, [own, own._replace(subject=other.subject)]
    true, false = (puzzle.say(s).partition(end)[0] + end for s, end in zip(said, ends, strict=True))
    return true, false


def read_structure(inputs: tuple[str, list[Puzzle], Template], worker: Worker) -> Output:
    """Probe every layer for "concept" or "subsumption", on examples made from these puzzles."""
    probe, puzzles, template = inputs
    rows = []
    for puzzle in puzzles:
        prompt = as_choice(worker.card, puzzle, template).row.prompt
        rows += [Row(prompt, worker.card.encode_reply(text)) for text in contrasted(probe, puzzle)]
    labels, worlds = np.tile([True, False], len(puzzles)), np.repeat([p.world for p in puzzles], 2)
    x = _last(worker.engine, rows)
    return {"bias_probes": probe_rows(probe, x, labels, worlds.tolist(), worker.device)}


def patch_layers(
    engine: Engine, recipient: Choice, donor: Choice
) -> tuple[float, dict[Site, float]]:
    """The recipient's margin, and its margin with the donor's activation at each site in turn."""
    sites: list[Site] = [("resid", layer) for layer in range(engine.card.n_layers)]
    sites += [("z", layer) for layer, heads in enumerate(engine.card.heads) if heads]
    cells = [[], *([Cell(site)] for site in sites)]

    def margin(final: Tensor) -> Tensor:
        return recipient.margin(engine.logits(final))

    row = recipient.row
    own, *patched = patch(engine, row, donor.row, cells, margin, at=row.read).tolist()
    return own, dict(zip(sites, patched, strict=True))


def _opposites(engine: Engine, sample: Sample, seed: int, most: int) -> dict[int, list[Choice]]:
    """By item, a puzzle and a variant of it that lean opposite ways, the child's way first."""

    def leans(choices: Sequence[Choice]) -> list[bool]:
        finals = _last(engine, [each.row for each in choices], [FINAL])[:, 0]
        return [bool(choices[n].margin(engine.logits(each)) > 0) for n, each in enumerate(finals)]

    # A variant of a puzzle with the rarer answer is the likeliest to get the other one.
    rare = 2 * sum(sample.parent) < len(sample.parent)
    order = sorted(range(len(sample.puzzles)), key=lambda n: sample.parent[n] != rare)
    starts = [sample.puzzles[n] for n in order[: 2 * most]]
    own = [as_choice(engine.card, puzzle, sample.template) for puzzle in starts]
    leaning = leans(own)
    pairs: dict[int, list[Choice]] = {}
    tries = (
        (n, generate(p.condition, p.index, seed, p.format, p.split, variant))
        for variant in range(1, VARIANTS + 1)
        for n, p in enumerate(starts)
        if p.index not in pairs
    )
    while batch := list(islice(tries, most - len(pairs))):
        choices = [as_choice(engine.card, puzzle, sample.template) for _, puzzle in batch]
        for (n, puzzle), variant, lean in zip(batch, choices, leans(choices), strict=True):
            if lean != leaning[n]:
                pairs[puzzle.index] = [own[n], variant] if lean else [variant, own[n]]
    return pairs


def patch_pairs(inputs: tuple[Sample, int, int], worker: Worker) -> Output:
    """Rows of `bias_patches`, from the answered puzzles, a seed and the most pairs to patch."""
    engine, rows = worker.engine, list[dict[str, Any]]()
    for item, (child, parent) in _opposites(engine, *inputs).items():
        up, down = patch_layers(engine, child, parent), patch_layers(engine, parent, child)
        for answer, (before, after), (donor, _) in (("parent", up, down), ("child", down, up)):
            pair = {"item": item, "donor_answer": answer, "recipient": before, "donor": donor}
            rows += [
                pair | {"site": _SITES[site], "layer": layer, "patched": margin}
                for (site, layer), margin in after.items()
            ]
    message = "No two puzzles with the same kinds got opposite answers, so nothing was patched."
    return {"bias_patches": rows} if rows else note(message)


def note(message: str) -> Output:
    """An output that holds one note about the mechanism."""
    return {"notes": [{"kind": "mechanism", "message": message}]}
