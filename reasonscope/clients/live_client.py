"""The live backend, as the dashboard calls it."""

import json
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

import requests

from reasonscope.clients.web import JsonClient, RequestFailed, RequestTimedOut
from reasonscope.errors import UserError
from reasonscope.processes import listening

MAX_EXAMPLES = 200  # on each side of a contrast that a backend makes
MAX_PASSAGE = 2000  # characters of an example or an option

Json = dict[str, Any]

QUICK_SECONDS = 5
PATIENT_SECONDS = 300  # a request may wait behind others, or for an SAE to load
UNWATCHED_SECONDS = 60  # after which replies are given up, as their reader has gone


class NoBackendError(UserError):
    """Nothing listens at the backend's address, so one has to be started."""


class Backend:
    """The live backend at a URL. Every failure is a UserError that says what is wrong with it."""

    def __init__(self, url: str) -> None:
        self.url = url.rstrip("/").removesuffix("/v1")

    def health(self) -> Json:
        """Returns the backend's answer to `GET /health`."""
        health = self._call("GET", "/health", None, QUICK_SECONDS)
        if not (isinstance(health, dict) and "vectors" in health):
            raise self._refused(health)
        if "dtype" not in health:
            raise UserError(f"The backend at {self.url} is an older Reasonscope's: upgrade it.")
        return health

    def offered(self) -> set[str]:
        """Returns the vectors that it lists for steering, without controls and variants."""
        listed = self._call("GET", "/v1/models", None, QUICK_SECONDS)["data"]
        return {model["id"].rpartition("@")[0] for model in listed}

    def get(self, path: str) -> Json:
        """Returns the JSON at a path."""
        return self._call("GET", path, None, PATIENT_SECONDS)

    def post(self, path: str, body: Json) -> Json:
        """Sends a JSON body to a path, and returns the JSON of the answer."""
        return self._call("POST", path, body, PATIENT_SECONDS)

    def stream(
        self, path: str, body: Json, opened: Callable[[requests.Response], None] | None = None
    ) -> Iterator[Json]:
        """Sends a JSON body, and yields the server-sent messages. Closing it cancels the work.

        `opened` is given the response, so that another thread can hang up on it.
        """
        try:
            with (
                self._client(PATIENT_SECONDS).session as session,
                session.post(
                    self.url + path, json=body, stream=True, timeout=PATIENT_SECONDS
                ) as response,
            ):
                if not response.ok:
                    raise self._refused(response.json())
                if opened:
                    opened(response)
                for line in filter(None, response.iter_lines(2**16)):
                    if line == b"data: [DONE]":
                        return
                    if "error" in (message := json.loads(line.removeprefix(b"data: "))):
                        raise self._refused(message)
                    yield message
        except (requests.RequestException, ValueError):
            pass
        raise UserError(f"The backend at {self.url} stopped answering before the end.")

    def _client(self, seconds: float) -> JsonClient:
        # The deadline comes first, so that silence is not taken for a refused connection.
        client = JsonClient(
            self.url, timeout=seconds + 1, deadline=seconds, retries=0, token=listening.token()
        )
        # A proxy would look for the port on its own machine.
        client.session.trust_env = not listening.is_loopback(urlsplit(self.url).hostname or "")
        return client

    def _call(self, method: str, path: str, body: Json | None, seconds: float) -> Any:
        client = self._client(seconds)
        try:
            with client.session:
                return client.request(method, path, body)
        except RequestFailed as failure:
            if isinstance(failure, RequestTimedOut):
                raise UserError(f"The backend at {self.url} {failure}. It may be busy.") from None
            if failure.status is None:
                raise NoBackendError(f"No backend answers at {self.url}.") from None
            raise self._refused(failure.body) from None

    def _refused(self, body: Any) -> UserError:
        try:
            return UserError(f"The backend at {self.url} says: {body['error']['message']}")
        except (LookupError, TypeError):
            return UserError(f"The server at {self.url} is not a Reasonscope backend.")


@dataclass
class StreamedReply:
    """What has arrived so far of one reply. `finish` is set when it has ended."""

    text: str = ""
    tokens: list[int] = field(default_factory=list)
    finish: str | None = None
    ties: int | None = None  # if the backend confirmed a recorded reply, those that went to it


class Sweep:
    """A reply for each strength. They grow on a thread of their own, which outlives page reruns.

    A body with `options` is answered by the likeliest of them. Any other goes to `/v1/arms`.
    """

    def __init__(self, backend: Backend, body: Json, strengths: Sequence[float]) -> None:
        self.backend, self.body = backend, body
        self.replies = {strength: StreamedReply() for strength in strengths}
        self.problem: str | None = None
        self.ended = threading.Event()
        self.watched = time.monotonic()  # when its reader last looked
        self._response: requests.Response | None = None
        threading.Thread(target=self._collect, daemon=True).start()

    def cancel(self) -> None:
        """Hangs up, which ends the backend's work even while that still waits for its turn."""
        self.ended.set()
        if self._response is not None:
            with suppress(OSError, RuntimeError, ValueError):  # it has just ended
                self._response.raw.shutdown()

    def _opened(self, response: requests.Response) -> None:
        self._response = response
        if self.ended.is_set():
            self.cancel()

    def _collect(self) -> None:
        body = self.body | {"strengths": [*self.replies]}
        try:
            (self._choose if "options" in body else self._write)(body, [*self.replies.values()])
        except UserError as error:
            self.problem = None if self.ended.is_set() else str(error)
        finally:
            self.ended.set()

    def _write(self, body: Json, replies: list[StreamedReply]) -> None:
        for message in self.backend.stream("/v1/arms", body, self._opened):
            if self.ended.is_set() or time.monotonic() - self.watched > UNWATCHED_SECONDS:
                break
            for news in message["arms"]:
                reply = replies[news["arm"]]
                reply.text += news["text"]
                reply.tokens += [news["token"]] if "token" in news else []
                reply.ties, reply.finish = news.get("ties"), news.get("finish")

    def _choose(self, body: Json, replies: list[StreamedReply]) -> None:
        for reply, arm in zip(replies, self.backend.post("/v1/options", body)["arms"], strict=True):
            reply.text, reply.tokens, reply.ties = arm["text"], arm["tokens"], arm["ties"]
            reply.finish = arm["finish"]
