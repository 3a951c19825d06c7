"""The dashboard's endpoints: many strengths of one prompt, and what steering did to a reply."""

from collections.abc import AsyncIterator
from dataclasses import replace
from typing import Any

import anyio.to_thread
from fastapi import Request, Response
from fastapi.concurrency import run_in_threadpool

from reasonscope.backend.engine.taps import Mean
from reasonscope.backend.model.pieces import TextStream
from reasonscope.backend.rows import Row, Span, Token
from reasonscope.backend.server.mix import forced_row, sampled_rows
from reasonscope.backend.server.protocol import ArmsRequest, InspectRequest, Json, Refusal, overflow
from reasonscope.backend.server.scores import Scores
from reasonscope.backend.server.service import Service, event_stream

FEATURES_SHOWN = 10


async def stream_arms(service: Service, body: ArmsRequest, request: Request) -> Response:
    def rows() -> list[Row]:
        mix, prompt = service.mix(body.steering), service.prompt(body)
        sampling = service.sampling(body, prompt)  # shared noise: arms differ by steering alone
        arms = [(sampling, strength) for strength in body.strengths]
        return sampled_rows(service.card, prompt, mix, arms, body.thinking_budget)

    async def messages() -> AsyncIterator[list[Any]]:
        texts = [TextStream(service.pieces) for _ in body.strengths]
        async for step in subscription.steps():
            arms = [
                {"arm": arm, "token": event.token, "text": texts[arm].add(event.token)}
                if isinstance(event, Token)
                else {"arm": arm, "finish": event.reason, "text": texts[arm].end()}
                for arm, event in step
            ]
            yield [{"arms": arms}]

    subscription = service.start(request, [(await run_in_threadpool(rows), ())])
    return event_stream(messages())


async def shifts(service: Service, body: InspectRequest, request: Request) -> Json:
    """Each token's log-probability with the steering, minus that without it."""
    row = await run_in_threadpool(_forced, service, body)
    row = replace(row, read=Span(-1, len(row.reply) - 1))
    steered, plain = Scores(service.engine), Scores(service.engine)
    await service.run(request, [([row], [steered]), ([replace(row, edits=())], [plain])])
    pieces = await run_in_threadpool(service.pieces.split, body.tokens)
    return {"pieces": pieces, "shifts": (steered.logprobs - plain.logprobs).tolist()}


async def moved_features(service: Service, body: InspectRequest, request: Request) -> Json:
    """The features of the run's SAE whose mean activation the steering moves most."""
    row = await run_in_threadpool(_forced, service, body)
    sae = await anyio.to_thread.run_sync(service.library.sae, limiter=service.sae_turn)
    if sae is None:
        return {"sae": None, "layer": None, "features": []}
    tap = Mean(sae.site, sae.encode)
    await service.run(request, [([row, replace(row, edits=())], [tap])])
    features = await run_in_threadpool(_most_moved, tap)
    return {"sae": sae.info.name, "layer": sae.info.layer, "features": features}


def _most_moved(tap: Mean) -> list[Json]:
    steered, plain = tap.take(0), tap.take(1)
    assert steered is not None and plain is not None
    if not steered.isfinite().all():
        raise overflow()
    order = (steered - plain).abs().argsort(descending=True)[:FEATURES_SHOWN].tolist()
    return [
        {"feature": n, "unsteered": float(plain[n]), "steered": float(steered[n])}
        for n in order
        if steered[n] != plain[n]
    ]


def _forced(service: Service, body: InspectRequest) -> Row:
    service.check_ids(body.tokens, "tokens")
    prompt, context = service.prompt(body), service.card.context
    if len(prompt) + len(body.tokens) > context:
        raise Refusal(400, f"with the prompt, they exceed the context of {context}", "tokens")
    return forced_row(service.card, prompt, service.mix(body.steering), body.tokens)
