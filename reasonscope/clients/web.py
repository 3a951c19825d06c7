"""JSON over HTTP, with retries and a deadline that no server can stretch."""

import contextlib
import json
import threading
from concurrent.futures import Future
from typing import Any

import requests
from requests.adapters import HTTPAdapter
from urllib3.util import Retry

RETRIED = (408, 429, 500, 502, 503, 504)
MAX_BYTES = 64 * 2**20


class RequestFailed(Exception):
    """Reads after the server's name: "answered 429". Never holds a header or the server's words.

    `status` is None if no answer came. `body` is the answer's JSON, if it had any.
    """

    def __init__(self, reason: str, status: int | None = None, body: Any = None) -> None:
        super().__init__(reason)
        self.status, self.body = status, body


class RequestTimedOut(RequestFailed):
    """A call that reached its deadline."""


class JsonClient:
    """One server. `timeout` bounds the silence of one try, and `deadline` a whole call."""

    def __init__(
        self,
        base_url: str,
        *,
        timeout: float,
        deadline: float,
        retries: int = 3,
        backoff: float = 0.5,
        token: str | None = None,
        connections: int = 10,
    ) -> None:
        self.base_url, self.timeout, self.deadline = base_url.rstrip("/"), timeout, deadline
        retry = Retry(
            total=retries,
            status_forcelist=RETRIED,
            allowed_methods=None,
            backoff_factor=backoff,
            backoff_jitter=backoff,
            raise_on_status=False,
            retry_after_max=60,
        )
        self.session = requests.Session()
        for scheme in ("http://", "https://"):
            self.session.mount(scheme, HTTPAdapter(max_retries=retry, pool_maxsize=connections))

        def sign(request: requests.PreparedRequest) -> requests.PreparedRequest:
            if token:
                request.headers["Authorization"] = f"Bearer {token}"
            return request

        self.session.auth = sign  # without an `auth`, requests would send a login from ~/.netrc

    def request(self, method: str, path: str, body: Any = None) -> Any:
        """The JSON of a 200. Anything else raises RequestFailed. Threads may call this at once."""
        outcome: Future[Any] = Future()
        opened: list[requests.Response] = []

        def call() -> None:
            try:
                outcome.set_result(self._exchange(method, path, body, opened))
            except Exception as error:
                outcome.set_exception(error)

        # The time-outs of requests and httpx start afresh at every byte and do not cover name
        # look-ups, so only a thread that can be abandoned holds the deadline.
        threading.Thread(target=call, daemon=True).start()
        try:
            return outcome.result(self.deadline)
        except TimeoutError:
            for response in opened:
                with contextlib.suppress(OSError, RuntimeError, ValueError):  # it just ended
                    response.raw.shutdown()
            raise RequestTimedOut(f"did not answer within {self.deadline:g} s") from None

    def _exchange(self, method: str, path: str, body: Any, opened: list[requests.Response]) -> Any:
        content = bytearray()
        try:
            with self.session.request(
                method,
                self.base_url + path,
                json=body,
                timeout=self.timeout,
                stream=True,
                allow_redirects=False,
            ) as response:
                opened.append(response)
                status = response.status_code
                for chunk in response.iter_content(2**16):
                    content += chunk
                    if len(content) > MAX_BYTES:
                        raise RequestFailed(f"sent over {MAX_BYTES >> 20} MB", status)
        except (requests.RequestException, ValueError) as error:
            # Only the type: the message of a bad header would quote the token.
            raise RequestFailed(f"gave no answer ({type(error).__name__})") from None
        try:
            reply = json.loads(content)
        except ValueError:
            raise RequestFailed(f"answered {status}, but not in JSON", status) from None
        if status != 200:
            raise RequestFailed(f"answered {status}", status, reply)
        return reply
