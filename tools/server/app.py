"""The server's routes."""

import asyncio
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime

from fastapi import FastAPI, Request
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from .access import HEALTH_PATH, AccessMiddleware, AccessPolicy
from .apis.base import RequestBody
from .apis.chat_completions import ChatBody
from .apis.completions import CompletionBody
from .apis.embeddings import EmbeddingBody
from .apis.messages import CountTokensBody, MessagesBody
from .apis.responses import ResponsesBody
from .apis.tokenize import DetokenizeBody, TokenizeBody, get_tokenizer_info
from .errors import ApiError, create_json_response, to_api_error
from .service import Service
from .transport import ChunkQueue, TaskResponse

MAX_BODY_BYTES = 8 << 20  # about two million tokens
BODY_TIMEOUT_SECONDS = 60
POST_ROUTES: dict[str, type[RequestBody]] = {
    "/v1/chat/completions": ChatBody,
    "/v1/completions": CompletionBody,
    "/v1/responses": ResponsesBody,
    "/v1/messages": MessagesBody,
    "/v1/messages/count_tokens": CountTokensBody,
    "/v1/embeddings": EmbeddingBody,
    "/tokenize": TokenizeBody,
    "/detokenize": DetokenizeBody,
}


def create_app(service: Service, policy: AccessPolicy) -> FastAPI:
    # FastAPI's documentation pages would load scripts from other hosts.
    app = FastAPI(openapi_url=None)
    for error_type in (ApiError, HTTPException, 500):
        app.add_exception_handler(error_type, _handle_error)
    app.add_middleware(AccessMiddleware, policy=policy)
    if policy.origins:
        app.add_middleware(
            CORSMiddleware, allow_origins=policy.origins, allow_methods=["GET", "POST"], allow_headers=["*"]
        )
    for path, body_type in POST_ROUTES.items():
        app.post(path)(_create_endpoint(service, path, body_type))

    now, context_length = datetime.now(UTC), service.model.directory.context_length
    model_info = {"id": service.name, "object": "model", "created": int(now.timestamp()), "owned_by": "qmoe"}
    model_info |= {"max_model_len": context_length}  # vLLM's field. Anthropic's follow.
    model_info |= {"type": "model", "display_name": service.name, "created_at": now.isoformat()}
    model_info |= {"lifecycle": "active", "max_input_tokens": context_length}

    @app.get("/v1/models")
    async def list_models() -> Response:
        return create_json_response({"object": "list", "data": [model_info], "has_more": False})

    @app.get("/v1/models/{name:path}")
    async def get_model(name: str) -> Response:
        if name != service.name:
            raise ApiError(404, f"This server's only model is {service.name}.", "model_not_found", "model")
        return create_json_response(model_info)

    @app.get("/tokenizer_info")
    async def describe_tokenizer() -> Response:
        return create_json_response(get_tokenizer_info(service.model.tokenizer))

    @app.get("/metrics")
    async def get_metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    @app.api_route(HEALTH_PATH, methods=["GET", "HEAD"])
    async def get_health() -> Response:
        return create_json_response({"status": "ok", "answers": service.sequence_count})

    return app


def _create_endpoint(
    service: Service, path: str, body_type: type[RequestBody]
) -> Callable[[Request], Awaitable[Response]]:
    async def respond(data: bytes, api_key: str, queue: ChunkQueue) -> bytes:
        body = await service.run_blocking(body_type.parse_json, data)
        return await body.respond(service, api_key, queue)

    async def handle_request(request: Request) -> Response:
        data = await _read_body(request)
        return TaskResponse(lambda queue: service.start_task(path, respond(data, request.auth, queue)))

    return handle_request


async def _read_body(request: Request) -> bytes:
    _check_size(int(request.headers.get("content-length", 0)))
    data = bytearray()
    try:
        async with asyncio.timeout(BODY_TIMEOUT_SECONDS):
            async for chunk in request.stream():
                data += chunk
                _check_size(len(data))
    except (TimeoutError, ClientDisconnect) as error:
        raise ApiError(408, f"The body did not arrive within {BODY_TIMEOUT_SECONDS} seconds.") from error
    return bytes(data)


def _check_size(byte_count: int) -> None:
    if byte_count > MAX_BODY_BYTES:
        raise ApiError(413, f"The body is larger than {MAX_BODY_BYTES >> 20} MB. Send less.")


async def _handle_error(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(error.status_code, f"This server has no {request.method} {request.scope['path']}.")
    return to_api_error(error).to_response(request.scope)
