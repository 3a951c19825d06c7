"""The routes, and every error in OpenAI's shape."""

from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from reasonscope.backend.server import chat, live
from reasonscope.backend.server.batcher import Batcher, refusal_for
from reasonscope.backend.server.library import Library
from reasonscope.backend.server.mix import Term, edits_of
from reasonscope.backend.server.protocol import (
    MAX_ARMS,
    MAX_BODY_BYTES,
    ArmsRequest,
    ChatRequest,
    InspectRequest,
    Refusal,
)
from reasonscope.backend.server.service import Service
from reasonscope.errors import UserError


def make_app(batcher: Batcher, run: Path | None) -> FastAPI:
    """Warms the engine up, so call it before `batcher` runs."""
    library = Library(batcher.engine, run)
    service = Service(batcher, library)
    offered = [v for v in library.published().vectors.values() if not v.control_of]
    batcher.engine.warm_up(edits_of([Term(vector, 0.1) for vector in offered]), MAX_ARMS)
    app = FastAPI(
        openapi_url=None,  # its pages would load scripts from elsewhere
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
        max_body_size=MAX_BODY_BYTES,  # for a body that does not state its length
        exception_handlers=dict.fromkeys(
            (Refusal, UserError, RequestValidationError, HTTPException, Exception), _refuse
        ),
    )

    @app.get("/health")
    def health() -> dict[str, Any]:
        card, published = service.card, library.published()
        return {
            "status": "ok",
            "model": card.name,
            "revision": card.revision,
            "device": batcher.engine.device.type,
            "n_layers": card.n_layers,
            "d_model": card.d_model,
            "vectors": list(published.vectors),
            "problem": published.problem,
            "busy": batcher.engine.busy,
            "tokens_run": batcher.engine.tokens_run,
        }

    @app.get("/v1/models")
    def models() -> dict[str, Any]:
        return chat.list_models(service)

    @app.post("/v1/chat/completions")
    async def completions(body: ChatRequest, request: Request) -> Response:
        return await chat.complete(service, body, request)

    @app.post("/v1/arms")
    async def arms(body: ArmsRequest, request: Request) -> Response:
        return await live.stream_arms(service, body, request)

    @app.post("/v1/shifts")
    def shifts(body: InspectRequest, request: Request) -> dict[str, Any]:
        return live.shifts(service, body, request)

    @app.post("/v1/features")
    def features(body: InspectRequest, request: Request) -> dict[str, Any]:
        return live.moved_features(service, body, request)

    return app


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        hint = ". An OpenAI client's base URL ends in /v1." if error.status_code == 404 else ""
        return Refusal(error.status_code, error.detail + hint).response()
    if not isinstance(error, RequestValidationError):
        return refusal_for(error).response()
    first = error.errors()[0]
    if first["type"] == "json_invalid" or len(first["loc"]) == 1:
        return Refusal(400, "The body must be a JSON object, sent as application/json.").response()
    path = "".join(f"[{at}]" if isinstance(at, int) else f".{at}" for at in first["loc"][1:])
    unsupported = first["type"] == "extra_forbidden"
    message = "not supported" if unsupported else first["msg"].removeprefix("Value error, ")
    return Refusal(400, message, path[1:]).response()
