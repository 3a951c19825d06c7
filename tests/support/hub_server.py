"""A loopback server that hands out a folder's files as the Hugging Face hub does."""

import hashlib
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

from huggingface_hub import close_session, constants


@contextmanager
def serve(folder, cache, monkeypatch):
    """Every repository holds the files of `folder`. Gives the list of those that were asked for."""
    asked = []

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            repository, _, name = self.path[1:].partition("/resolve/main/")
            asked.append(repository)
            body = (folder / name).read_bytes() if (folder / name).is_file() else b""
            self.send_response(200 if body else 404)
            self.send_header("Content-Length", str(len(body)))
            self.send_header("ETag", hashlib.sha256(body).hexdigest())
            self.send_header("X-Repo-Commit", "5" * 40)
            if not body:
                self.send_header("X-Error-Code", "EntryNotFound")
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        url = f"http://127.0.0.1:{server.server_port}"
        for name, value in {
            "ENDPOINT": url,
            # The library builds this from the endpoint when it is imported.
            "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(cache),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setenv("no_proxy", "*")
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        close_session()  # an earlier one may have been given a proxy
        try:
            yield asked
        finally:
            close_session()
            server.shutdown()
