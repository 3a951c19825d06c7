"""A loopback server that hands out a folder's files as the Hugging Face hub does."""

import hashlib
import socket
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

from huggingface_hub import close_session, constants

COMMIT = "5" * 40


@contextmanager
def serve(folder, cache, monkeypatch, pages=None):
    """Every repository holds the files of `folder`, and `pages` has the API's answers by path.

    Gives the list of the files that were asked for, each as a method, a repository and a name.
    """
    asked, look_up = [], socket.getaddrinfo

    def only_loopback(host, *others, **keys):
        assert host == "127.0.0.1"
        return look_up(host, *others, **keys)

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            repository, _, place = self.path[1:].partition("/resolve/")
            if name := place.partition("/")[2]:
                asked.append((self.command, repository, name))
            page = (pages or {}).get(self.path.partition("?")[0], b"")
            body = (folder / name).read_bytes() if (folder / name).is_file() else page
            self.send_response(200 if body else 404)
            self.send_header("Content-Length", str(len(body)))
            self.send_header("ETag", hashlib.sha256(body).hexdigest())
            self.send_header("X-Repo-Commit", COMMIT)
            if name and not body:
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
        monkeypatch.setattr(socket, "getaddrinfo", only_loopback)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        close_session()  # an earlier one may have been given a proxy
        try:
            yield asked
        finally:
            close_session()
            server.shutdown()
