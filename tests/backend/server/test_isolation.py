"""One client's stall or failure reaches no other."""

import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
import requests
import serving
import tiny
from served import HELLO, connect, post_and_hold
from served import endless as endless
from served import server as server

from reasonscope.backend.server import gateway
from reasonscope.backend.server.library import Library
from reasonscope.backend.server.protocol import MAX_REQUESTS
from reasonscope.backend.server.scores import Scores

HEAD = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 1000\r\n\r\n"
SHORT = {"model": "tone@0.3", "prompt": "Hello", "max_tokens": 12, "temperature": 0}


def post(server, path="/v1/completions", body=SHORT):
    return requests.post(server.url + path, json=body, timeout=60)


def text(server):
    return post(server).json()["choices"][0]["text"]


def all_sent(connection):
    """What the server sends until it hangs up."""
    with connection.makefile("rb") as received:
        return received.read()


def test_stalled_uploads_take_no_place(server):
    alone = text(server)
    with ExitStack() as stack:
        for _ in range(2 * MAX_REQUESTS):
            stack.enter_context(connect(server)).sendall(HEAD + b"{")
        serving.wait_until(lambda: len(server.gateway._uploads) == 2 * MAX_REQUESTS)
        assert text(server) == alone
    serving.wait_until(lambda: not server.gateway._uploads)


@pytest.mark.parametrize(
    ("sent", "answer"), [(HEAD + b"{", b"HTTP/1.1 408"), (HEAD[:30], b""), (b"", b"")]
)
def test_a_request_that_stops_arriving_is_hung_up_on(server, monkeypatch, sent, answer):
    monkeypatch.setattr(gateway, "STALL_SECONDS", 0.1)
    with connect(server) as connection:
        connection.sendall(sent)
        assert all_sent(connection)[:12] == answer


def test_stalled_uploads_give_their_memory_to_one_that_goes_on(server, monkeypatch):
    monkeypatch.setattr(gateway, "MAX_UPLOADING_BYTES", 1000)
    monkeypatch.setattr(gateway, "STALL_SECONDS", 600)
    with connect(server) as first, connect(server) as second:
        first.sendall(HEAD + b" " * 600)
        serving.wait_until(lambda: [*server.gateway._uploads.values()] == [600])
        second.sendall(HEAD + b" " * 700)
        assert all_sent(first).startswith(b"HTTP/1.1 408")
        assert [*server.gateway._uploads.values()] == [700]


def test_a_reply_may_take_longer_than_a_stall(server, monkeypatch):
    alone, step, waited = text(server), server.engine.step, threading.Event()
    monkeypatch.setattr(gateway, "STALL_SECONDS", 0.2)
    monkeypatch.setattr(server.engine, "step", lambda: waited.wait(0.06) or step())
    assert text(server) == alone


def test_a_stalled_download_takes_no_place_and_is_then_cancelled(server, endless, monkeypatch):
    monkeypatch.setattr(gateway, "STALL_SECONDS", 1)
    monkeypatch.setattr(gateway, "MAX_REQUESTS", 1)
    made = gateway._Connection.connection_made

    def with_a_small_buffer(self, transport):
        transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
        made(self, transport)

    monkeypatch.setattr(gateway._Connection, "connection_made", with_a_small_buffer)
    body = {"model": "unsteered", "stream": True, "n": 16, "logprobs": True}
    with post_and_hold(server, "/v1/chat/completions", body):
        serving.wait_until(lambda: len(endless) == 16)
        serving.wait_until(lambda: post(server, body=SHORT | {"model": "x"}).status_code != 429)
        assert server.engine.busy
        serving.wait_until(lambda: not server.engine.busy)
    assert all(ticket.results == [None] for ticket in endless)


def test_a_failing_tap_fails_only_its_own_request(server, monkeypatch):
    alone, step, submit, tickets = text(server), server.engine.step, server.engine.submit, []
    monkeypatch.setattr(Scores, "update", lambda *_: 1 / 0)
    monkeypatch.setattr(
        server.engine, "submit", lambda *a: tickets.append(submit(*a)) or tickets[-1]
    )
    monkeypatch.setattr(server.engine, "step", lambda: step() if len(tickets) == 5 else [])
    with ThreadPoolExecutor(4) as pool:
        failing = [
            pool.submit(post, server, "/v1/shifts", {"messages": HELLO, "tokens": [5, 6]}),
            pool.submit(post, server, body=SHORT | {"echo": True, "logprobs": 0}),
        ]
        others = [pool.submit(text, server) for _ in range(2)]
    assert [each.result().status_code for each in failing] == [500, 500]
    assert [each.result() for each in others] == [alone, alone]


def test_steering_that_overflows_is_refused_and_leaves_nothing_behind():
    huge = {"steering": [{"values": [1e6] * 48, "layer": 1}]}
    bare = SHORT | {"model": "unsteered"}
    with serving.backend(tiny.folder(), dtype="float16") as half:
        before = post(half, body=bare).json()["choices"]
        for change in ({}, {"echo": True, "logprobs": 0, "max_tokens": 0}):
            response = post(half, body=bare | huge | change)
            assert (response.status_code, response.json()["error"]["param"]) == (400, "steering")
        assert post(half, body=bare).json()["choices"] == before


def test_requests_that_wait_for_an_sae_hold_up_no_others(server, monkeypatch):
    alone, loaded = text(server), threading.Event()
    monkeypatch.setattr(Library, "sae", lambda _: loaded.wait() and None)
    with ExitStack() as stack:
        stack.callback(loaded.set)
        for _ in range(MAX_REQUESTS - 1):
            stack.enter_context(post_and_hold(server, "/v1/features", {"tokens": [5]}))
        serving.wait_until(lambda: server.gateway.posts == MAX_REQUESTS - 1)
        assert text(server) == alone and requests.get(f"{server.url}/health", timeout=60).ok
    serving.wait_until(lambda: not server.gateway.posts)


HUGE = [{"role": "user", "content": "x" * 10**6}]


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/chat/completions", {"model": "unsteered", "messages": HUGE}),
        ("/v1/completions", {"model": "unsteered", "prompt": HUGE[0]["content"]}),
        ("/v1/completions", {"model": "unsteered", "prompt": ["x" * 16000] * 62}),
        ("/v1/arms", {"messages": HUGE, "strengths": [0]}),
        ("/v1/shifts", {"messages": HUGE, "tokens": [5]}),
        ("/v1/features", {"messages": HUGE, "tokens": [5]}),
    ],
)
def test_six_requests_of_a_megabyte_are_refused_mostly_unread(server, monkeypatch, path, body):
    tokenizer, read = server.engine.card.tokenizer, []
    encode = tokenizer.encode
    monkeypatch.setattr(tokenizer, "encode", lambda x, **k: read.append(len(x)) or encode(x, **k))
    with ThreadPoolExecutor(6) as pool:
        responses = list(pool.map(lambda _: post(server, path, body), range(6)))
    assert all(r.status_code == 400 and "context" in r.text for r in responses)
    assert 0 < sum(read) < 6 * 50_000
