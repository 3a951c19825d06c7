"""Conversions between text and tokens that are made for every reply, and so must be quick."""

import json
from array import array
from bisect import bisect_right
from functools import lru_cache
from itertools import accumulate
from typing import Any

from reasonscope.backend.model import Messages, ModelCard
from reasonscope.backend.model.pieces import Pieces
from reasonscope.backend.rows import Tokens

_pieces = lru_cache(maxsize=4)(Pieces)


def prompt_tokens(card: ModelCard, messages: Messages, template: dict[str, Any]) -> list[int]:
    """The tokens of `card.prompt`. They are remembered, as every stage asks the same items."""
    return _prompt(card, json.dumps([messages, template])).tolist()


@lru_cache(maxsize=2**16)
def _prompt(card: ModelCard, asked: str) -> "array[int]":
    messages, template = json.loads(asked)
    return array("i", card.prompt(messages, **template))


def tokens_before(card: ModelCard, tokens: Tokens, character: int) -> Tokens:
    """The tokens whose text ends at or before this character."""
    raw = _pieces(card).raw
    spelt = [*(raw(token, True) for token in tokens[:1]), *map(raw, tokens[1:])]
    whole, ends = b"".join(spelt), list(accumulate(map(len, spelt)))
    count = bisect_right(ends, character, key=lambda end: len(whole[:end].decode(errors="replace")))
    return tokens[:count]
