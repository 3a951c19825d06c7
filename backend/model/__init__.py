"""Finding a model: its card (config and tokenizer) at once, its weights only when needed."""

from reasonscope.backend.model.anatomy import logit_cap
from reasonscope.backend.model.card import Messages, ModelCard
from reasonscope.backend.model.loading import DTYPES, load_network, resolve_precision
from reasonscope.backend.model.memory import free_bytes, sharing_weights, spare_bytes, weight_bytes
from reasonscope.backend.model.reading import card_from, read_card

__all__ = [
    "DTYPES",
    "Messages",
    "ModelCard",
    "card_from",
    "free_bytes",
    "load_network",
    "logit_cap",
    "read_card",
    "resolve_precision",
    "sharing_weights",
    "spare_bytes",
    "weight_bytes",
]
