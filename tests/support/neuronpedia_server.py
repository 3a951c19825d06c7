"""A loopback server that answers as Neuronpedia does, and fails on request."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

SAES = ("tiny/1-res", "tiny/2-res")
UNEXPLAINED = 7  # has an empty list of explanations
WIDTH = 1000  # indices from here on are unknown


def feature(sae, index, scored, width=WIDTH):
    if sae not in SAES or index >= width:
        return None
    texts = [] if index == UNEXPLAINED else [(f"about {sae} {index}", 0.2), ("the best one", 0.9)]
    model, source = sae.split("/")
    return {
        "modelId": model,
        "layer": source,
        "index": str(index),
        "explanations": [
            {"description": text, "typeName": None}
            | ({"scores": [{"value": score}]} if scored else {})
            for text, score in texts
        ],
        "pos_str": ["▁so", "Ġthus"],
        "neg_str": [],
        "frac_nonzero": 0.001,
        "maxActApprox": None,
        "activations": [{"tokens": ["and", "▁so"], "values": [0, 4.5]}] * (9 if scored else 1),
    }


def search(asked):
    """A feature comes once for each of its explanations, and most of its fields may be null."""
    if len(asked["query"]) < 3 or not asked["layers"]:
        return 400, {"message": "query must be at least 3 characters"}
    found = [(5, f"about {asked['query']}"), (UNEXPLAINED, None), (5, "a worse match")]
    results = [
        {"modelId": asked["modelId"], "layer": asked["layers"][0], "index": str(index)}
        | {"description": text, "cosine_similarity": 0.5}
        | dict.fromkeys(("explanationModelName", "typeName", "neuron"))
        for index, text in found * (asked["query"] != "nothing")
    ]
    return 200, {"request": asked, "results": results, "resultsCount": 3, "hasMore": False}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        *_, model, source, index = self.path.split("?")[0].split("/")
        found = feature(f"{model}/{source}", int(index), True, self.server.width)
        self.answer(None, *((200, found) if found else (404, {"error": "Feature not found"})))

    def do_POST(self):
        asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path == "/api/explanation/search":
            return self.answer(asked, *search(asked))
        if not asked:
            return self.answer(asked, 500, {"error": "Unknown Error"})
        if not all(isinstance(item["index"], int) for item in asked):
            return self.answer(asked, 400, {"message": "index must be a number"})
        ordered = sorted(asked, key=lambda item: item["index"])
        found = [
            feature(f"{i['modelId']}/{i['layer']}", i["index"], False, self.server.width)
            for i in ordered
        ]
        self.answer(asked, 200, [one for one in found if one])

    def answer(self, asked, status, body):
        self.server.requests.append(asked)
        fault = self.server.faults.pop(0) if self.server.faults else None
        content = json.dumps(body).encode()
        if fault == "hang":
            self.server.closing.wait()
            return
        if isinstance(fault, int):
            status, content = fault, b'{"error": "refused"}'
        elif isinstance(fault, bytes):
            status, content = 200, fault
        self.send_response(status)
        self.send_header("Content-Length", str(len(content) + 10**6 * (fault == "drip")))
        self.end_headers()
        with contextlib.suppress(OSError):
            self.wfile.write(content[: len(content) // 2] if fault == "cut" else content)
            while fault == "drip" and not self.server.closing.wait(0.05):
                self.wfile.write(b" ")

    def log_message(self, *args):
        pass


@contextlib.contextmanager
def serve(width=WIDTH):
    """`faults` holds one for each coming request: a status, a body, "hang", "drip" or "cut"."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.faults, server.closing = [], [], threading.Event()
        server.width = width
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()
