"""The live backend, as the dashboard calls it."""

import json
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

import requests

from reasonscope.clients.web import JsonClient, RequestFailed
from reasonscope.errors import UserError
from reasonscope.processes import listening

Json = dict[str, Any]

QUICK_SECONDS = 5
PATIENT_SECONDS = 300  # a request may wait behind others, or for an SAE to load


class Backend:
    """The live backend at a URL. Every failure is a UserError that says what is wrong with it."""

    def __init__(self, url: str) -> None:
        self.url = url.rstrip("/").removesuffix("/v1")

    def health(self) -> Json:
        """Returns the backend's answer to `GET /health`."""
        health = self._call("GET", "/health", None, QUICK_SECONDS)
        if not (isinstance(health, dict) and "vectors" in health):
            raise self._refused(health)
        return health

    def offered(self) -> set[str]:
        """Returns the vectors that it lists for steering, without controls and variants."""
        listed = self._call("GET", "/v1/models", None, QUICK_SECONDS)["data"]
        return {model["id"].rpartition("@")[0] for model in listed}

    def post(self, path: str, body: Json) -> Json:
        """Sends a JSON body to a path, and returns the JSON of the answer."""
        return self._call("POST", path, body, PATIENT_SECONDS)

    def stream(self, path: str, body: Json) -> Iterator[Json]:
        """Sends a JSON body, and yields the server-sent messages. Closing it cancels the work."""
        try:
            with (
                self._client(PATIENT_SECONDS).session as session,
                session.post(
                    self.url + path, json=body, stream=True, timeout=PATIENT_SECONDS
                ) as response,
            ):
                if not response.ok:
                    raise self._refused(response.json())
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
        client = JsonClient(
            self.url, timeout=seconds, deadline=seconds, retries=0, token=listening.token()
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
            if failure.status is None:
                raise UserError(f"No backend answers at {self.url}.") from None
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


class Sweep:
    """A reply for each strength. They grow on a thread of their own, which outlives page reruns."""

    def __init__(self, backend: Backend, body: Json, strengths: Sequence[float]) -> None:
        self.backend, self.body = backend, body
        self.replies = {strength: StreamedReply() for strength in strengths}
        self.problem: str | None = None
        self.ended = threading.Event()
        self._inspected: dict[tuple[str, float], Json] = {}
        threading.Thread(target=self._collect, daemon=True).start()

    def cancel(self) -> None:
        """Stops collecting, which closes the stream and so ends the backend's work."""
        self.ended.set()

    def inspect(self, path: str, strength: float) -> Json:
        """Returns what `/v1/shifts` or `/v1/features` says of the finished reply at a strength."""
        if (path, strength) not in self._inspected:
            steering = [e | {"strength": e["strength"] * strength} for e in self.body["steering"]]
            body = {key: self.body.get(key) for key in ("messages", "chat_template_kwargs")}
            body |= {"steering": steering, "tokens": self.replies[strength].tokens}
            self._inspected[path, strength] = self.backend.post(path, body)
        return self._inspected[path, strength]

    def _collect(self) -> None:
        replies = list(self.replies.values())
        try:
            for message in self.backend.stream(
                "/v1/arms", self.body | {"strengths": [*self.replies]}
            ):
                if self.ended.is_set():
                    break
                for news in message["arms"]:
                    reply = replies[news["arm"]]
                    reply.text += news["text"]
                    reply.tokens += [news["token"]] if "token" in news else []
                    reply.finish = news.get("finish")
        except UserError as error:
            self.problem = str(error)
        finally:
            self.ended.set()
