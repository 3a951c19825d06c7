"""Keeps a server's engine in service until it is told to stop."""

from queue import SimpleQueue

from reasonscope.backend.engine import Engine


class Batcher:
    def __init__(self, engine: Engine) -> None:
        self.engine, self._closed = engine, SimpleQueue[None]()

    def close(self) -> None:
        self._closed.put(None)

    def run(self) -> None:
        """Wait for `close` or an interrupt, and then fail the requests that are still open."""
        try:
            self._closed.get()
        finally:
            self.engine.cancel_all()
