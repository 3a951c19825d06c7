"""The tokens that mark a conversation's turns, and how their text stays text inside a message."""

import json
import re
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from tokenizers import Tokenizer

from reasonscope.thoughts import THINK

# Put inside a marker's text, this hides it from the tokenizer. Unicode reserves these
# noncharacters for a program's own use, so that no real text has them.
_BREAK = "\ufdd0\ufdef\ufdd1"


class Markers:
    """A tokenizer's special tokens, and the other tags that its template puts around turns.

    `sample` is a rendered conversation. DeepSeek-R1's role tags, for one, are not called special.
    """

    def __init__(self, tokenizer: Any, sample: str) -> None:
        self._tokenizer = tokenizer
        tags = set(re.findall(r"<[^<>]+>", sample)) - {THINK.opens, THINK.ends}
        self.ids: dict[str, int] = {
            token.content: number
            for number, token in tokenizer.added_tokens_decoder.items()
            if token.special or token.content in tags
        }
        self._initials = {text[0] for text in self.ids}

    def escape(self, message: Mapping[str, Any]) -> dict[str, Any]:
        """The message with a break inside each marker's text, which `encode` takes out again."""
        return {key: self._escape(x) if isinstance(x, str) else x for key, x in message.items()}

    def _escape(self, text: str) -> str:
        if any(initial in text for initial in self._initials):
            for marker in self.ids:
                text = text.replace(marker, marker[0] + _BREAK + marker[1:])
        return text

    def encode(self, text: str) -> list[int]:
        """The tokens of a conversation that was rendered from escaped messages."""
        return self._mending.encode(text, add_special_tokens=False).ids

    @cached_property
    def _mending(self) -> Tokenizer:
        """A copy that looks for markers first, and then removes the breaks as it normalises."""
        saved = json.loads(self._tokenizer.backend_tokenizer.to_str())
        mend = {"type": "Replace", "pattern": {"String": _BREAK}, "content": ""}
        steps = [step for step in (mend, saved["normalizer"]) if step]
        saved["normalizer"] = {"type": "Sequence", "normalizers": steps}
        for token in saved["added_tokens"]:
            token["normalized"] &= token["content"] not in self.ids
        return Tokenizer.from_str(json.dumps(saved | {"truncation": None, "padding": None}))
