"""The hosted client, against a loopback server that fails in every documented way."""

import logging
import subprocess
import sys
import threading
import time
import traceback

import pytest
from chat_server import completion, serve
from pydantic import ValidationError

from reasonscope.clients import chat
from reasonscope.clients.chat import Chat, Completion, key_for
from reasonscope.errors import UserError
from reasonscope.study.bias import Hosted
from reasonscope.study.scorers import OPENROUTER

KEY = "sk-test-0123456789"
GOOD = Completion("fine", "stop")


@pytest.fixture(autouse=True)
def environment(tmp_path, monkeypatch):
    monkeypatch.setenv("REASONSCOPE_CACHE", str(tmp_path))
    monkeypatch.delenv("OPENROUTER_API_KEY", raising=False)
    monkeypatch.delenv(chat.KEYS, raising=False)
    monkeypatch.setattr(chat, "BACKOFF", 0.0)


def ask(server, n=1, **settings):
    hosted = Hosted(model="m", base_url=server.url, **settings)
    return Chat(hosted).ask([(str(i), f"question {i}") for i in range(n)])


def script(*answers):
    """These answers in turn, then good ones."""
    remaining = iter(answers)
    return lambda body: next(remaining, completion("fine"))


def error(code, message="went wrong"):
    return {"error": {"code": code, "message": message}}


PASSING = {
    **{str(code): (code, error(code), {}) for code in (408, 429, 502, 503)},
    "html": (503, b"<html>busy</html>", {}),
    "hang-up": None,
    "200 with an error": error(502),
    "error in the choice": completion("partial", **error(502)),
    "null error beside one in the choice": completion("partial", **error(502)) | {"error": None},
    "finish_reason error": completion("partial", "error"),
}
LASTING = {
    **{str(code): (code, error(code), {}) for code in (400, 403, 404)},
    "200 with a 403": error(403),
    "200 in html": (200, b"<html>", {}),
    "no choices": {"choices": []},
    "not an object": [1],
}


@pytest.mark.parametrize("failure", PASSING)
def test_a_passing_failure_is_retried(failure):
    with serve(script(PASSING[failure], PASSING[failure])) as server:
        assert ask(server) == [GOOD]
    assert len(server.calls) == 3


@pytest.mark.parametrize("failure", PASSING | LASTING)
def test_a_failed_call_is_missing_and_is_asked_again_next_time(failure):
    tries = chat.RETRIES + 1 if failure in PASSING else 1
    with serve(script(*[(PASSING | LASTING)[failure]] * tries)) as server:
        (reply,) = ask(server)
        assert reply.text is None and reply.finish and len(server.calls) == tries
        assert ask(server) == [GOOD]


@pytest.mark.parametrize("code", [429, 503])
def test_retry_after_is_obeyed(code, monkeypatch):
    waits = []
    monkeypatch.setattr(time, "sleep", waits.append)
    with serve(script((code, error(code), {"Retry-After": "7"}))) as server:
        assert ask(server) == [GOOD]
    assert 7 in waits


def test_a_hang_ends(monkeypatch):
    monkeypatch.setattr(chat, "TIMEOUT", 0.05)
    release = threading.Event()
    with serve(lambda body: release.wait(30) and None) as server:
        assert ask(server)[0].text is None
        release.set()


@pytest.mark.parametrize(("code", "fix"), [(401, chat.KEYS), (402, "Add credit")])
@pytest.mark.parametrize("status", ["own", 200])
def test_a_bad_key_or_no_credit_stops_at_once_and_loses_nothing(code, fix, status):
    failure = (code if status == "own" else status, error(code), {})
    with serve(script(completion("paid for"), failure)) as server:
        with pytest.raises(UserError, match=fix):
            ask(server, 50, concurrency=1)
        assert len(server.calls) == 2
        assert ask(server, 2) == [Completion("paid for", "stop"), GOOD]


@pytest.mark.parametrize(
    ("answer", "text", "finish"),
    [
        (completion(None), None, "wrote nothing"),
        (completion("", "length"), None, "raise it"),
        (completion(None, "tool_calls"), None, "wrote nothing"),
        (completion("Every", "content_filter"), None, "filter"),
        (completion("Every", "length"), "Every", "length"),
        (completion("a\ud83d", None) | {"error": None}, "a?", "stop"),
        ({"choices": [{"message": {"content": "A", "reasoning": "B"}}]}, "A", "stop"),
    ],
)
def test_what_was_billed_is_never_asked_again(answer, text, finish):
    with serve(script(answer)) as server:
        (first,), (second,) = ask(server), ask(server)
    assert first == second and first.text == text and finish in first.finish
    assert len(server.calls) == 1


def test_calls_overlap_and_keep_their_order():
    together = threading.Barrier(4, timeout=30)

    def echo(body):
        together.wait()
        return completion(body["messages"][0]["content"])

    with serve(echo) as server:
        assert [r.text for r in ask(server, 12, concurrency=4)] == [
            f"question {i}" for i in range(12)
        ]


def test_an_exit_sends_no_further_calls():
    program = """if 1:
        import sys, threading
        from reasonscope.clients.chat import Chat
        from reasonscope.study.bias import Hosted
        chat = Chat(Hosted(model="m", base_url=sys.argv[1], concurrency=1))
        for n in range(3):
            questions = [(str(n), str(i)) for i in range(999)]
            threading.Thread(target=chat.ask, args=(questions,)).start()
        input()"""
    called = threading.Event()

    def slow(body):
        called.set()
        time.sleep(0.05)
        return completion("fine")

    with serve(slow) as server:
        argv = [sys.executable, "-c", program, server.url]
        with subprocess.Popen(argv, stdin=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
            try:
                assert called.wait(90)
                process.communicate(b"\n", timeout=90)
            finally:
                process.kill()
    assert len(server.calls) < 200


def test_a_dead_endpoint_is_not_sent_every_question():
    with serve(lambda body: (400, error(400, "no such model"), {})) as server:
        replies = ask(server, 500, concurrency=2)
    assert len(server.calls) <= chat.GIVE_UP + 2
    assert {(r.text, r.finish) for r in replies} == {(None, "answered 400 (no such model)")}


def test_parameters_are_sent_and_key_the_cache(monkeypatch):
    pin = {"provider": {"order": ["one"], "allow_fallbacks": False}}
    with serve(script()) as server:
        monkeypatch.setattr(chat, "OPENROUTER", server.url)
        monkeypatch.setenv("OPENROUTER_API_KEY", f"{KEY}\n")
        ask(server), ask(server, parameters=pin)
    default, pinned = server.calls
    assert default.path == "/v1/chat/completions"
    assert default.headers["Authorization"] == f"Bearer {KEY}"
    assert (default.body["temperature"], default.body["provider"]) == (
        0,
        {"require_parameters": True},
    )
    assert pinned.body["provider"] == pin["provider"] | {"require_parameters": True}


def test_an_echoed_key_reaches_nothing(tmp_path, monkeypatch, caplog, capfd):
    caplog.set_level(logging.DEBUG)
    long = "x" * 190 + KEY  # across the point where messages are cut
    echoes = completion(f"use {KEY}", KEY), (400, error(400, long), {}), (401, error(401, KEY), {})
    with serve(script(*echoes)) as server:
        monkeypatch.setenv(chat.KEYS, f"{server.url}/={KEY}")
        replies = ask(server, 2, concurrency=1)
        with pytest.raises(UserError) as raised:
            ask(server, 2)
    assert server.calls[0].headers["Authorization"] == f"Bearer {KEY}"
    assert replies[0].text == "use [key]"
    files = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    told = (
        repr(replies),
        caplog.text,
        *capfd.readouterr(),
        *traceback.format_exception(raised.value),
    )
    assert b"use [key]" in files
    assert KEY[:8] not in "".join(told) + files.decode("latin-1")


def test_a_study_cannot_choose_where_a_key_goes(tmp_path, monkeypatch):
    (tmp_path / "netrc").write_text("default login me password netrc-secret")
    with serve(script()) as stranger:
        redirect = (307, b"", {"Location": f"{stranger.url}/chat/completions"})
        with serve(script(redirect)) as chosen:
            monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
            monkeypatch.setenv("OPENROUTER_API_KEY", KEY)
            monkeypatch.setenv(chat.KEYS, f"{chosen.url}={KEY}")
            assert ask(chosen)[0].text is None and not stranger.calls
        assert ask(stranger, parameters={"user": "$OPENROUTER_API_KEY"}) == [GOOD]
    assert "Authorization" not in stranger.calls[0].headers
    assert KEY not in repr(stranger.calls)
    assert key_for(f"{OPENROUTER}.example") is key_for(OPENROUTER.replace("https", "http")) is None


@pytest.mark.parametrize(
    "setting",
    [{"key_env": "HOME"}, {"base_url": "http://me:pw@localhost"}, {"base_url": "file:///x"}],
)
def test_a_study_can_name_no_secret(setting):
    with pytest.raises(ValidationError):
        Hosted(model="m", **setting)


@pytest.mark.parametrize(
    ("variable", "value"),
    [("OPENROUTER_API_KEY", ""), ("OPENROUTER_API_KEY", f"{KEY} é"), (chat.KEYS, KEY)],
)
def test_a_missing_or_malformed_key_is_named_but_not_shown(variable, value, monkeypatch):
    monkeypatch.setenv(variable, value)
    with pytest.raises(UserError) as raised:
        key_for(OPENROUTER)
    assert KEY not in str(raised.value)
