"""Vectors from two lists of contrasting texts, such as a tone."""

from typing import Any

from reasonscope.backend.model import ModelCard
from reasonscope.backend.rows import Row
from reasonscope.errors import UserError, located
from reasonscope.precompute.methods import METHODS, Extractor
from reasonscope.precompute.runtime.stage import Output, Part, Plan, Stage, Worker, card_of, ready
from reasonscope.precompute.sweep.checks import check_layer
from reasonscope.precompute.sweep.pairs import read_pairs, reply_row
from reasonscope.store import Tables
from reasonscope.study import Study
from reasonscope.study.core import Contrast
from reasonscope.vectors import vector_rows


def _rows(
    card: ModelCard, name: str, contrast: Contrast, template: dict[str, Any]
) -> list[list[Row]]:
    """The rows of the positive texts, and those of the negative. One that does not fit is named."""
    with located(f"contrasts.{name}.prompt"):
        card.prompt([{"role": "user", "content": contrast.prompt}], **template)
    sides: list[list[Row]] = [[], []]
    for rows, side in zip(sides, ("positive", "negative"), strict=True):
        for number, text in enumerate(getattr(contrast, side), 1):
            with located(f"{side.title()} text {number} in contrasts.{name}"):
                rows.append(reply_row(card, contrast.prompt, text, template))
    return sides


def check(study: Study) -> None:
    card = card_of(study)
    for name, contrast in study.contrasts.items():
        if contrast.layer is None:
            check_layer(card, study.layers[0])
        else:
            check_layer(card, contrast.layer, f"contrasts.{name}.layer")
        if sorted(contrast.positive) == sorted(contrast.negative):
            raise UserError(f"contrasts.{name} has the same texts on both sides. Change one list.")
        METHODS[contrast.method]
        _rows(card, name, contrast, study.chat_template)


def extract(
    inputs: tuple[str, Contrast, Extractor, int, str, dict[str, Any]], worker: Worker
) -> Output:
    name, contrast, extractor, layer, steer_from, template = inputs
    positive, negative = _rows(worker.card, name, contrast, template)
    pairs = read_pairs(worker.engine, positive, negative, layer)
    vector = extractor(pairs, worker, name=name, kind="contrast", steer_from=steer_from)
    return {"vectors": vector_rows([vector])}


def plan(study: Study, results: Tables) -> Plan:
    parts = []
    for name, contrast in study.contrasts.items():
        layer = study.layers[0] if contrast.layer is None else contrast.layer
        texts = Contrast(**contrast.model_dump(include={"positive", "negative", "prompt"}))
        extractor = Extractor.named(contrast.method, study.extraction.model_dump())
        inputs = name, texts, extractor, layer, study.steer_from, study.chat_template
        examples = [{"vector": name, "prompt": prompt} for prompt in contrast.examples]
        parts += [Part(extract, inputs, study.model), ready({"example_prompts": examples})]
    yield parts


STAGE = Stage("contrasts", plan, wanted=lambda study: study.contrasts, check=check)
