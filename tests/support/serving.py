"""The live backend on threads of this process, and a forwarded port in front of it."""

import select
import signal
import socket
import socketserver
import threading
import time
from contextlib import contextmanager
from types import SimpleNamespace

from reasonscope.api.routes import add_routes
from reasonscope.backend.engine import Engine
from reasonscope.backend.model import load_network, read_card
from reasonscope.backend.server.app import make_app
from reasonscope.backend.server.gateway import open_gateway
from reasonscope.clients.live_client import Backend
from reasonscope.clients.live_conversation import Conversation
from reasonscope.views.live import sources


@contextmanager
def backend(model, run=None, dtype="auto", memory_gb=0.5):
    """Gives `url`, `gateway` and `engine`."""
    card = read_card(model)
    engine = Engine(card, load_network(card, "cpu", dtype), memory_gb)
    with open_gateway("127.0.0.1", 0) as gateway:
        gateway.app = make_app(engine, run, add_routes)
        try:
            yield SimpleNamespace(url=gateway.url, gateway=gateway, engine=engine)
        finally:
            engine.cancel_all()


def converse(conversation, turns, strengths):
    """Has a conversation answer these turns at these strengths, and gives it back."""
    while conversation.advance(turns, strengths):
        conversation.wait(90)
    assert conversation.problem is None
    return conversation


def steering_of(url, run, setup):
    """What steers a set-up of the Live page."""
    return setup.steering(
        [
            sources.at_hand(each, run) or sources.fetched(each, setup, run, Backend(url))
            for each in setup.sources
        ]
    )


def play(url, run, setup, strengths, **fields):
    """The finished conversation of such a set-up, with any further fields in its request."""
    body = setup.request(steering_of(url, run, setup)) | fields
    return converse(Conversation(Backend(url), body), setup.turns, strengths)


@contextmanager
def forwarded(url):
    """Another local port that relays bytes to `url`, as `ssh -L` does."""

    class Relay(socketserver.BaseRequestHandler):
        def handle(self):
            with socket.create_connection(("127.0.0.1", int(url.rsplit(":", 1)[1]))) as far:
                other = {self.request: far, far: self.request}
                while data := (end := select.select(other, [], [])[0][0]).recv(65536):
                    other[end].sendall(data)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Relay) as relay:
        relay.daemon_threads = True
        threading.Thread(target=relay.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{relay.server_address[1]}"
        finally:
            relay.shutdown()


@contextmanager
def interruptible():
    """SIGINT raises KeyboardInterrupt meanwhile. A shell has its background jobs ignore it."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)


def wait_until(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
