"""One conversation with the live backend at many strengths, each with a history of its own."""

import time
from collections.abc import Sequence

from reasonscope.clients.live_client import Backend, Json, StreamedReply, Sweep

Turns = tuple[str, ...]  # the user's messages so far

_PROMPTED = ("messages", "chat_template_kwargs", "steering")
_CHOICE = ("options", "prefill")


class Conversation:
    """The replies to any turns under one request. Each is kept under the turns that led to it.

    `body` is that of `/v1/arms` without strengths, and its messages come before the first turn. If
    it has `options` and a `prefill`, they give the reply to the first turn. Its `recorded` may
    hold earlier replies to that turn, by strength, for the backend to check.
    """

    def __init__(self, backend: Backend, body: Json) -> None:
        self.backend, self.body = backend, body
        self.stopped = False
        self._sweep: Sweep | None = None
        self._asked: Turns = ()
        self._replies: dict[tuple[Turns, float], StreamedReply] = {}
        self._inspected: dict[tuple[str, Turns, float], Json] = {}

    @property
    def problem(self) -> str | None:
        """Why the last request failed, until `resume` is called."""
        return self._sweep.problem if self._sweep else None

    def reply(self, turns: Turns, strength: float) -> StreamedReply:
        """Returns what there is of the reply to the last of these turns."""
        return self._replies.get((turns, strength)) or StreamedReply()

    def advance(self, turns: Turns, strengths: Sequence[float]) -> bool:
        """Asks for the first missing replies, unless stopped. Returns whether it is busy."""
        if turns[: len(self._asked)] != self._asked:
            self.pause()
            self._sweep, self._asked = None, ()
        if self._sweep and not self._sweep.ended.is_set():
            self._sweep.watched = time.monotonic()
            return True
        for asked in () if self.stopped or self.problem else beginnings(turns):
            if missing := [each for each in strengths if not self.reply(asked, each).finish]:
                self._sweep = Sweep(self.backend, self._request(asked, missing), missing)
                self._replies |= {(asked, s): reply for s, reply in self._sweep.replies.items()}
                self._asked = asked
                return True
        return False

    def wait(self, seconds: float) -> None:
        """Waits until the request under way has ended, or for so long."""
        if self._sweep:
            self._sweep.ended.wait(seconds)

    def pause(self) -> None:
        """Cancels the request under way. The next `advance` asks again for what it lacks."""
        if self._sweep:
            self._sweep.cancel()

    def stop(self) -> None:
        """Cancels the request under way, and starts no other until `resume` is called."""
        self.stopped = True
        self.pause()

    def resume(self) -> None:
        """Lets `advance` go on after a stop or a failure."""
        self.stopped = False
        self.forget_problem()

    def forget_problem(self) -> None:
        """Lets `advance` try again after a failure, as when the backend has come back."""
        if self.problem:
            self._sweep = None

    def inspected(self, path: str, turns: Turns, strength: float) -> Json | None:
        """Returns what `inspect` has already found, without asking the backend."""
        return self._inspected.get((path, turns, strength))

    def inspect(self, path: str, turns: Turns, strength: float) -> Json:
        """Returns what `/v1/projections`, `/v1/shifts` or `/v1/features` says of a reply."""
        if (path, turns, strength) not in self._inspected:
            body = {key: self.body.get(key) for key in _PROMPTED}
            body["messages"] = self.body["messages"] + self._history(turns, strength)
            if path != "/v1/projections":  # which reads along the vector, whatever the strength
                body["steering"] = [e | {"strength": strength} for e in self.body["steering"]]
            body["tokens"] = self.reply(turns, strength).tokens
            self._inspected[path, turns, strength] = self.backend.post(path, body)
        return self._inspected[path, turns, strength]

    def _history(self, turns: Turns, strength: float) -> list[Json]:
        messages = []
        for asked in beginnings(turns):
            messages += [{"role": "user", "content": asked[-1]}]
            messages += [{"role": "assistant", "content": self.reply(asked, strength).text}]
        return messages[:-1]

    def _request(self, turns: Turns, strengths: Sequence[float]) -> Json:
        body = dict(self.body)
        body["messages"] = [*body["messages"], {"role": "user", "content": turns[0]}]
        recorded = body.pop("recorded", {})
        if len(turns) > 1:
            body["histories"] = [self._history(turns, strength)[1:] for strength in strengths]
            return {key: value for key, value in body.items() if key not in _CHOICE}
        if "options" in body:
            body = {key: body.get(key) for key in (*_PROMPTED, *_CHOICE, "recorded_dtype")}
        return body | {"recorded": [recorded.get(strength) for strength in strengths]}


def beginnings(turns: Turns) -> list[Turns]:
    """Returns the turns up to each one, from the first."""
    return [turns[:n] for n in range(1, len(turns) + 1)]
