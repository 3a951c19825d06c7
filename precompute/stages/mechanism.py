"""Where the choice between child and parent can be read inside a model, and where it is used."""

from collections.abc import Sequence
from dataclasses import dataclass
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
from reasonscope.precompute.bias import asking
from reasonscope.precompute.bias.asking import Asking, Posed, Template, pose
from reasonscope.precompute.bias.decoding import FEWEST, probe_rows
from reasonscope.precompute.bias.ontology import Puzzle, generate
from reasonscope.precompute.runtime.stage import Output, Part, Plan, Stage, Worker, card_of, ready
from reasonscope.precompute.stages.behaviour import limited
from reasonscope.precompute.sweep.checks import check_layer
from reasonscope.precompute.sweep.pairs import steering_layer
from reasonscope.store import Tables
from reasonscope.study import Study
from reasonscope.study.bias import Mechanism
from reasonscope.vectors import Vector, vector_rows

DIRECTION = "bias/parent-minus-child"
VARIANTS = 4  # of a puzzle, tried in search of the other answer
ROWS_AT_ONCE = 128


@dataclass(frozen=True)
class Sample:
    """Puzzles, with whether the model answered each with the parent."""

    puzzles: list[Puzzle]
    parent: list[bool]
    template: Template

    @property
    def rarer(self) -> int:
        return min(sum(self.parent), len(self.parent) - sum(self.parent))


def settings(study: Study) -> Mechanism:
    assert study.bias
    return study.bias.mechanism


def wanted(study: Study) -> bool:
    return bool(study.model and study.bias and study.bias.mechanism.enabled)


def _draw(study: Study, indices: Sequence[int], condition: str | None = None) -> list[Puzzle]:
    assert study.bias
    condition = condition or settings(study).set.replace("set1", "h2")
    return [generate(condition, i, study.seed, study.bias.formats[0], "train") for i in indices]


def answered(study: Study, results: Tables) -> Sample:
    """The train puzzles answered with one level, up to `items` of each."""
    rows = results.rows(
        """SELECT item, level = 'parent' AS parent FROM bias_answers
        WHERE split = 'train' AND level IN ('child', 'parent')
        QUALIFY row_number() OVER (PARTITION BY level ORDER BY item) <= ? ORDER BY item""",
        [max(settings(study).items, settings(study).min_class)],
    )
    puzzles = _draw(study, [row["item"] for row in rows])
    return Sample(puzzles, [row["parent"] for row in rows], study.chat_template)


def _last(engine: Engine, rows: Sequence[Row], sites: Sequence[Site]) -> Tensor:
    """[row, site, d_model], at each row's last position."""
    found = []
    for start in range(0, len(rows), ROWS_AT_ONCE):
        some, taps = rows[start : start + ROWS_AT_ONCE], [Keep(site) for site in sites]
        engine.run([Row(r.prompt, r.reply, read=Span(len(r.reply) - 1)) for r in some], taps)
        found += [torch.cat([tap.take(n) for tap in taps]) for n in range(len(some))]
    return torch.stack(found)


def _residuals(engine: Engine, rows: Sequence[Row]) -> Tensor:
    return _last(engine, rows, [("resid", layer) for layer in range(engine.card.n_layers)])


def read_answers(inputs: tuple[Sample, int, str], worker: Worker) -> Output:
    """The logit lens and, given both answers, their probe and the direction between them."""
    sample, layer, steer_from = inputs
    engine, parent = worker.engine, np.array(sample.parent)
    posed = [pose(engine.card, puzzle, sample.template) for puzzle in sample.puzzles]
    x = _residuals(engine, [each.deciding for each in posed])  # [item, layer, d_model]
    margins = np.stack([p.margin(engine.lens(r)).cpu() for p, r in zip(posed, x, strict=True)])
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
    weights = {layer: at[parent].mean(0) - at[~parent].mean(0)}
    direction = Vector(
        weights,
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
    probe, puzzles, template = inputs
    rows = []
    for puzzle in puzzles:
        prompt = pose(worker.card, puzzle, template).prompt
        rows += [Row(prompt, worker.card.encode(text)) for text in contrasted(probe, puzzle)]
    labels, worlds = np.tile([True, False], len(puzzles)), np.repeat([p.world for p in puzzles], 2)
    x = _residuals(worker.engine, rows)
    return {"bias_probes": probe_rows(probe, x, labels, worlds.tolist(), worker.device)}


def patch_layers(engine: Engine, recipient: Posed, donor: Posed) -> tuple[float, Tensor]:
    """The recipient's margin, and its margins when patched: [site, layer], the residual first."""
    layers = range(engine.card.n_layers)
    cells = [[], *([Cell(("resid", n))] for n in layers), *([Cell(("z", n))] for n in layers)]
    target = recipient.deciding
    margins = patch(
        engine,
        target,
        donor.deciding,
        cells,
        lambda final: recipient.margin(engine.logits(final)),
        target.read,
    )
    return float(margins[0]), margins[1:].view(2, -1)


def _opposites(engine: Engine, sample: Sample, seed: int, most: int) -> dict[int, list[Posed]]:
    """By item: the puzzle, and a variant with the same kinds that leans the other way."""

    def leans(posed: Sequence[Posed]) -> list[bool]:
        finals = _last(engine, [each.deciding for each in posed], [FINAL])[:, 0]
        return [bool(p.margin(engine.logits(f)) > 0) for p, f in zip(posed, finals, strict=True)]

    # A variant of a puzzle with the rarer answer is the likeliest to get the other one.
    rare = 2 * sum(sample.parent) < len(sample.parent)
    order = sorted(range(len(sample.puzzles)), key=lambda n: sample.parent[n] != rare)
    starts = [sample.puzzles[n] for n in order[: 2 * most]]
    own = [pose(engine.card, puzzle, sample.template) for puzzle in starts]
    leaning = leans(own)
    pairs: dict[int, list[Posed]] = {}
    tries = (
        (n, generate(p.condition, p.index, seed, p.format, p.split, variant))
        for variant in range(1, VARIANTS + 1)
        for n, p in enumerate(starts)
        if p.index not in pairs
    )
    while batch := list(islice(tries, most - len(pairs))):
        posed = [pose(engine.card, puzzle, sample.template) for _, puzzle in batch]
        for (n, puzzle), variant, lean in zip(batch, posed, leans(posed), strict=True):
            if lean != leaning[n]:
                pairs[puzzle.index] = [own[n], variant] if lean else [variant, own[n]]
    return pairs


def patch_pairs(inputs: tuple[Sample, int, int], worker: Worker) -> Output:
    engine, rows = worker.engine, list[dict[str, Any]]()
    for item, (child, parent) in _opposites(engine, *inputs).items():
        into = patch_layers(engine, child, parent), patch_layers(engine, parent, child)
        for answer, (before, after), (donor, _) in zip(
            ("parent", "child"), into, into[::-1], strict=True
        ):
            pair = {"item": item, "donor_answer": answer, "recipient": before, "donor": donor}
            rows += [
                pair | {"site": site, "layer": layer, "patched": margin}
                for site, margins in zip(("residual", "attention"), after.tolist(), strict=True)
                for layer, margin in enumerate(margins)
            ]
    message = "No two puzzles with the same kinds got opposite answers, so nothing was patched."
    return {"bias_patches": rows} if rows else {"notes": [note(message)]}


def note(message: str) -> dict[str, str]:
    return {"kind": "mechanism", "message": message}


def _too_few(study: Study, results: Tables, drawn: int, rarer: int) -> Part:
    count = "SELECT count(*) FROM bias_answers WHERE split = 'train' AND level = ?"
    child, parent = (results.value(count, [level]) for level in ("child", "parent"))
    so = "too few for the answer probe, SAE features and the parent-minus-child direction"
    message = (
        f"Of {drawn} puzzles drawn for the mechanism, {parent} were answered with the parent and "
        f"{child} with the child: {so if rarer < FEWEST else 'so few that results will be rough'}. "
        "Raise bias.mechanism.max_items, or try another set."
    )
    if 2 * (child + parent) < drawn:
        message += ' Most replies held no usable rule: put "likelihood" first in bias.readouts.'
    return ready({"notes": [note(message)]})


def plan(study: Study, results: Tables) -> Plan:
    assert study.bias and study.model
    own, model = settings(study), study.model
    step = max(limited(study, own.items), 2 * FEWEST)
    most, drawn = max(limited(study, own.max_items), step), 0
    sample = Sample([], [], study.chat_template)
    # Later tokens can tip a whole rule's likelihood, and then probes and patches would part ways.
    readout: Asking = "written" if study.bias.readouts[0] == "written" else "first_token"
    while drawn < most and sample.rarer < own.min_class:
        puzzles = _draw(study, range(drawn, drawn := min(drawn + step, most)))
        parts = asking.local_parts(study, model, readout, puzzles)
        yield [asking.stored(puzzles), asking.ask(results, parts, puzzles)]
        sample = answered(study, results)

    parts = [
        Part(read_structure, (probe, _draw(study, range(step), tree), study.chat_template), model)
        for probe, tree in (("concept", None), ("subsumption", "property3"))
    ]
    if sample.puzzles:
        layer = steering_layer(study, results)
        parts.append(Part(read_answers, (sample, layer, study.steer_from), model))
        parts.append(Part(patch_pairs, (sample, study.seed, limited(study, own.pairs)), model))
    if sample.rarer < own.min_class:
        parts.append(_too_few(study, results, drawn, sample.rarer))
    yield parts


def check(study: Study) -> None:
    for layer in study.layers:
        check_layer(card_of(study), layer)


STAGE = Stage("mechanism", plan, ("layers",), wanted=wanted, check=check)
