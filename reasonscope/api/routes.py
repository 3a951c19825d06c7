"""The backend's routes that run a study's own code, which the backend itself cannot import."""

from functools import cache
from itertools import zip_longest
from typing import Annotated, Any

import anyio.to_thread
from fastapi import FastAPI
from pydantic import Field

from reasonscope.api.extract import extract
from reasonscope.backend.analysis.likelihood import Question, arm_logprobs
from reasonscope.backend.server.errors import ApiError, overflow
from reasonscope.backend.server.protocol import Json, Replayed, Strict, TemplateArguments
from reasonscope.backend.server.replay import Reply, tolerance
from reasonscope.backend.server.service import Service
from reasonscope.backend.server.steered_rows import edits_of
from reasonscope.clients.live_client import MAX_EXAMPLES, MAX_PASSAGE
from reasonscope.errors import UserError
from reasonscope.precompute.sweep.neutral import residual_norms
from reasonscope.precompute.sweep.option_scores import measures
from reasonscope.precompute.sweep.option_tokens import Asked, encode
from reasonscope.vectors import Vector, transport

MAX_OPTIONS = 128
MAX_READ = 2**17  # characters that one request has the model read, since nothing cancels that work

Passage = Annotated[str, Field(min_length=1, max_length=MAX_PASSAGE)]
Side = Annotated[list[Passage], Field(min_length=1, max_length=MAX_EXAMPLES)]


class ContrastRequest(Strict):
    """Two lists of replies to one prompt, as in a study's `[contrasts.NAME]`."""

    positive: Side
    negative: Side
    prompt: Passage | None = None
    layer: int | None = Field(None, ge=0)
    chat_template_kwargs: TemplateArguments | None = None


class OptionsRequest(Replayed):
    """A question of a likelihood task, to be answered at each of `strengths`."""

    options: list[Passage] = Field(min_length=1, max_length=MAX_OPTIONS)
    prefill: str = Field("", max_length=MAX_PASSAGE)


def add_routes(app: FastAPI, service: Service) -> None:
    """Add the routes that make a contrast's vector, measure norms and choose among options."""
    # These hold a thread while the engine works, so they take turns.
    one_at_a_time = anyio.CapacityLimiter(1)

    @cache
    def measure_norms() -> list[float]:
        layers = range(service.card.n_layers)
        template = service.template_arguments(None)
        return list(residual_norms(service.engine, template, layers).values())

    @app.post("/v1/vectors/contrast")
    async def contrast(body: ContrastRequest) -> Json:
        return await anyio.to_thread.run_sync(_contrast, service, body, limiter=one_at_a_time)

    @app.get("/v1/norms")
    async def norms() -> Json:
        return {"norms": await anyio.to_thread.run_sync(measure_norms, limiter=one_at_a_time)}

    @app.post("/v1/options")
    async def options(body: OptionsRequest) -> Json:
        chosen = await anyio.to_thread.run_sync(likeliest, service, body, limiter=one_at_a_time)
        return {"arms": [r._asdict() | {"text": service.card.decode(r.tokens)} for r in chosen]}


def _check_work(characters: int, param: str) -> None:
    if characters > MAX_READ:
        message = f"the model would read {characters:,} characters, and the limit is {MAX_READ:,}"
        raise ApiError(400, message, param)


def _contrast(service: Service, body: ContrastRequest) -> Json:
    texts = body.positive + body.negative
    _check_work(sum(len(body.prompt or "") + len(text) for text in texts), "positive")
    keys: dict[str, Any] = body.model_dump(include={"positive", "negative", "prompt"})
    keys["chat_template"] = service.template_arguments(body.chat_template_kwargs)
    try:
        vector = extract(service, layer=body.layer, **keys)
    except UserError as error:
        raise UserError(str(error).replace("contrasts.pairs", "this contrast")) from None
    assert isinstance(vector, Vector)
    return transport.to_json(vector)


def likeliest(service: Service, body: OptionsRequest) -> list[Reply]:
    """For each strength, the prefill and the likeliest option. A recorded one wins a tie."""
    _check_work(len(body.strengths) * len(body.prefill + "".join(body.options)), "options")
    service.prompt(body)  # it names a fault in the messages or the template's arguments
    messages = [{"role": each.role, "content": each.content} for each in body.messages]
    asked = Asked(messages, body.prefill, tuple(body.options), 0, ())
    encoded = encode(service.card, asked, service.template_arguments(body.chat_template_kwargs))
    replies, given, vectors = encoded.replies, encoded.given, service.vectors(body.steering)
    arms = [edits_of(vectors, strength) for strength in body.strengths]
    question = Question(encoded.prompt, replies[0][:given], [r[given:] for r in replies], arms)
    [logprobs] = arm_logprobs(service.engine, [question])
    found = measures(logprobs.astype(float), 0.0, asked, encoded)
    if found["best"].max() == len(replies):
        raise overflow()
    places = {service.card.decode(reply).strip(): n for n, reply in enumerate(replies)}
    chosen = []
    for scores, record in zip_longest(found["logprobs"].reshape(len(arms), -1), body.recorded):
        if isinstance(record, list):
            service.check_ids(record, "recorded")
            record = service.card.decode(record)
        place = None if record is None else places.get(record.strip())
        if place is not None and scores.max() - scores[place] <= tolerance(service, body):
            chosen.append(Reply(replies[place], "stop", int(place != scores.argmax())))
        else:
            chosen.append(Reply(replies[scores.argmax()], "stop"))
    return chosen
