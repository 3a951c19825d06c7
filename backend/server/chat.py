"""OpenAI's chat completions."""

import time
import uuid
from collections.abc import AsyncIterator
from dataclasses import replace
from typing import Any

from fastapi import Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import JSONResponse
from pydantic import TypeAdapter, ValidationError

from reasonscope.arms import UNSTEERED
from reasonscope.backend.pieces import TextStream
from reasonscope.backend.rows import Finished, Row, Token
from reasonscope.backend.server.batcher import Job
from reasonscope.backend.server.mix import Term, sampled_rows
from reasonscope.backend.server.protocol import ChatRequest, Refusal, Strength
from reasonscope.backend.server.service import Service, event_stream

Json = dict[str, Any]


def list_models(service: Service) -> Json:
    published = service.library.published()
    names = [service.card.name] + [
        f"{name}@{strength:g}"
        for name, vector in published.vectors.items()
        for strength in published.strengths
        if not vector.control_of
    ]
    entry = {"object": "model", "created": 0, "owned_by": "reasonscope"}
    return {"object": "list", "data": [{"id": name, **entry} for name in names]}


async def complete(service: Service, body: ChatRequest, request: Request) -> Response:
    rows = await run_in_threadpool(_rows, service, body)
    # A ticket for each choice, so that a stop string can end one and leave the others.
    job = await service.start(request, [([row], ()) for row in rows])
    completion = _Completion(service, body, job, len(rows[0].prompt))
    if body.stream:
        return event_stream(completion.chunks())
    return JSONResponse(await completion.whole())


def _rows(service: Service, body: ChatRequest) -> list[Row]:
    if body.top_logprobs and not body.logprobs:
        raise Refusal(400, "it needs logprobs to be true", "top_logprobs")
    body.max_tokens = body.max_completion_tokens or body.max_tokens
    mix = _named_in(service, body.model) + service.mix(body.steering)
    prompt = service.prompt(body)
    ways = [service.sampling(body, prompt, choice) for choice in range(body.n)]
    arms = [(replace(way, top_logprobs=body.top_logprobs), 1.0) for way in ways]
    return sampled_rows(service.card, prompt, mix, arms, body.thinking_budget)


def _named_in(service: Service, model: str) -> list[Term]:
    if model in (service.card.name, UNSTEERED):
        return []
    name, _, number = model.rpartition("@")
    try:
        strength = TypeAdapter(Strength).validate_python(number)
    except ValidationError:
        forms = f"{service.card.name}, {UNSTEERED} or VECTOR@STRENGTH, such as tone@0.3"
        raise Refusal(404, f"give {forms}", "model") from None
    return [service.named(name, strength, "model", 404)]


class _Completion:
    def __init__(self, service: Service, body: ChatRequest, job: Job, prompt_tokens: int) -> None:
        self.service, self.body, self.job, self.prompt_tokens = service, body, job, prompt_tokens
        self.texts = [TextStream(service.pieces, tuple(body.stop)) for _ in range(body.n)]
        self.head = {
            "id": f"chatcmpl-{uuid.uuid4().hex}",
            "object": "chat.completion.chunk" if body.stream else "chat.completion",
            "created": int(time.time()),
            "model": body.model,
        }

    async def chunks(self) -> AsyncIterator[list[Json]]:
        opening = {"delta": {"role": "assistant", "content": ""}, "finish_reason": None}
        yield [self.head | {"choices": [{"index": n, **opening}]} for n in range(self.body.n)]
        async for deltas in self._deltas():
            yield [self.head | {"choices": [delta]} for delta in deltas]
        if self.body.stream_options.include_usage:
            yield [self.head | {"choices": [], "usage": self._usage()}]

    async def whole(self) -> Json:
        by_choice: list[list[Json]] = [[] for _ in self.texts]
        async for deltas in self._deltas():
            for delta in deltas:
                by_choice[delta["index"]].append(delta)
        choices = []
        for index, deltas in enumerate(by_choice):
            text = "".join(delta["delta"]["content"] for delta in deltas)
            scored = [d["logprobs"]["content"][0] for d in deltas if d["logprobs"]]
            choices.append(
                {
                    "index": index,
                    "message": {"role": "assistant", "content": text},
                    "logprobs": {"content": scored} if self.body.logprobs else None,
                    "finish_reason": deltas[-1]["finish_reason"],
                }
            )
        return self.head | {"choices": choices, "usage": self._usage()}

    async def _deltas(self) -> AsyncIterator[list[Json]]:
        async for step in self.job.steps():
            yield [self._delta(n, event) for n, event in step if not self.texts[n].stopped]

    def _delta(self, index: int, event: Token | Finished) -> Json:
        text, logprobs, finish = self.texts[index], None, None
        if isinstance(event, Finished):
            content, finish = text.end(), event.reason
        else:
            if self.body.logprobs:
                pairs = [(event.token, event.logprob), *event.top]
                chosen, *top = (self._scored(*pair, text.count == 0) for pair in pairs)
                logprobs = {"content": [chosen | {"top_logprobs": top}]}
            content = text.add(event.token)
            if text.stopped:
                finish = "stop"
                self.job.open_rows.discard(index)
                self.service.batcher.cancel(self.job, index)
        delta = {"content": content}
        return {"index": index, "delta": delta, "logprobs": logprobs, "finish_reason": finish}

    def _scored(self, token: int, logprob: float, first: bool) -> Json:
        raw = self.service.pieces.raw(token, first)
        text = raw.decode(errors="backslashreplace")
        return {"token": text, "logprob": logprob, "bytes": list(raw)}

    def _usage(self) -> Json:
        written = sum(text.count for text in self.texts)
        return {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": written,
            "total_tokens": self.prompt_tokens + written,
        }
