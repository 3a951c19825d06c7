"""Text about nothing in particular, on which a vector should change little."""

from collections.abc import Iterable
from typing import Any

from reasonscope.backend.engine import Engine
from reasonscope.backend.model import ModelCard
from reasonscope.backend.rows import Row
from reasonscope.precompute.sweep.replies import median, pooling_taps

PROMPT = "Write a sentence or two about anything."
PASSAGES = (
    "The ferry leaves at nine, stops at two islands and reaches the mainland shortly after noon.",
    "Rinse the rice, cover it with water and let it simmer for about fifteen minutes.",
    "Copper conducts heat and electricity well, so it is used in pans, pipes and wires.",
    "The library has moved its maps to the second floor, next to the reading room.",
    "To rename a file, select it, press the key and type the new name.",
    "In autumn the geese fly south along the river and rest in the fields at night.",
    "A violin has four strings and is usually made of spruce and maple.",
    "The council met on Tuesday and agreed to repair the bridge before the winter.",
)


def neutral_rows(card: ModelCard, template: dict[str, Any]) -> list[Row]:
    """A row for each passage, as the given reply to one prompt. `template` has its arguments."""
    prompt = card.prompt([{"role": "user", "content": PROMPT}], **template)
    return [Row(prompt, card.encode_reply(passage)) for passage in PASSAGES]


def residual_norms(
    engine: Engine, template: dict[str, Any], layers: Iterable[int]
) -> dict[int, float]:
    """The median norm of the residual stream on these passages, at each of the layers."""
    rows, taps = neutral_rows(engine.card, template), {n: pooling_taps(n)[1] for n in layers}
    engine.run(rows, list(taps.values()))
    return {layer: median(tap, len(rows)) for layer, tap in taps.items()}
