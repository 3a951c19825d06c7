"""From a contrast to its vectors, with the checks on each. The stage and the API share this."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from reasonscope.backend.engine import Engine
from reasonscope.backend.engine.edits import heads_at
from reasonscope.backend.engine.taps import Mean
from reasonscope.backend.model import ModelCard
from reasonscope.backend.rows import Site
from reasonscope.backend.sae import Sae, SaeInfo, sources
from reasonscope.backend.steering import steering_edits
from reasonscope.errors import UserError, located
from reasonscope.precompute.contrasts.activations import Reading, read_pairs, tokenise, whole_rows
from reasonscope.precompute.contrasts.examples import Examples, read_examples
from reasonscope.precompute.contrasts.held_out import HeldOut
from reasonscope.precompute.contrasts.letters import Letters
from reasonscope.precompute.methods import Extractor, Model, Pairs
from reasonscope.precompute.sweep.checks import check_layer
from reasonscope.precompute.sweep.neutral import neutral_rows
from reasonscope.study import Study
from reasonscope.study.base import listed_layers
from reasonscope.study.core import Pool
from reasonscope.study.sae import SaeSettings
from reasonscope.vectors import Mode, Vector
from reasonscope.vectors.cosines import cosine

SPLITS = 5  # how many times the rows are halved to measure stability


@dataclass(frozen=True)
class Recipe:
    """All that a contrast's vectors depend on besides the model's weights, already checked."""

    examples: Examples
    pool: Pool
    balance: bool
    extractors: dict[str, Extractor]  # by the name of the vector
    placements: list[list[int]]  # the layers of each candidate, or of the one vector
    mode: Mode
    steer_from: str
    template: dict[str, Any]
    seed: int
    sae: SaeSettings | None  # if a method needs one
    saes: list[SaeInfo]  # those that exist, so that other weights give a part another key

    @property
    def layers(self) -> list[int]:
        """Every layer that is read."""
        return [layer for layers in self.placements for layer in layers]


def prepare(study: Study, name: str, card: ModelCard, held_out: HeldOut) -> Recipe:
    """Read the study's contrast of this name, and check it against the model without weights."""
    contrast, key = study.contrasts[name], f"contrasts.{name}"
    if contrast.prompt and not contrast.has_table:
        with located(f"{key}.prompt"):
            card.prompt([{"role": "user", "content": contrast.prompt}], **study.chat_template)
    examples = read_examples(study, name, held_out)

    given = contrast.layers or contrast.layer
    layers = listed_layers(study.layers[0] if given is None else given, card.n_layers)
    for layer in layers:
        check_layer(card, layer, "layer" if given is None else f"{key}.layer")
    settings = study.extraction.model_dump() | contrast.model_dump(include={"feature", "heads"})
    extractors = {
        vector: Extractor.named(method, settings)
        for vector, method in contrast.methods(name).items()
    }
    for setting in ("feature", "heads"):
        if settings[setting] is not None and all(
            setting not in each.settings for each in extractors.values()
        ):
            raise UserError(f"No method of {key} takes {setting}. Remove it, or change method.")
    mode = contrast.mode or "add"
    if any(each.site == "z" for each in extractors.values()):
        counts = [heads_at(card, ("z", layer)).number for layer in layers]
        if (contrast.heads or 0) > (most := sum(counts) if contrast.layers else min(counts)):
            raise UserError(f"{key}.heads is {contrast.heads}, but there are only {most} to take.")
        if mode != "add":
            raise UserError(f"{key}: attention heads are only shifted. Remove mode, or iti.")

    sae, saes = None, []
    if any(each.needs_sae for each in extractors.values()):
        sae = sources.for_weights(study.sae, study.random_weights)
        saes = [found[0] for layer in layers if (found := sources.find(sae, card, layer))]
    if contrast.feature is not None:
        if len(layers) > 1 or not saes:
            raise UserError(f"{key}.feature belongs to one SAE: give one layer, and set [sae].")
        if contrast.feature >= saes[0].width:
            raise UserError(f"{key}.feature is too high: the SAE has {saes[0].width:,}, from 0.")

    # Two lists of replies are the user's own choice of texts, so they are taken as they are.
    letters = Letters.of(examples) if contrast.has_table or contrast.positive_prompt else None
    if letters and contrast.balance and not letters.separable:
        raise UserError(
            f"In {key}, each letter always stands on one side, so the vector would only pick a "
            "letter. Move the options of some rows, or set balance = false."
        )
    with located(key):
        pool = _pool(examples, contrast.pool, letters is not None and letters.bare)
    return Recipe(
        examples=examples,
        pool=pool,
        balance=letters is not None and contrast.balance,
        extractors=extractors,
        placements=[layers] if contrast.layers else [[layer] for layer in layers],
        mode=mode,
        steer_from=contrast.steer_from or ("prompt" if mode == "ablate" else study.steer_from),
        template=study.chat_template,
        seed=study.seed,
        sae=sae,
        saes=saes,
    )


def _pool(examples: Examples, asked: Pool | None, bare_letters: bool) -> Pool:
    """The pool that was asked for, if it can tell the sides apart, or else the one that suits."""
    pairs = list(zip(examples.positive, examples.negative, strict=False))
    same_replies = all((a.reply, a.spans) == (b.reply, b.spans) for a, b in pairs)
    same_prompts = all(a.messages == b.messages for a, b in pairs)
    if pairs[0][0].reply is None:
        if asked not in (None, "last_prompt_token"):
            raise UserError(f'pool = "{asked}" reads a reply. Add reply, or remove pool.')
        return "last_prompt_token"
    if asked == "last_prompt_token" and same_prompts:
        raise UserError("Both sides have the same prompt, so its last token cannot differ.")
    if asked == "answer" and (same_replies or len(examples.positive) != len(examples.negative)):
        raise UserError('pool = "answer" needs pairs of replies that differ. Remove pool.')
    if asked:
        return asked
    return "answer" if bare_letters else "last" if same_replies and not same_prompts else "mean"


def extract(recipe: Recipe, model: Model) -> list[Vector]:
    """A vector for each method and placement, with its `checks`. All share one pass."""
    engine, examples = model.engine, recipe.examples
    readings = tokenise(engine.card, examples, recipe.pool, recipe.template)
    kinds = {"resid", *(extractor.site for extractor in recipe.extractors.values())}
    sites: list[Site] = [(kind, layer) for layer in recipe.layers for kind in sorted(kinds)]
    read = read_pairs(engine, examples, readings, sites)
    letters = Letters.of(examples)
    vectors = []
    for layers in recipe.placements:
        saes = _saes(recipe, engine, layers, readings)
        for name, extractor in recipe.extractors.items():
            pairs = [read[extractor.site, layer] for layer in layers]
            vector, measured = _fit(recipe, extractor, pairs, letters, model, saes)
            checks = {
                "layer": min(vector.weights),
                "method": extractor.name,
                "pool": recipe.pool,
                "positives": len(examples.positive),
                "negatives": len(examples.negative),
                "held_out": examples.held_out,
                "details": vector.details,
            } | measured
            vector = replace(vector, name=name, kind="contrast", checks=checks, seen=examples.seen)
            vector = replace(vector, mode=recipe.mode, steer_from=recipe.steer_from)
            vectors.append(_scaled(recipe, vector, pairs, engine))
    return vectors


def _saes(
    recipe: Recipe, engine: Engine, layers: list[int], readings: Sequence[Reading]
) -> dict[int, Sae]:
    if recipe.sae is None:
        return {}
    rows = whole_rows(readings, recipe.sae.tokens)
    return {layer: sources.obtain(engine, recipe.sae, layer, rows) for layer in layers}


def _fit(
    recipe: Recipe,
    extractor: Extractor,
    layers: list[Pairs],
    letters: Letters | None,
    model: Model,
    saes: Mapping[int, Sae],
) -> tuple[Vector, dict[str, float | None]]:
    """A method's vector from all the rows, with its stability and its cosines with the letters."""

    def fit(pairs: list[Pairs], own: Letters | None) -> Vector:
        return extractor.across([own.removed_from(p) if own else p for p in pairs], model, saes)

    balanced = letters if recipe.balance else None
    vector = fit(layers, balanced)
    values = np.concatenate(list(vector.weights.values()))
    if not (values.any() and np.isfinite(values).all()):
        raise UserError(
            f"The method {extractor.name} finds no direction between the two sides at "
            f"{vector.place}. Give more pairs, or texts that differ more."
        )
    agreements = []
    for half in _halves(layers[0], balanced, recipe.seed):
        a, b = (
            fit([p.examples(kept) for p in layers], balanced and balanced.examples(kept))
            for kept in (half, ~half)
        )
        agreements.append(_cosine(a, b))
    checks = {"stability": float(np.mean(agreements)) if agreements else None}
    plain = fit(layers, None) if balanced else vector
    for column, each in (("letter_cosine", vector), ("unbalanced_letter_cosine", plain)):
        checks[column] = letters.cosine(each, layers) if letters else None
    return vector, checks


def _halves(pairs: Pairs, letters: Letters | None, seed: int) -> Iterator[np.ndarray]:
    """Masks, [example], that each keep half of the rows. Too few rows give none."""
    groups, random = pairs.groups, np.random.default_rng(seed)
    _, first = np.unique(groups, return_index=True)
    # Rows are dealt out in the order of their letters and sides, so both halves get some of each.
    kinds = letters.marks.argmax(1)[first] if letters else np.bincount(groups)
    for _ in range(SPLITS):
        order = np.lexsort((random.random(len(first)), kinds))
        half = np.isin(groups, order[::2])
        if all(
            len(set(groups[kept & (pairs.y == side)])) >= 2
            and (letters is None or letters.examples(kept).separable)
            for kept in (half, ~half)
            for side in (0, 1)
        ):
            yield half


def _cosine(a: Vector, b: Vector) -> float:
    """Over all their layers together. A layer that one of them lacks counts as zeros."""
    layers = {**a.weights, **b.weights}
    x, y = (
        np.concatenate([each.weights.get(layer, 0 * like) for layer, like in layers.items()])
        for each in (a, b)
    )
    return cosine(x, y) or 0.0


def _scaled(recipe: Recipe, vector: Vector, layers: list[Pairs], engine: Engine) -> Vector:
    """The vector, so scaled that its layers' shares of the residual norm sum to the strength."""
    read = {pairs.layer: pairs.residual_norm for pairs in layers}
    norms = {layer: read.get(layer, layers[0].residual_norm) for layer in vector.weights}
    if vector.site == "resid":
        return vector.scaled_by(norms)
    # One factor serves all layers, so that the heads' shifts keep their proportions.
    share = sum(_moved(recipe, vector, layer, engine) / norm for layer, norm in norms.items())
    lengths = {layer: float(np.linalg.norm(w)) / share for layer, w in vector.weights.items()}
    return replace(vector, residual_norm=lengths)


def _moved(recipe: Recipe, vector: Vector, layer: int, engine: Engine) -> float:
    """How far a layer's shift of its heads moves that block's output, on neutral text."""
    shift = Vector({layer: vector.weights[layer]}, site="z", head=vector.head)
    plain = neutral_rows(engine.card, recipe.template)[:2]
    rows = [replace(row, edits=steering_edits(shift, sign)) for sign in (1, -1) for row in plain]
    engine.run(rows, [tap := Mean(("resid", layer))])
    means = torch.stack([mean for n in range(len(rows)) if (mean := tap.take(n)) is not None])
    up, down = means.view(2, len(plain), -1).mean(1)
    return float((up - down).norm()) / 2


def notes(name: str, examples: Examples) -> Iterator[tuple[str, str]]:
    """The kind and the message of a note for each reason why rows of a contrast were left out."""
    if examples.held_out:
        why = "they are dev or test questions of its tasks"
        yield "held_out", f"{name} leaves out {examples.held_out:,} rows, since {why}."
    if examples.unlabelled:
        why = "their spans mark only one side"
        yield "unlabelled", f"{name} leaves out {examples.unlabelled:,} rows, since {why}."
    if examples.capped:
        used = f"{len(examples.positive):,} pairs, drawn at random"
        yield "max_pairs", f"{name} uses {used}. Raise max_pairs to use more."
