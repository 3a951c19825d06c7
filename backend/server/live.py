"""The dashboard's endpoints: many strengths of one prompt, and what steering did to a reply."""

from collections.abc import AsyncIterator, Sequence
from dataclasses import replace
from typing import Any, cast

import anyio.from_thread
from fastapi import Request, Response
from fastapi.concurrency import run_in_threadpool

from reasonscope.backend.engine import Engine
from reasonscope.backend.pieces import TextStream
from reasonscope.backend.rows import Row, Tap, Token
from reasonscope.backend.server.mix import forced_row, sampled_rows
from reasonscope.backend.server.protocol import ArmsRequest, InspectRequest, Refusal
from reasonscope.backend.server.service import Service, event_stream
from reasonscope.backend.shifts import token_shifts
from reasonscope.backend.taps import Mean

FEATURES_SHOWN = 10


async def stream_arms(service: Service, body: ArmsRequest, request: Request) -> Response:
    def rows() -> list[Row]:
        mix, prompt = service.mix(body.steering), service.prompt(body)
        sampling = service.sampling(body, prompt)  # shared noise: arms differ by steering alone
        arms = [(sampling, strength) for strength in body.strengths]
        return sampled_rows(service.card, prompt, mix, arms, body.thinking_budget)

    async def messages() -> AsyncIterator[list[Any]]:
        texts = [TextStream(service.pieces) for _ in body.strengths]
        async for step in job.steps():
            arms = [
                {"arm": arm, "token": event.token, "text": texts[arm].add(event.token)}
                if isinstance(event, Token)
                else {"arm": arm, "finish": event.reason, "text": texts[arm].end()}
                for arm, event in step
            ]
            yield [{"arms": arms}]

    job = await service.start(request, [(await run_in_threadpool(rows), ())])
    return event_stream(messages())


def shifts(service: Service, body: InspectRequest, request: Request) -> dict[str, Any]:
    [found] = token_shifts(_borrow(service, request), [_forced(service, body)])
    return {"pieces": service.pieces.split(body.tokens), "shifts": found}


def moved_features(service: Service, body: InspectRequest, request: Request) -> dict[str, Any]:
    row, sae = _forced(service, body), service.library.sae()
    if sae is None:
        return {"sae": None, "layer": None, "features": []}
    tap = Mean(sae.site, sae.encode)
    _borrow(service, request).run([row, replace(row, edits=())], [tap])
    steered, plain = tap.take(0), tap.take(1)
    assert steered is not None and plain is not None
    order = (steered - plain).abs().argsort(descending=True)[:FEATURES_SHOWN].tolist()
    features = [
        {"feature": n, "unsteered": float(plain[n]), "steered": float(steered[n])}
        for n in order
        if steered[n] != plain[n]
    ]
    return {"sae": sae.info.name, "layer": sae.info.layer, "features": features}


def _forced(service: Service, body: InspectRequest) -> Row:
    if max(body.tokens) >= (n_vocab := service.card.config.vocab_size):
        raise Refusal(400, f"ids run from 0 to {n_vocab - 1}", "tokens")
    prompt, context = service.prompt(body), service.card.context
    if len(prompt) + len(body.tokens) > context:
        raise Refusal(400, f"with the prompt, they exceed the context of {context}", "tokens")
    return forced_row(service.card, prompt, service.mix(body.steering), body.tokens)


def _borrow(service: Service, request: Request) -> Engine:
    """The engine for a worker thread. Its own `run` would step, and take other jobs' tokens."""

    async def finish(rows: Sequence[Row], taps: Sequence[Tap]) -> None:
        async for _ in (await service.start(request, [(rows, taps)])).steps():
            pass

    class Borrowed:
        def run(self, rows: Sequence[Row], taps: Sequence[Tap]) -> None:
            anyio.from_thread.run(finish, rows, taps)

        def __getattr__(self, name: str) -> Any:
            return getattr(service.batcher.engine, name)

    return cast(Engine, Borrowed())
