"""Text token by token. A character that spans tokens belongs to the one that completes it."""

import codecs
import re
from functools import cache

from transformers.convert_slow_tokenizer import bytes_to_unicode

from reasonscope.backend.model import ModelCard
from reasonscope.backend.rows import Tokens

BYTE_OF_LETTER = {letter: bytes([byte]) for byte, letter in bytes_to_unicode().items()}


class Pieces:
    """The bytes of a model's tokens. `raw(token, first)` gives one token's."""

    def __init__(self, card: ModelCard) -> None:
        self.card = card
        self.anchor = card.encode("a")
        self._anchor_length = len(card.decode(self.anchor))
        self.raw = cache(self._raw)

    def _raw(self, token: int, first: bool = False) -> bytes:
        # Some decoders drop the space that opens a text, so later tokens are read after another.
        before, skipped = ([], 0) if first else (self.anchor, self._anchor_length)
        text = self.card.decode([*before, token])[skipped:]
        if "\ufffd" not in text:
            return text.encode()
        spelling = self.card.tokenizer.convert_ids_to_tokens(token)
        if byte := re.fullmatch("<0x(..)>", spelling):
            return bytes.fromhex(byte[1])
        return b"".join(BYTE_OF_LETTER.get(letter) or letter.encode() for letter in spelling)

    def split(self, tokens: Tokens) -> list[str]:
        """The text that each token adds."""
        stream = TextStream(self)
        texts = [stream.add(token) for token in tokens]
        if texts:
            texts[-1] += stream.end()
        return texts


class TextStream:
    """Decodes one reply as it grows, in constant time a token, up to the first of `stops`."""

    def __init__(self, pieces: Pieces, stops: tuple[str, ...] = ()) -> None:
        self.pieces, self.stops = pieces, stops
        self.utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self.count = 0
        self.held = ""  # text that may turn out to begin a stop
        self.stopped = False

    def add(self, token: int) -> str:
        """Take the next token, and return the text that is now certain."""
        text = self.held + self.utf8.decode(self.pieces.raw(token, self.count == 0))
        self.count += 1
        if not self.stops:
            return text
        if found := [text.index(stop) for stop in self.stops if stop in text]:
            self.stopped = True
            return text[: min(found)]
        sure = next(
            i for i in range(len(text) + 1) if any(s.startswith(text[i:]) for s in self.stops)
        )
        self.held = text[sure:]
        return text[:sure]

    def end(self) -> str:
        """The text that was still held back when the reply ended."""
        return "" if self.stopped else self.held + self.utf8.decode(b"", final=True)
