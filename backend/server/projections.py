"""Reading a vector: how far along it the model's activations are at each token."""

from collections.abc import Sequence
from functools import partial

import torch
from fastapi import Request
from fastapi.concurrency import run_in_threadpool
from torch import Tensor

from reasonscope.backend.engine.edits import site_width
from reasonscope.backend.engine.taps import Keep
from reasonscope.backend.kernels.transfer import upload
from reasonscope.backend.rows import Row, Site, Span, Tokens
from reasonscope.backend.server.errors import ApiError, overflow
from reasonscope.backend.server.protocol import Json, ProjectionRequest, Prompted
from reasonscope.backend.server.service import Service
from reasonscope.backend.server.subscription import Subscription

LOCATED_MESSAGES = 16  # finding each one tokenises the prompt again
_STAND_IN = "\ue000"  # a private character, with which no real message begins or ends


async def projections(service: Service, body: ProjectionRequest, request: Request) -> Json:
    """Answer `POST /v1/projections`: each token's unsteered activations along `steering`."""
    prompt = await run_in_threadpool(service.prompt_before, body, body.tokens)
    direction = await run_in_threadpool(_unit_direction, service, body)
    taps = [Keep(site, partial(_along, part)) for site, part in direction.items()]
    row = Row(prompt, body.tokens, read=Span(-len(prompt)))
    await Subscription(service.engine, request, [([row], taps)]).wait()

    def answer() -> Json:
        values = torch.stack([tap.take(0) for tap in taps]).sum(0)
        if not values.isfinite().all():
            raise overflow()
        return {
            "pieces": service.pieces.split(prompt) + service.pieces.split(body.tokens),
            "projections": values.tolist(),
            "reply_start": len(prompt),
            "messages": _spans(service, body, prompt),
        }

    return await run_in_threadpool(answer)


def _along(direction: Tensor, x: Tensor) -> Tensor:
    return x.float() @ upload(direction, x.device)


def _unit_direction(service: Service, body: Prompted) -> dict[Site, Tensor]:
    """The sum of the entries by site, scaled so that all sites together have length 1."""
    parts: dict[Site, Tensor] = {}
    for vector, strength, _ in service.vectors(body.steering):
        for layer, values in vector.at(strength).items():
            site = vector.site, layer
            zeros = torch.zeros(site_width(service.card, site), dtype=torch.float64)
            start = (vector.head or 0) * len(values)
            parts.setdefault(site, zeros)[start : start + len(values)] += torch.from_numpy(values)
    if not (length := sum(float(part.square().sum()) for part in parts.values()) ** 0.5):
        raise ApiError(400, "zeros give no direction to project on", "steering")
    return {site: (part / length).float() for site, part in parts.items()}


def _spans(service: Service, body: Prompted, prompt: Tokens) -> list[Sequence[int] | None]:
    """Where each of the last messages lies in the prompt: the tokens that change with its text."""
    spans: list[Sequence[int] | None] = [None] * len(body.messages)
    for n in range(len(spans))[-LOCATED_MESSAGES:]:
        messages = list(body.messages)
        messages[n] = messages[n].model_copy(update={"content": _STAND_IN})
        other = service.prompt(body.model_copy(update={"messages": messages}))
        start = _alike(prompt, other)
        spans[n] = start, len(prompt) - _alike(prompt[start:][::-1], other[start:][::-1])
    return spans


def _alike(a: Tokens, b: Tokens) -> int:
    """How many tokens both begin with."""
    differing = (n for n, (x, y) in enumerate(zip(a, b, strict=False)) if x != y)
    return next(differing, min(len(a), len(b)))
