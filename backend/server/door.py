"""The listening side. It is open before the model loads, and checks every request first."""

import hmac
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from reasonscope import listening
from reasonscope.backend.server.protocol import MAX_BODY_BYTES, MAX_REQUESTS, Refusal

ADDRESS = re.compile(r"(?:https?://)?\[?(.*?)\]?(?::\d+)?")


class Door:
    """Passes requests to `app`, which is replaced once the model has loaded."""

    def __init__(self, url: str, token: str | None) -> None:
        self.url, self.token = url, token
        self.app: ASGIApp = Refusal(503, "The model is still loading.").response()
        self.posts = 0  # running or waiting

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        post = scope["method"] == "POST"
        if refusal := self._refuse(Headers(scope=scope), post):
            return await refusal.response()(scope, receive, send)
        self.posts += post
        try:
            await self.app(scope, receive, send)
        finally:
            self.posts -= post

    def _refuse(self, headers: Headers, post: bool) -> Refusal | None:
        if self.token:
            given = headers.get("authorization", "").encode("latin-1")
            if not hmac.compare_digest(given, f"Bearer {self.token}".encode()):
                return Refusal(
                    401, f"Send the backend's {listening.TOKEN_VARIABLE} as the API key."
                )
        else:
            # Without this, any web page that the user opens could reach a loopback port.
            for name in ("host", "origin"):
                address = ADDRESS.fullmatch(headers.get(name, "localhost").lower())
                if not (address and listening.is_loopback(address[1])):
                    return Refusal(
                        403,
                        f"The {name} header is not local: use 127.0.0.1, or start the backend "
                        f"with {listening.TOKEN_VARIABLE} set.",
                    )
        if int(headers.get("content-length", 0)) > MAX_BODY_BYTES:
            return Refusal(413, f"The body is over the limit of {MAX_BODY_BYTES:,} bytes.")
        if post and self.posts >= MAX_REQUESTS:
            return Refusal(429, f"{MAX_REQUESTS} requests are running or waiting: try again soon.")
        return None


@contextmanager
def open_door(host: str, port: int) -> Iterator[Door]:
    """Serves HTTP on a thread of its own, which leaves the calling thread to the engine."""
    with listening.bind(host, port) as listener:
        door = Door(listening.url(host, listener.getsockname()[1]), listening.token())
        config = uvicorn.Config(
            door, lifespan="off", ws="none", log_level="warning", timeout_graceful_shutdown=1
        )
        server = uvicorn.Server(config)
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            yield door
        finally:
            server.should_exit = True
            thread.join()
