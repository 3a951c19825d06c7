"""Vectors from two lists of contrasting texts, such as a tone."""

from typing import Any

import torch

from reasonscope.backend.model import ModelCard
from reasonscope.backend.rows import Row
from reasonscope.errors import UserError, located
from reasonscope.precompute.runtime.stage import Output, Part, Plan, Stage, Worker, card_of, ready
from reasonscope.precompute.sweep.checks import check_layer
from reasonscope.precompute.sweep.replies import median, pooling_taps
from reasonscope.store import Tables
from reasonscope.study import Study
from reasonscope.study.core import Contrast
from reasonscope.vectors import Vector, vector_rows


def _rows(card: ModelCard, name: str, contrast: Contrast, template: dict[str, Any]) -> list[Row]:
    """A row for each positive text, then each negative one. A text that does not fit is named."""
    with located(f"contrasts.{name}.prompt"):
        prompt = card.prompt([{"role": "user", "content": contrast.prompt}], **template)
    rows = []
    for side, texts in (("Positive", contrast.positive), ("Negative", contrast.negative)):
        for number, text in enumerate(texts, 1):
            where = f"{side} text {number} in contrasts.{name}"
            with located(where):
                reply = card.encode(text)
            if not 0 < len(reply) <= card.context - len(prompt):
                raise UserError(
                    f"{where} is empty or, with its prompt, longer than the model's context of "
                    f"{card.context:,} tokens. Remove or shorten it."
                )
            rows.append(Row(prompt, reply))
    return rows


def check(study: Study) -> None:
    card = card_of(study)
    for name, contrast in study.contrasts.items():
        if contrast.layer is None:
            check_layer(card, study.layers[0])
        else:
            check_layer(card, contrast.layer, f"contrasts.{name}.layer")
        if sorted(contrast.positive) == sorted(contrast.negative):
            raise UserError(f"contrasts.{name} has the same texts on both sides. Change one list.")
        _rows(card, name, contrast, study.chat_template)


def extract(inputs: tuple[str, Contrast, int, str, dict[str, Any]], worker: Worker) -> Output:
    name, contrast, layer, steer_from, template = inputs
    rows = _rows(worker.card, name, contrast, template)
    means, norms = pooling_taps(layer)
    worker.engine.run(rows, [means, norms])
    x = torch.stack([mean for i in range(len(rows)) if (mean := means.take(i)) is not None])
    weights = x[: len(contrast.positive)].mean(0) - x[len(contrast.positive) :].mean(0)
    norm = median(norms, len(rows))
    vector = Vector(name, "contrast", {layer: weights.numpy()}, None, norm, steer_from=steer_from)
    return {"vectors": vector_rows([vector])}


def plan(study: Study, results: Tables) -> Plan:
    parts = []
    for name, contrast in study.contrasts.items():
        layer = study.layers[0] if contrast.layer is None else contrast.layer
        texts = Contrast(**contrast.model_dump(include={"positive", "negative", "prompt"}))
        inputs = name, texts, layer, study.steer_from, study.chat_template
        examples = [{"vector": name, "prompt": prompt} for prompt in contrast.examples]
        parts += [Part(extract, inputs, study.model), ready({"example_prompts": examples})]
    yield parts


STAGE = Stage("contrasts", plan, wanted=lambda study: study.contrasts, check=check)
