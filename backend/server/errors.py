"""Errors as OpenAI's API reports them."""

import logging
from concurrent.futures import CancelledError
from typing import Any

from starlette.responses import JSONResponse

from reasonscope.errors import UserError

log = logging.getLogger(__name__)


class ApiError(Exception):
    """An error in OpenAI's shape. `param` names the field at fault."""

    def __init__(self, status: int, message: str, param: str | None = None) -> None:
        super().__init__(f"{param}: {message}" if param else message)
        self.status, self.param = status, param

    def body(self) -> dict[str, Any]:
        """The error as OpenAI's JSON."""
        kinds = {401: "authentication_error", 429: "rate_limit_error"}
        kind = kinds.get(self.status, "invalid_request_error")
        kind = "server_error" if self.status >= 500 else kind
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": None}}

    def response(self) -> JSONResponse:
        """The whole HTTP response, with any header that its status calls for."""
        wait = {"Retry-After": "1"}
        headers = {408: {"Connection": "close"}, 429: wait, 503: wait}
        return JSONResponse(self.body(), self.status, headers.get(self.status))


def as_api_error(error: BaseException) -> ApiError:
    """What a client is told of any error. One that is not the client's fault is logged."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, UserError):
        return ApiError(400, str(error))
    if isinstance(error, CancelledError):
        return ApiError(503, "The backend is shutting down.")
    log.error("A request failed", exc_info=error)
    return ApiError(500, f"The backend failed with {type(error).__name__}; its log has the cause.")


def overflow() -> ApiError:
    """The error for numbers that are no longer finite, as strong steering can cause in float16."""
    return ApiError(400, "it overflows the model's precision: lower the strength", "steering")
