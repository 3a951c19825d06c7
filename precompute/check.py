"""`reasonscope check`: steer and patch the user's model with the engine and TransformerLens.

Half precision rounds away one head's effect, so the strict comparison is always in float32. The
half-precision path is then held to the rounding that TransformerLens shows in that precision.
"""

import copy
import random
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from rich.console import Console
from rich.table import Table
from torch import Tensor

from reasonscope.backend.analysis.patching import Cell, Metric, patch
from reasonscope.backend.analysis.reference import Reference
from reasonscope.backend.engine import Engine
from reasonscope.backend.engine.plain.reasons import is_quantised
from reasonscope.backend.engine.taps import Keep
from reasonscope.backend.model import ModelCard, load_network, spare_bytes, weight_bytes
from reasonscope.backend.model.anatomy import anatomy_of
from reasonscope.backend.rows import EVERYWHERE, FINAL, STEER_FROM, Row, Sampling, Span
from reasonscope.backend.steering import steering_edits
from reasonscope.errors import UserError
from reasonscope.precompute.pipeline import resolve
from reasonscope.precompute.runtime.stage import card_of
from reasonscope.precompute.sweep.checks import check_layer
from reasonscope.study import Study
from reasonscope.vectors import Vector

PROMPT = "Every heron is a bird, and no bird has scales. Does a heron have scales? Explain."
STRENGTH, NEW_TOKENS, HEADS = 0.5, 12, 6
HALF_ENDS = range(4, NEW_TOKENS + 1, 2)  # lengths of the reply
TOLERANCE = 1e-4  # in float32: a share of the largest logit
HALF_TOLERANCE = 3  # in half precision: times TransformerLens' own error at the median position


@dataclass(frozen=True)
class Comparison:
    """One line of the check's table."""

    name: str
    effect: float  # of the intervention, according to TransformerLens
    difference: float  # from TransformerLens in float32
    tolerance: float

    @property
    def agrees(self) -> bool:
        return self.difference <= self.tolerance


def compare(
    engine: Engine,
    prompt: list[int],
    layer: int,
    steer_from: str,
    n_heads: int = HEADS,
    exact: Any = None,
) -> list[Comparison]:
    """Steers along a random direction at `layer`, then patches `n_heads` of the heads above it.

    An engine in half precision needs `exact`, its network in float32.
    """
    reference = Reference(exact or engine.network)  # first, as it may refuse the family
    edits = steering_edits(random_direction(engine, prompt, layer, steer_from), STRENGTH)
    sampling = Sampling(NEW_TOKENS, stop=frozenset())
    decoding, logits = Keep(FINAL, engine.logits), Keep(FINAL, engine.logits)
    [written] = engine.run([Row(prompt, (), sampling, edits, Span(-1, NEW_TOKENS - 1))], [decoding])
    steered = Row(prompt, written.tokens, edits=edits, read=Span(-1))
    plain = replace(steered, edits=())
    engine.run([plain, steered], [logits])
    every, at = _patches(engine.card, layer, n_heads), STEER_FROM[steer_from]
    patches = {name: cells for name, cells in every.items() if all(map(reference.has, cells))}
    # In half precision, a sound engine may route the odd token to another expert. So there the
    # median position counts, and a patch is read at several.
    summary, ends = (torch.max, [NEW_TOKENS]) if exact is None else (torch.median, HALF_ENDS)

    def patched(run: Callable[..., Tensor], metric: Metric) -> Tensor:
        """[patch, pos, vocab], after the unpatched run."""
        cut = ([replace(row, reply=row.reply[:end]) for row in (steered, plain)] for end in ends)
        return torch.stack([run(*rows, [[], *patches.values()], metric, at) for rows in cut], 1)

    before, after = (reference.logits(row)[len(prompt) - 1 :] for row in (plain, steered))
    if exact is None:
        tolerance = TOLERANCE * max(1.0, float(before.abs().max()))
    else:
        rounded = Reference(engine.network)
        tolerance = HALF_TOLERANCE * max(
            float(_errors(rounded.logits(row)[len(prompt) - 1 :], right).median())
            for row, right in ((plain, before), (steered, after))
        )

    def row(name: str, ours: Tensor, theirs: Tensor, without: Tensor) -> Comparison:
        effect, difference = (float(summary(_errors(x, theirs))) for x in (without, ours))
        return Comparison(name, effect, difference, tolerance)

    chosen = range(NEW_TOKENS), written.tokens, None
    decoded = (each.log_softmax(-1)[chosen] for each in (after, before))
    ours = patched(partial(patch, engine), engine.logits)
    theirs = patched(reference.patch, reference.unembed)
    return [
        row("Unsteered logits", logits.take(0), before, before),
        row("Steered logits", logits.take(1), after, before),
        row("Logits while decoding", decoding.take(0), after[:-1], before[:-1]),
        row("Chosen tokens' log-probabilities", torch.tensor(written.logprobs)[:, None], *decoded),
        *(row(name, ours[n], theirs[n], theirs[0]) for n, name in enumerate(patches, 1)),
    ]


def _errors(a: Tensor, b: Tensor) -> Tensor:
    """The largest difference at each position: [pos, vocab] to [pos]."""
    return (a - b).abs().amax(-1)


def random_direction(engine: Engine, prompt: list[int], layer: int, steer_from: str) -> Vector:
    """A seeded random vector, whose strength is measured against this prompt's activations."""
    norms = Keep(("resid", layer), lambda x: x.float().norm(dim=-1))
    engine.run([Row(prompt, read=EVERYWHERE)], [norms])
    weights = torch.randn(engine.card.d_model, generator=torch.Generator().manual_seed(0))
    norm = float(norms.take(0)[1:].median())
    return Vector({layer: weights.numpy()}, residual_norm=norm, steer_from=steer_from)


def _patches(card: ModelCard, layer: int, n_heads: int) -> dict[str, list[Cell]]:
    """The cells to patch together, by the name that the table shows."""
    above = {n: heads for n, heads in enumerate(card.heads) if heads and n > layer}
    heads = [(n, head) for n, each in above.items() for head in range(each.number)]
    picked = sorted(random.Random(0).sample(heads, min(n_heads, len(heads))))
    patches = {f"Patched head {h} of layer {n}": [Cell(("z", n), h)] for n, h in picked}
    if above:
        patches["Patched attention of all later layers"] = [Cell(("z", n)) for n in above]
    return patches | {"Patched residual stream": [Cell(("resid", (layer + card.n_layers) // 2))]}


def _leave_room(card: ModelCard, network: Any, spare: float) -> ModelCard:
    """Drops the last blocks of a half-precision network until a float32 copy fits beside it."""
    layers = anatomy_of(network).blocks
    blocks, whole = [weight_bytes(block) for block in layers], weight_bytes(network)
    sizes = list(accumulate(blocks, initial=whole - sum(blocks)))
    kept = bisect_right(sizes, (whole + spare) / 3) - 1
    if kept < min(2, card.n_layers):
        raise UserError(
            f"Not even two blocks of {card.name} fit on {network.device} in float32, which the "
            "check needs: free some memory, or raise memory_gb."
        )
    if kept == card.n_layers:
        return card
    del layers[kept:]
    config = network.config.get_text_config(decoder=True)
    config.num_hidden_layers = kept
    if getattr(config, "layer_types", None):
        config.layer_types = config.layer_types[:kept]
    return replace(card, config=config)


def check(study: Study) -> bool:
    """Prints the comparisons, and says whether all are within tolerance."""
    if study.model is None:
        raise UserError("This study has no local model to check: add `model`.")
    whole, layer = card_of(study), resolve(study).layers[0]
    check_layer(whole, layer)
    prompt = whole.prompt([{"role": "user", "content": PROMPT}], **study.chat_template)
    network = load_network(whole, study.device, study.dtype, study.random_weights, print)
    if is_quantised(network):
        raise UserError(
            f"{whole.name} is quantised, and the check compares in float32: check its "
            "unquantised weights."
        )
    spare = spare_bytes(network, study.memory_gb)
    working = min(spare / 4, 2e9)  # for the engine's cache, and as much again for TransformerLens
    card, trials = whole, [(network, None)]
    if network.dtype != torch.float32:
        card = _leave_room(whole, network, spare - 2 * working)
        layer = layer * card.n_layers // whole.n_layers
        exact = copy.deepcopy(network).float()
        trials = [(exact, None), (network, exact)]

    cut = f", its first {card.n_layers} blocks (no more fit)" * (card.n_layers < whole.n_layers)
    print(f"{card.name}{cut} on {network.device}, steered at layer {layer}")
    agreed = True
    for tried, exact in trials:
        engine = Engine(card, tried, (weight_bytes(tried) + working) / 1e9, max_rows=16)
        if engine.plain_reason:
            print(f"It runs through plain hooks: {engine.plain_reason}.")
        found = compare(engine, prompt, layer, study.steer_from, 0 if exact else HEADS, exact)
        _show(found, str(tried.dtype).removeprefix("torch."))
        agreed &= all(each.agrees for each in found)
    print(f"\nThe engine {'agrees with' if agreed else 'differs from'} TransformerLens.")
    return agreed


def _show(found: list[Comparison], dtype: str) -> None:
    heading = f"In {dtype}, tolerance {found[0].tolerance:.1e}"
    table = Table(heading, "Effect", "Difference", "", box=None)
    for each in found:
        verdict = "ok" if each.agrees else "[red]DIFFERS"
        table.add_row(each.name, f"{each.effect:.3g}", f"{each.difference:.1e}", verdict)
    Console().print("", table)
