"""A thinking model's thought, kept apart from its answer in replies and in their history."""

import re
from typing import Literal

from reasonscope.backend.model import ModelCard
from reasonscope.backend.model.pieces import Pieces
from reasonscope.backend.rows import Tokens
from reasonscope.backend.server.protocol import Message
from reasonscope.backend.steering import thought_markers
from reasonscope.thoughts import HARMONY, MARKERS, opens_thought, split_thought

_BODY = "<|message|>"  # in GPT-OSS's harmony format, it ends the header that names a channel
_TAGS = [re.escape(tag) for markers in MARKERS for tag in (markers.opens, markers.ends)]
_MARKUP = re.compile("|".join([rf"<\|(?:start|channel)\|>.{{0,80}}?{re.escape(_BODY)}", *_TAGS]))


def for_template(card: ModelCard, message: Message) -> dict[str, str]:
    """A message as chat templates take it. A thought that came inside `content` is moved out."""
    content, thought, markers = message.content, message.reasoning_content, thought_markers(card)
    if message.role == "assistant" and markers and not thought:
        opened = content.lstrip().startswith(tuple(each.opens for each in MARKERS))
        if opened or (markers is not HARMONY and markers.ends in content):
            answer = split_thought(content).start
            thought, content = _MARKUP.sub("", content[:answer]), content[answer:].lstrip("\n")
    # Qwen3's template reads the first of these fields, and GPT-OSS's the second.
    fields = dict.fromkeys(("reasoning_content", "thinking"), thought) if thought else {}
    return {"role": message.role, "content": content, **fields}


class ThoughtParser:
    """Follows one reply token by token, and tells whether each is thought or answer."""

    def __init__(self, pieces: Pieces, prompt: Tokens) -> None:
        self._pieces, self._markers = pieces, thought_markers(pieces.card)
        self._header = ""
        self._state: Literal["start", "header", "thought", "gap", "answer"] = "start"
        if self._markers and opens_thought(pieces.card.decode(prompt[-16:])):
            self._state = "thought"

    def part_of(self, token: int) -> Literal["thought", "answer"] | None:
        """Take the reply's next token, and return the part that it belongs to.

        A marker, a channel's header and the blank lines after a thought belong to neither.
        """
        markers = self._markers
        if markers is None:
            return "answer"
        text, harmony = self._pieces.raw(token).decode(errors="replace"), markers is HARMONY
        match self._state:
            case "start" if text == markers.opens:
                self._state = "header" if harmony else "thought"
            case "thought" | "answer" if harmony and text == markers.ends:
                self._state, self._header = "header", ""
            case "header" if text == _BODY:
                self._state = "answer" if "final" in self._header else "thought"
            case "header":
                self._header += text
            case "thought" if text == markers.ends:
                self._state = "gap"
            case "thought":
                return "thought"
            case "gap" if not text.strip():
                pass
            case "start" if not text.strip():
                return "answer"
            case _:
                self._state = "answer"
                return "answer"
        return None
