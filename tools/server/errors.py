"""Errors in the formats of OpenAI and Anthropic."""

import json
import sys
import traceback
from typing import Any

from fastapi.responses import Response
from starlette.datastructures import Headers
from starlette.types import Scope

from ...custom_ops.errors import InputError
from ...runtime.model_format.directory import ContextError

CONTEXT_ERROR_CODE = "context_length_exceeded"
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "1"}}
_ANTHROPIC_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


class ApiError(Exception):
    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.message, self.code, self.param = status, message, code, param

    def to_openai(self) -> dict[str, Any]:
        error_type = "server_error" if self.status >= 500 else "invalid_request_error"
        return {
            "error": {"message": self.message, "type": error_type, "param": self.param, "code": self.code}
        }

    def to_anthropic(self) -> dict[str, Any]:
        error_type = _ANTHROPIC_ERROR_TYPES.get(self.status, "invalid_request_error")
        # This API has no error codes, so clients match this text to decide when to compact a conversation.
        prefix = "prompt is too long: " if self.code == CONTEXT_ERROR_CODE else ""
        return {"type": "error", "error": {"type": error_type, "message": prefix + self.message}}

    def to_response(self, scope: Scope) -> Response:
        """In the format of the API that the request in `scope` uses."""
        is_anthropic = scope["path"].startswith("/v1/messages") or "anthropic-version" in Headers(scope=scope)
        return create_json_response(self.to_anthropic() if is_anthropic else self.to_openai(), self.status)


def to_api_error(error: BaseException) -> ApiError:
    """An unexpected exception is logged without its message, which may quote a prompt."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, InputError):
        return ApiError(400, str(error), CONTEXT_ERROR_CODE if isinstance(error, ContextError) else None)
    name, frames = type(error).__name__, "".join(traceback.format_tb(error.__traceback__))
    print(f"qmoe: a request failed with {name}:\n{frames}", file=sys.stderr, flush=True)
    return ApiError(500, f"The server failed on this request ({name}). Its log has the traceback.")


def create_json_response(body: Any, status: int = 200) -> Response:
    return Response(json.dumps(body), status, _HEADERS.get(status), "application/json")
