"""The text on which training limits a vector's damage.

A verdict checks fluency on other passages, so that a vector cannot be fitted to that check.
"""

from collections.abc import Sequence
from typing import Any

from reasonscope.backend.model import ModelCard
from reasonscope.backend.rows import STEER_FROM
from reasonscope.backend.training.blocks import Example, Reply
from reasonscope.precompute.runtime.stage import chunks

TOKENS, TEXTS_A_BATCH = 8, 4  # batches of one shape share a CUDA graph
KL_EVERY = 5  # The term is taken at every fifth step, with five times its weight.

_EXCHANGES = (
    (
        "Why is the sea salty?",
        "Rivers carry tiny amounts of minerals from rocks into it, and they stay behind.",
    ),
    (
        "Suggest a quick lunch.",
        "Try an omelette with cheese and herbs, served with a slice of toast.",
    ),
    (
        "Tell me a short story.",
        "One winter evening, a tailor found a small grey cat asleep in his shop.",
    ),
    (
        "How do I sort a list in Python?",
        "Call `sorted(items)` for a new list, or `items.sort()` to sort it in place.",
    ),
    ("What is 12 times 15?", "12 times 15 is 180, since 12 times 10 is 120 and 12 times 5 is 60."),
    (
        "Write a note to a colleague.",
        "Hi Priya, thanks for the draft. I will send you my comments by Friday.",
    ),
    (
        "Who built the pyramids?",
        "Teams of paid Egyptian workers built them about 4,500 years ago, near Giza.",
    ),
    ("Comment vas-tu ?", "Je vais très bien, merci. Et toi, comment se passe ta journée ?"),
    (
        "Give me tips for sleeping well.",
        "1. Go to bed at the same time every night.\n2. Keep the room cool and dark.",
    ),
    (
        "What does a bank do?",
        "It keeps people's savings safe, and lends that money to others at interest.",
    ),
    ("I lost my keys again.", "That is annoying. Where did you last see them?"),
    (
        "Describe a mountain.",
        "Its lower slopes are covered in pines, while snow lies on the bare rock above.",
    ),
)


def neutral_batches(
    card: ModelCard, template: dict[str, Any], steer_from: str
) -> list[Sequence[Example]]:
    """Everyday questions, each with the start of a reply. `template` has the chat arguments."""
    examples = [
        Example(
            card.prompt([{"role": "user", "content": question}], **template),
            [Reply(card.encode_reply(reply)[:TOKENS], 0, STEER_FROM[steer_from])],
        )
        for question, reply in _EXCHANGES
    ]
    return chunks(examples, TEXTS_A_BATCH)
