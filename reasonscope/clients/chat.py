"""Ask a hosted model many questions: concurrently, with retries, and never paying twice.

A study file names an endpoint but never a key or a variable. The environment ties each key to its
endpoint, so a stranger's study cannot send a key anywhere that the user did not choose.
"""

import json
import os
import re
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

from diskcache import Cache

from reasonscope.clients.web import RETRIED, JsonClient, RequestFailed
from reasonscope.disk.cache import open_cache
from reasonscope.errors import UserError
from reasonscope.study.scorers import OPENROUTER, Endpoint, Judge

KEYS = "REASONSCOPE_KEYS"  # "URL=KEY URL=KEY"
TIMEOUT, RETRIES, BACKOFF = 300.0, 3, 1.0  # seconds of silence; further tries; first wait
GIVE_UP = 32  # failures in a row, after which the remaining questions are not sent
_REFUSED = (400, 403, 413, 422)  # the same question would be refused again
_ABOUT_THE_PROMPT = (200, *_REFUSED)  # with these, a working model may fail on one question


@dataclass(frozen=True)
class Completion:
    """A hosted model's reply. Without `text` it is missing, and `finish` says why."""

    text: str | None
    finish: str


@dataclass(frozen=True)
class Weighed(Completion):
    """A reply that came with the likeliest first tokens, each with its log-probability."""

    first_tokens: list[list[Any]]


class Unanswered(Completion):
    """A call that failed in a way that may pass, so that it is worth making again later."""


def key_for(base_url: str) -> str | None:
    """The key that the user's environment gives for exactly this endpoint."""
    keys = {OPENROUTER: os.environ.get("OPENROUTER_API_KEY", "").strip()}
    for entry in os.environ.get(KEYS, "").split():
        url, _, key = entry.partition("=")
        if not (key and url.startswith(("http://", "https://"))):
            raise UserError(f"{KEYS} must hold entries of the form URL=KEY, with spaces between.")
        keys[url.rstrip("/")] = key
    found = keys.get(base_url.rstrip("/"))
    if found == "":
        raise UserError("Hosted models on OpenRouter need a key: set OPENROUTER_API_KEY.")
    # A shorter key could not be told from ordinary words when it is struck out of a reply.
    if found and not re.fullmatch(r"[!-~]{8,}", found):
        raise UserError(f"The key for {base_url} must be 8 or more plain characters: set it again.")
    return found


class Chat:
    """One hosted model. Given the `failure` of its trial, it gives only cached replies."""

    def __init__(self, hosted: Endpoint, failure: str | None = None) -> None:
        self.hosted, self._key = hosted, key_for(hosted.base_url)
        self._client = JsonClient(
            hosted.base_url,
            timeout=TIMEOUT,
            deadline=3 * TIMEOUT,
            retries=RETRIES,
            backoff=BACKOFF,
            token=self._key,
            connections=hosted.concurrency,
        )
        self._slots = threading.Semaphore(hosted.concurrency)  # across threads that ask at once
        self._failures, self._last_failure = (GIVE_UP, failure) if failure else (0, "")
        self._last_status: int | None = None
        self._asking: WeakValueDictionary[str, threading.Lock] = WeakValueDictionary()
        self._listing = threading.Lock()

    def trial(self, questions: Sequence[tuple[str, str]]) -> str | None:
        """Asks one of the questions that are not cached, and says why if no answer comes.

        The reply is cached like any other, so a trial adds nothing to the bill.
        """
        failure = None
        with open_cache("chat") as cache:
            bodies = [(tag, self._body(prompt)) for tag, prompt in questions]
            saved = [cache.get(self._entry(*each)) for each in bodies]
            new = [each for each, reply in zip(bodies, saved, strict=True) if reply is None]
            for question in new[:1] + new[1:][-1:]:  # the last is for a second opinion
                self._last_status = 200
                try:
                    reply = self._answer(cache, *question)
                except UserError:  # the key or the credit
                    return self._last_failure
                failure = reply.finish if reply.text is None else None
                if not failure or self._last_status not in _ABOUT_THE_PROMPT:
                    return failure
        # On a resume, all that is left may be the few questions that a working model refuses.
        return None if any(reply and reply["text"] for reply in saved) else failure

    def ask(self, questions: Sequence[tuple[str, str]]) -> list[Completion]:
        """Returns a completion for each question, which is a tag and a prompt.

        The same prompt under another tag is asked anew.
        """
        answers = []
        with open_cache("chat") as cache, ThreadPoolExecutor(self.hosted.concurrency) as pool:
            for tag, prompt in questions:
                # Nothing waits in the pool's queue, which Python would work off after a Ctrl-C.
                self._slots.acquire()
                try:
                    answers.append(pool.submit(self._answer, cache, tag, self._body(prompt)))
                except RuntimeError:  # Python is exiting, and waits for the other threads that ask
                    self._slots.release()
                    raise
                answers[-1].add_done_callback(lambda _: self._slots.release())
        return [answer.result() for answer in answers]

    def _entry(self, tag: str, body: dict[str, Any]) -> tuple[str, dict[str, Any], str]:
        return self._client.base_url, body, tag

    def _answer(self, cache: Cache, tag: str, body: dict[str, Any]) -> Completion:
        entry = self._entry(tag, body)
        with self._listing:
            turn = self._asking.setdefault(json.dumps(entry), threading.Lock())
        with turn:  # An equal question that is in flight is waited for, and not paid for again.
            if (saved := cache.get(entry)) is not None:
                return (Weighed if "first_tokens" in saved else Completion)(**saved)
            if self._failures >= GIVE_UP:
                return Unanswered(None, self._last_failure)
            try:
                reply = self._call(body)
            except RequestFailed as error:
                return self._failed(error)
            self._failures = 0
            cache[entry] = vars(reply)
            return reply

    def _body(self, prompt: str) -> dict[str, Any]:
        body: dict[str, Any] = dict(self.hosted.parameters)
        if self._client.base_url == OPENROUTER and isinstance(
            pin := body.get("provider", {}), dict
        ):
            # Or it may pick a provider that silently ignores the other parameters. Many models
            # have no provider that gives probabilities, and a judge can do without them.
            body["provider"] = {"require_parameters": not isinstance(self.hosted, Judge)} | pin
        return body | {
            "model": self.hosted.model,
            "messages": [{"role": "user", "content": prompt}],
        }

    def _call(self, body: dict[str, Any], attempt: int = 0) -> Completion:
        answer = self._client.request("POST", "/chat/completions", body)
        match answer:
            case {"error": dict() | str() as error} | {"choices": [{"error": dict() as error}, *_]}:
                pass
            case {"choices": [{"finish_reason": "error"}, *_]}:
                error = "the provider failed midway"
            case {"choices": [{"message": {**message}} as choice, *_]}:
                reply = self._read(message.get("content"), choice.get("finish_reason"))
                first = self._first_tokens(choice) if isinstance(self.hosted, Judge) else []
                return Weighed(reply.text, reply.finish, first) if first else reply
            case _:
                raise RequestFailed("answered without a message")
        code = error.get("code") if isinstance(error, dict) else None
        status = code if isinstance(code, int) else 502
        if status not in RETRIED or attempt == RETRIES:
            raise RequestFailed(f"answered with error {status}", status, {"error": error})
        time.sleep(BACKOFF * 2**attempt)
        return self._call(body, attempt + 1)

    def _read(self, content: Any, finish: Any) -> Completion:
        """Whatever this returns was billed, so it is cached even when it holds no answer."""
        if finish == "content_filter":
            return Completion(None, "was stopped by a content filter")
        if not (isinstance(content, str) and content.strip()):
            fix = " within max_tokens; raise it" if finish == "length" else ""
            return Completion(None, f"wrote nothing{fix}")
        return Completion(self._clean(content), "length" if finish == "length" else "stop")

    def _first_tokens(self, choice: dict[str, Any]) -> list[list[Any]]:
        found = []
        match choice:
            case {"logprobs": {"content": [{"top_logprobs": list(entries)}, *_]}}:
                for entry in entries:
                    match entry:
                        case {"token": str(token), "logprob": int() | float() as logprob}:
                            found.append([self._clean(token), logprob])
        return found

    def _failed(self, error: RequestFailed) -> Completion:
        reason = str(error)
        match error.body:
            case {"error": {"message": str(words)}} | {"error": str(words)}:
                reason += f" ({' '.join(self._clean(words).split())[:200]})"
        self._failures, self._last_failure = self._failures + 1, reason
        url, self._last_status = self._client.base_url, error.status
        variable = "OPENROUTER_API_KEY" if url == OPENROUTER else f"{KEYS}={url}=KEY"
        fixes = {401: f"Set a valid key: {variable}", 402: "Add credit and run again"}
        if error.status in fixes:
            reason += f". {fixes[error.status]}"
            self._failures, self._last_failure = GIVE_UP, reason
            raise UserError(f"{url} {reason}. Replies so far are cached.") from None
        return (Completion if error.status in _REFUSED else Unanswered)(None, reason)

    def _clean(self, text: str) -> str:
        """A server's words, without the key and without halves of characters."""
        text = text.encode(errors="replace").decode()
        return text.replace(self._key, "[key]") if self._key else text
