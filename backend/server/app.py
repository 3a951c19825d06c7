"""The routes, and every error in OpenAI's shape."""

import json
from pathlib import Path

import anyio.to_thread
from fastapi import FastAPI, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from reasonscope.backend.engine import Engine
from reasonscope.backend.sae import catalogue
from reasonscope.backend.server import Extension, chat, completions, live, models, projections
from reasonscope.backend.server.choices import respond
from reasonscope.backend.server.errors import ApiError, as_api_error
from reasonscope.backend.server.library import Library
from reasonscope.backend.server.protocol import (
    MAX_ARMS,
    NEUTRAL,
    ArmsRequest,
    ChatRequest,
    CompletionRequest,
    FeatureRequest,
    InspectRequest,
    Json,
    NameRequest,
    ProjectionRequest,
)
from reasonscope.backend.server.service import Service
from reasonscope.backend.server.steered_rows import ScaledVector, edits_of
from reasonscope.errors import UserError
from reasonscope.vectors import OFFERED, transport


def make_app(engine: Engine, run: Path | None, extend: Extension | None = None) -> FastAPI:
    """Warm the engine up, and return the app that serves it with the vectors of `run`.

    `extend` adds further routes.
    """
    library = Library(engine, run)
    service = Service(engine, library)
    offered = [v for v in library.published().vectors.values() if v.role in OFFERED]
    engine.warm_up(edits_of([ScaledVector(vector, 0.1) for vector in offered]), MAX_ARMS)
    errors = (ApiError, UserError, RequestValidationError, HTTPException, Exception)
    app = FastAPI(
        openapi_url=None,  # FastAPI's documentation pages would load scripts from other sites
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
        exception_handlers=dict.fromkeys(errors, _error_response),
    )

    @app.get("/health")
    def health() -> Json:
        card, published = service.card, library.published()
        return {
            "status": "ok",
            "model": card.name,
            "revision": card.revision,
            "device": engine.device.type,
            "dtype": service.dtype,
            "n_layers": card.n_layers,
            "d_model": card.d_model,
            "vectors": list(published.vectors),
            "problem": published.problem,
            "busy": engine.busy,
            "tokens_run": engine.tokens_run,
        }

    @app.get("/v1/models")
    def list_models() -> Json:
        return models.listing(service)

    @app.get("/v1/models/{model:path}")
    def describe_model(model: str) -> Json:
        models.named_in(service, model)  # any name that a request could give is valid
        return models.entry(model)

    @app.post("/v1/chat/completions")
    async def complete_chat(body: ChatRequest, request: Request) -> Response:
        choices = await run_in_threadpool(chat.choices, service, body)
        return await respond(service, body, request, choices)

    @app.post("/v1/completions")
    async def complete_text(body: CompletionRequest, request: Request) -> Response:
        choices = await run_in_threadpool(completions.choices, service, body)
        return await respond(service, body, request, choices)

    @app.post("/v1/arms")
    async def arms(body: ArmsRequest, request: Request) -> Response:
        return await live.stream_arms(service, body, request)

    @app.post("/v1/shifts")
    async def shifts(body: InspectRequest, request: Request) -> Json:
        return await live.shifts(service, body, request)

    @app.post("/v1/features")
    async def features(body: InspectRequest, request: Request) -> Json:
        return await live.moved_features(service, body, request)

    @app.post("/v1/projections")
    async def project(body: ProjectionRequest, request: Request) -> Json:
        return await projections.projections(service, body, request)

    @app.post("/v1/vectors/named")
    def named_vector(body: NameRequest) -> Json:
        return transport.to_json(service.named(body.name, 1, "name").vector)

    @app.post("/v1/vectors/feature")
    async def feature_vector(body: FeatureRequest) -> Json:
        vector = await anyio.to_thread.run_sync(
            library.feature, body.sae, body.feature, limiter=service.sae_limiter
        )
        return transport.to_json(vector)

    @app.get("/v1/saes")
    def list_saes() -> Json:
        return {"neuronpedia": list(catalogue.listed(service.card.name))}

    if extend:
        extend(app, service)
    return app


async def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        hint = _hint(request.url.path) if error.status_code == 404 else ""
        return ApiError(error.status_code, error.detail + hint).response()
    if not isinstance(error, RequestValidationError):
        return as_api_error(error).response()
    first = error.errors()[0]
    if first["type"] == "json_invalid" or len(first["loc"]) == 1:
        return ApiError(400, "The body must be a JSON object, sent as application/json.").response()
    path = "".join(f"[{at}]" if isinstance(at, int) else f".{at}" for at in first["loc"][1:])
    message = first["msg"].removeprefix("Value error, ")
    if first["type"] == "extra_forbidden":
        neutral = " or ".join(map(json.dumps, NEUTRAL.get(path[1:], ())))
        openai = request.url.path.endswith("/completions")
        message = f"only {neutral} is supported" if neutral and openai else "not supported"
    return ApiError(400, message, path[1:]).response()


def _hint(path: str) -> str:
    if path.startswith("/v1/") and not path.startswith("/v1/v1/"):
        return ". This serves /v1/chat/completions, /v1/completions and /v1/models."
    return ". An OpenAI client's base URL ends in /v1."
