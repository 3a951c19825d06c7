"""An OpenAI-compatible server on loopback, whose answers a test scripts."""

import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace


def completion(text, finish="stop", **extra):
    message = {"role": "assistant", "content": text}
    return {"choices": [{"message": message, "finish_reason": finish, **extra}]}


@contextmanager
def serve(respond):
    """`respond(body)` gives a 200's JSON, (status, JSON or bytes, headers), or None: hang up."""
    calls = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            calls.append(SimpleNamespace(path=self.path, headers=dict(self.headers), body=body))
            if (answer := respond(body)) is None:
                return
            status, content, headers = answer if isinstance(answer, tuple) else (200, answer, {})
            data = content if isinstance(content, bytes) else json.dumps(content).encode()
            with suppress(ConnectionError):
                self.send_response(status)
                for name, value in {"Content-Length": len(data), **headers}.items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(data)

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 64

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield SimpleNamespace(url=f"http://127.0.0.1:{server.server_port}/v1", calls=calls)
        finally:
            server.shutdown()
