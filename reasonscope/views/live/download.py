"""A set-up as one archive: its replies, its vectors, and the Python that gives those replies."""

import io
import json
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from reasonscope.clients.live_conversation import Conversation, beginnings
from reasonscope.vectors import Vector
from reasonscope.views.live.setup import Setup

_SCRIPT = '''"""Prints the replies of a set-up from Reasonscope's Live page."""

import json
from pathlib import Path

import reasonscope as rs

here = Path(__file__).parent
model = rs.load({model})
steering = [rs.Vector.load(here / name) for name in {files!r}]
opening = {opening}
turns = {turns}
settings = {settings}

# Rounding decides between tokens that are all but tied, so the page's replies are given to win such
# ties. Each is checked token by token, and written afresh if the model would not write it.
saved = json.loads((here / "replies.json").read_bytes())["replies"]
finished = [each for each in saved if each["finish"] != "unfinished"]
strengths = {shown!r}
chat = rs.Chat(model, steering, strengths, opening, **settings)
replies = []
for number, turn in enumerate(turns, 1):
    page = {{each["strength"]: each for each in finished if each["turn"] == number}}
    recorded = {{strength: page[strength]["tokens"] for strength in strengths if strength in page}}
    replies.append(chat.send(**turn, recorded=recorded))
    print(f"\\nUser: {{turn['text']}}")
    for strength, reply in replies[-1].items():
        same = strength in page and reply == page[strength]["reply"]
        ties = chat.ties[strength] or 0
        how = f"as on the page; ties: {{ties}}" if same else "NOT as on the page"
        print(f"At strength {{strength:g}} ({{how}}): {{reply}}")
'''


def _script(
    setup: Setup, health: Mapping[str, Any], files: Sequence[str], recorded_dtype: str | None
) -> str:
    """Returns Python that holds the conversation again. Every text in it is a literal."""
    loading = [f"{key}={health[key]!r}" for key in ("revision", "dtype") if health[key]]
    turns: list[dict[str, Any]] = [{"text": text} for text in setup.turns]
    if turns and setup.options:
        turns[0] |= {"options": list(setup.options), "prefill": setup.prefill}
    if turns and recorded_dtype:
        turns[0]["recorded_dtype"] = recorded_dtype
    settings = setup.decoding.model_dump(exclude_none=True) | {"part": setup.part}
    return _SCRIPT.format(
        model=", ".join([repr(health["model"]), *loading]),
        files=list(files),
        opening=_lines("[]", list(map(repr, setup.opening))),
        turns=_lines("[]", list(map(repr, turns))),
        settings=_lines("{}", [f"{key!r}: {value!r}" for key, value in settings.items()]),
        shown=list(dict.fromkeys([0.0, setup.strength])),
    )


def _lines(brackets: str, entries: Sequence[str]) -> str:
    inside = "".join(f"    {entry},\n" for entry in entries)
    return f"{brackets[0]}\n{inside}{brackets[1]}" if entries else brackets


def archive(
    setup: Setup,
    health: Mapping[str, Any],
    steering: Sequence[Vector],
    conversation: Conversation,
    stops: Sequence[float],
) -> bytes:
    """Returns a zip file of reproduce.py, replies.json and the vectors that steered."""
    replies = [
        {"strength": strength, "turn": len(turns), "message": turns[-1], "reply": reply.text}
        | {"tokens": reply.tokens, "finish": reply.finish or "unfinished", "ties": reply.ties}
        for strength in stops
        for turns in beginnings(setup.turns)
        for reply in [conversation.reply(turns, strength)]
    ]
    backend = {key: health[key] for key in ("model", "revision", "device", "dtype")}
    record = {"backend": backend, "setup": setup.model_dump(), "replies": replies}
    files = [f"vector-{n}.safetensors" for n in range(1, len(steering) + 1)]
    script = _script(setup, health, files, conversation.body.get("recorded_dtype"))
    with io.BytesIO() as buffer, TemporaryDirectory() as folder:
        with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as packed:
            packed.writestr("reproduce.py", script)
            packed.writestr("replies.json", json.dumps(record, indent=2, ensure_ascii=False))
            for name, vector in zip(files, steering, strict=True):
                vector.save(Path(folder, name))
                packed.write(Path(folder, name), name)
        return buffer.getvalue()
