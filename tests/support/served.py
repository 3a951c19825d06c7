"""A tiny model served with two vectors, and the plain edits that those stand for."""

import json
import os
import socket

import duckdb
import numpy as np
import openai
import pyarrow as pa
import pytest
import serving
import tiny
import torch

from reasonscope import schema
from reasonscope.backend.rows import Edit, Row, Sampling
from reasonscope.vectors import Vector, vector_rows

WEIGHTS = np.random.default_rng(0).standard_normal((3, 48), np.float32)
TONE = Vector({1: WEIGHTS[0]}, "tone", kind="contrast", residual_norm=20.0)
OWN = Vector({1: WEIGHTS[1], 2: WEIGHTS[2]}, "own", steer_from="prompt")
HELLO = [{"role": "user", "content": "Hello ☃"}]


def publish(folder, vectors, model=None, part="both", settings=None):
    draft = folder / "draft"
    with duckdb.connect(draft) as con:
        schema.create(con)
        study = json.dumps(
            {"strengths": [-0.3, 0.3], "chat_template": {}, "thinking": {"steer": part}}
            | (settings or {})
        )
        con.execute(
            "INSERT INTO run VALUES (2, 'x', ?, NULL, 'llama', 4, 48, false, ?, '', '', '', now())",
            [model or str(tiny.folder()), study],
        )
        con.from_arrow(
            pa.Table.from_pylist(vector_rows(vectors), schema.tables()["vectors"])
        ).insert_into("vectors")
    os.replace(draft, folder / "results.duckdb")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    run = tmp_path_factory.mktemp("served")
    publish(run, [TONE, OWN])
    with serving.backend(tiny.folder(), run) as running:
        yield running


@pytest.fixture(scope="module")
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0) as opened:
        yield opened


def add(layer, values, **options):
    return Edit(("resid", layer), torch.tensor(values), **options)


def tone(strength):
    return add(1, strength * 20 * WEIGHTS[0] / np.linalg.norm(WEIGHTS[0]))


def connect(server):
    return socket.create_connection(("127.0.0.1", int(server.url.rsplit(":", 1)[1])), timeout=60)


def post_and_hold(server, path, body):
    payload = json.dumps(body if "prompt" in body else {"messages": HELLO, **body}).encode()
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    held = connect(server)
    held.sendall(f"{head}Content-Length: {len(payload)}\r\n\r\n".encode() + payload)
    return held


@pytest.fixture
def endless(server, monkeypatch):
    """Replies never stop by themselves. Gives the tickets that the engine is handed."""
    submit, tickets = server.engine.submit, []

    def without_stop(rows, *rest):
        rows = [Row(row.prompt, sampling=Sampling(4000, stop=frozenset())) for row in rows]
        tickets.append(submit(rows, *rest))
        return tickets[-1]

    monkeypatch.setattr(server.engine, "submit", without_stop)
    return tickets
