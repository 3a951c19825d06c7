"""The HTTP listener. It opens before the model loads, and checks every request first."""

import asyncio
import hmac
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

from reasonscope.backend.server.errors import ApiError
from reasonscope.backend.server.protocol import MAX_BODY_BYTES, MAX_REQUESTS
from reasonscope.processes import listening
from reasonscope.processes.listening import TOKEN_VARIABLE

STALL_SECONDS = 20.0
MAX_UPLOADING_BYTES = MAX_REQUESTS * MAX_BODY_BYTES
ADDRESS = re.compile(r"(?:https?://)?\[?(.*?)\]?(?::\d+)?")


class Gateway:
    """ASGI middleware that enforces access and limits, and passes requests on to `app`.

    Until `app` is replaced by the loaded model's, it answers 503. `token` is the API key that
    clients must send; without one, only local clients and pages are served.
    """

    def __init__(self, url: str, token: str | None) -> None:
        self.url, self.token = url, token
        self.app: ASGIApp = ApiError(503, "The model is still loading.").response()
        self.posts = 0  # the POST requests that are running or waiting for the engine
        # The bytes so far of each unfinished body, with the one that has been silent longest first.
        self._uploads: dict[asyncio.Timeout, int] = {}
        self.stopped = threading.Event()

    def wait(self) -> None:
        """Block until `stopped` is set or the process is interrupted."""
        self.stopped.wait()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            self._check(Headers(scope=scope))
            if scope["method"] != "POST":
                return await self.app(scope, receive, send)
            unread: list[Message] = [{"type": "http.request", "body": await self._upload(receive)}]
            if self.posts >= MAX_REQUESTS:
                message = f"{MAX_REQUESTS} requests are running or waiting: try again soon."
                raise ApiError(429, message)
        except ApiError as error:
            return await error.response()(scope, receive, send)

        async def receive_again() -> Message:
            return unread.pop() if unread else await receive()

        async def send_uncounted(message: Message) -> None:
            # `send` waits only for a client that is not reading, which must not keep others out.
            with self._counting(-1):
                await send(message)

        with self._counting(1):
            await self.app(scope, receive_again, send_uncounted)

    @contextmanager
    def _counting(self, posts: int) -> Iterator[None]:
        self.posts += posts
        try:
            yield
        finally:
            self.posts -= posts

    async def _upload(self, receive: Receive) -> bytes:
        """Read a request's whole body. Until it has come, the request is not counted in `posts`."""
        body, more = bytearray(), True
        while more:
            message = await self._receive_in_time(receive, len(body))
            if message["type"] == "http.disconnect":
                raise ApiError(499, "The client left.")
            body += message.get("body", b"")
            more = message.get("more_body", False)
            _check_size(len(body))
        return bytes(body)

    async def _receive_in_time(self, receive: Receive, held: int) -> Message:
        # When unfinished bodies hold too much memory, those silent for longest are timed out.
        while sum(self._uploads.values()) + held > MAX_UPLOADING_BYTES:
            del self._uploads[silent := next(iter(self._uploads))]
            if not silent.expired():
                silent.reschedule(0)
        try:
            async with asyncio.timeout(STALL_SECONDS) as timeout:
                self._uploads[timeout] = held
                return await receive()
        except TimeoutError:
            raise ApiError(408, "The request's body stopped arriving: send it again.") from None
        finally:
            self._uploads.pop(timeout, None)

    def _check(self, headers: Headers) -> None:
        if self.token:
            given = headers.get("authorization", "").encode("latin-1")
            if not hmac.compare_digest(given, f"Bearer {self.token}".encode()):
                raise ApiError(401, f"Send the backend's {TOKEN_VARIABLE} as the API key.")
        else:
            # Without this, any web page that the user opens could reach a loopback port.
            for name in ("host", "origin"):
                address = ADDRESS.fullmatch(headers.get(name, "localhost").lower())
                if not (address and listening.is_loopback(address[1])):
                    raise ApiError(
                        403,
                        f"The {name} header is not local: use 127.0.0.1, or start the backend "
                        f"with {TOKEN_VARIABLE} set.",
                    )
        _check_size(int(headers.get("content-length", 0)))


def _check_size(n_bytes: int) -> None:
    if n_bytes > MAX_BODY_BYTES:
        raise ApiError(413, f"The body is over the limit of {MAX_BODY_BYTES:,} bytes.")


class _Connection(H11Protocol):
    """Hangs up on a client that stops sending its headers or reading its response.

    Uvicorn would wait for either without end. Hanging up also cancels the request's rows.
    """

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._drains = 0
        self._check_progress(None)

    def connection_lost(self, exc: Exception | None) -> None:
        self._next_check.cancel()
        super().connection_lost(exc)

    def resume_writing(self) -> None:
        self._drains += 1
        super().resume_writing()

    def _check_progress(self, before: object) -> None:
        """Abort if the connection waits for its client and has not changed since `before`."""
        unsent = self.transport.get_write_buffer_size()
        waits_for_client = unsent or self.cycle is None or self.cycle.response_complete
        now = (self.cycle, unsent, self._drains) if waits_for_client else None
        if now and now == before:
            self.transport.abort()
        else:
            self._next_check = self.loop.call_later(STALL_SECONDS, self._check_progress, now)


@contextmanager
def open_gateway(host: str, port: int) -> Iterator[Gateway]:
    """Serve HTTP on a thread of its own, and yield the gateway, whose `app` the caller sets."""
    with listening.bind(host, port) as listener:
        gateway = Gateway(listening.url(host, listener.getsockname()[1]), listening.token())
        config = uvicorn.Config(
            gateway,
            http=_Connection,
            lifespan="off",
            ws="none",
            log_level="warning",
            timeout_graceful_shutdown=1,
        )
        server = uvicorn.Server(config)
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            yield gateway
        finally:
            server.should_exit = True
            thread.join()
