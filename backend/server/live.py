"""The dashboard's endpoints: many strengths of one prompt, and what steering did to a reply."""

from collections.abc import AsyncIterator
from dataclasses import replace
from itertools import zip_longest
from typing import Any

import anyio.to_thread
from fastapi import Request, Response
from fastapi.concurrency import run_in_threadpool

from reasonscope.backend.engine.taps import Mean
from reasonscope.backend.model.pieces import TextStream
from reasonscope.backend.rows import Row, Span, Token
from reasonscope.backend.server.errors import overflow
from reasonscope.backend.server.protocol import ArmsRequest, InspectRequest, Json
from reasonscope.backend.server.replay import Replay, Reply
from reasonscope.backend.server.scores import Scores
from reasonscope.backend.server.service import Service
from reasonscope.backend.server.steered_rows import forced_row, sampled_rows
from reasonscope.backend.server.subscription import Subscription, event_stream

FEATURES_SHOWN = 10


def arm_rows(service: Service, body: ArmsRequest) -> list[Row]:
    """A row for each strength. They share their sampling noise, so only steering parts them."""
    vectors, key, rows = service.vectors(body.steering), body.noise_key, []
    shared = None if body.histories else service.prompt(body)
    for own, strength in zip_longest(body.histories, body.strengths):
        prompt = shared or service.prompt(body.model_copy(update={"messages": body.messages + own}))
        sampling = service.sampling(body, prompt)  # it refuses a long one before the next is read
        key = sampling.key if key is None else key
        arm = replace(sampling, key=key), strength
        rows += sampled_rows(service.card, prompt, vectors, [arm], body.thinking_budget)
    return rows


async def stream_arms(service: Service, body: ArmsRequest, request: Request) -> Response:
    """Answer `POST /v1/arms`: stream a reply for each strength, with one message for each step."""
    rows = await run_in_threadpool(arm_rows, service, body)
    replay = await run_in_threadpool(Replay, service, body, rows)
    if replay.rows:
        await Subscription(service.engine, request, [(replay.rows, [replay])]).wait()
    confirmed = await run_in_threadpool(replay.confirmed)
    written = [arm for arm in range(len(rows)) if arm not in confirmed]
    subscription = Subscription(service.engine, request, [([rows[arm] for arm in written], ())])
    texts = [TextStream(service.pieces) for _ in written]

    async def messages() -> AsyncIterator[list[Any]]:
        if confirmed:
            yield [{"arms": await run_in_threadpool(_whole_replies, service, confirmed)}]
        async for step in subscription.steps():
            arms = [
                {"arm": written[row], "token": event.token, "text": texts[row].add(event.token)}
                if isinstance(event, Token)
                else {"arm": written[row], "finish": event.reason, "text": texts[row].end()}
                for row, event in step
            ]
            yield [{"arms": arms}]

    return event_stream(messages())


def _whole_replies(service: Service, confirmed: dict[int, Reply]) -> list[Json]:
    arms: list[Json] = []
    for arm, (tokens, finish, ties) in confirmed.items():
        pieces = zip(tokens, service.pieces.split(tokens), strict=True)
        arms += [{"arm": arm, "token": token, "text": text} for token, text in pieces]
        arms.append({"arm": arm, "finish": finish, "text": "", "ties": ties})
    return arms


async def shifts(service: Service, body: InspectRequest, request: Request) -> Json:
    """Answer `POST /v1/shifts`: each token's steered minus unsteered log-probability."""
    row = await run_in_threadpool(_forced, service, body)
    row = replace(row, read=Span(-1, len(row.reply) - 1))
    steered, baseline = Scores(service.engine), Scores(service.engine)
    both = [([row], [steered]), ([replace(row, edits=())], [baseline])]
    await Subscription(service.engine, request, both).wait()
    pieces = await run_in_threadpool(service.pieces.split, body.tokens)
    return {"pieces": pieces, "shifts": (steered.logprobs - baseline.logprobs).tolist()}


async def moved_features(service: Service, body: InspectRequest, request: Request) -> Json:
    """Answer `POST /v1/features`: the SAE features whose mean activation steering moves most."""
    row = await run_in_threadpool(_forced, service, body)
    sae = await anyio.to_thread.run_sync(service.library.sae, limiter=service.sae_limiter)
    if sae is None:
        return {"sae": None, "layer": None, "features": []}
    tap = Mean(sae.site, sae.encode)
    await Subscription(service.engine, request, [([row, replace(row, edits=())], [tap])]).wait()
    features = await run_in_threadpool(_most_moved, tap)
    return {"sae": sae.info.name, "layer": sae.info.layer, "features": features}


def _most_moved(tap: Mean) -> list[Json]:
    steered, baseline = tap.take(0), tap.take(1)
    assert steered is not None and baseline is not None
    if not steered.isfinite().all():
        raise overflow()
    order = (steered - baseline).abs().argsort(descending=True)[:FEATURES_SHOWN].tolist()
    return [
        {"feature": n, "unsteered": float(baseline[n]), "steered": float(steered[n])}
        for n in order
        if steered[n] != baseline[n]
    ]


def _forced(service: Service, body: InspectRequest) -> Row:
    prompt = service.prompt_before(body, body.tokens)
    return forced_row(service.card, prompt, service.vectors(body.steering), body.tokens)
