"""The routes, and the process that serves them."""

import asyncio
import gc
import json
import signal
import socket
import sys
import time
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack
from hashlib import blake2b
from importlib.metadata import version
from typing import Annotated, Any

import uvicorn
from fastapi import Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from constrain.backends.base import Backend
from constrain.server.guard import Guard, error_response, json_response
from constrain.server.metrics import Metrics
from constrain.server.options import ServerOptions
from constrain.server.protocol import ChatRequest, CompletionRequest, Refusal
from constrain.server.responses import ChatCompletion, Completion, as_refusal, error_body
from constrain.server.rows import Delta
from constrain.server.service import Service

_KEEP_ALIVE_SECONDS = 75
"""Longer than clients keep an idle connection, so that none sends into one that is being closed."""


async def _exit_stack() -> AsyncIterator[ExitStack]:
    """It closes once the response has been sent, or the client has left."""
    with ExitStack() as stack:
        yield stack


_Cleanup = Annotated[ExitStack, Depends(_exit_stack)]


class Routes:
    def __init__(self, backend: Backend, options: ServerOptions, service: Service, metrics: Metrics) -> None:
        self._name, self._service, self._metrics = options.name, service, metrics
        described = repr((version("constrain-lm"), backend.identity, backend.exact, options.heal))
        self._fingerprint = f"fp_{blake2b(described.encode(), digest_size=8).hexdigest()}"
        self._model = {
            "id": options.name,
            "object": "model",
            "created": int(time.time()),
            "owned_by": "constrain",
            "max_model_len": service.context_size,
            "precision": backend.identity.precision,
            "exact": backend.exact,
        }

    async def health(self) -> Response:
        if not self._service.engine.is_alive:
            return error_response(Refusal(503, "the engine has stopped"))
        return json_response({"status": "ok"})

    async def metrics(self) -> Response:
        return Response(generate_latest(self._metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def models(self) -> Response:
        return json_response({"object": "list", "data": [self._model]})

    async def model(self, name: str) -> Response:
        if name != self._name:
            return error_response(Refusal(404, f"the model here is {self._name!r}", code="model_not_found"))
        return json_response(self._model)

    async def chat(self, request: ChatRequest, cleanup: _Cleanup) -> Response:
        return await self._answer(request, cleanup, ChatCompletion)

    async def completions(self, request: CompletionRequest, cleanup: _Cleanup) -> Response:
        return await self._answer(request, cleanup, Completion)

    async def _answer(
        self, request: ChatRequest | CompletionRequest, cleanup: ExitStack, kind: type[Completion]
    ) -> Response:
        started = time.perf_counter()

        def count() -> None:
            self._metrics.seconds.observe(time.perf_counter() - started)
            self._metrics.tokens.labels("prompt").inc(completion.prompt_tokens)
            self._metrics.tokens.labels("completion").inc(completion.completion_tokens)

        try:
            contexts, deltas = await self._service.start(request, cleanup)
            completion = kind(self._name, self._fingerprint, contexts)
            if request.stream:
                events = _events(completion, deltas, request.stream_options.include_usage, count)
                headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
                return StreamingResponse(events, headers=headers, media_type="text/event-stream")
            body = completion.whole([delta async for delta in deltas])
        except Exception as error:  # One request can fail in any way, and its client must be told.
            return error_response(error)
        count()
        return json_response(body)


async def _events(
    completion: Completion, deltas: AsyncIterator[Delta], with_usage: bool, on_end: Callable[[], None]
) -> AsyncIterator[str]:
    try:
        async for delta in deltas:
            yield _event(completion.chunk(delta))
    except Exception as error:  # The status has been sent, so clients look for an error among the events.
        yield _event(error_body(as_refusal(error)))
        return
    on_end()
    if with_usage:
        yield _event(completion.usage_chunk())
    yield "data: [DONE]\n\n"


def _event(data: object) -> str:
    return f"data: {json.dumps(data)}\n\n"


async def _on_invalid_body(request: Request, error: RequestValidationError) -> Response:
    problem = error.errors()[0]
    # The first part is "body". pydantic adds the names of types to a place inside a union.
    place = ".".join(str(part) for part in problem["loc"][1:] if "[" not in str(part))[:100]
    message = problem["msg"].removeprefix("Value error, ")
    if problem["type"] == "extra_forbidden":
        message = "this parameter is not supported"
    elif problem["type"] == "json_invalid" or not isinstance(error.body, dict):
        place, message = "", "the body must be a JSON object, sent as application/json"
    return error_response(Refusal(400, f"{place}: {message}" if place else message, param=place or None))


async def _on_http_error(request: Request, error: HTTPException) -> Response:
    return error_response(Refusal(error.status_code, error.detail))


def _app(backend: Backend, options: ServerOptions, service: Service) -> Guard:
    metrics = Metrics(backend, service.engine)
    routes = Routes(backend, options, service, metrics)
    handlers: dict[Any, Any] = {RequestValidationError: _on_invalid_body, HTTPException: _on_http_error}
    app = FastAPI(openapi_url=None, exception_handlers=handlers)
    app.get("/health")(routes.health)
    app.get("/metrics")(routes.metrics)
    app.get("/v1/models")(routes.models)
    app.get("/v1/models/{name:path}")(routes.model)
    app.post("/v1/chat/completions")(routes.chat)
    app.post("/v1/completions")(routes.completions)
    return Guard(app, options, metrics)


async def _serve(backend: Backend, listener: socket.socket, options: ServerOptions) -> None:
    service = Service(backend, options)
    config = uvicorn.Config(
        _app(backend, options, service),
        lifespan="off",
        ws="none",
        log_level="warning",
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=options.drain_seconds,
    )
    server = uvicorn.Server(config)
    # uvicorn raises the signal again after draining, and the default action would then spoil the status.
    signal.signal(signal.SIGTERM, server.handle_exit)
    host, port = listener.getsockname()[:2]
    print(f"Serving {options.name} at http://{f'[{host}]' if ':' in host else host}:{port}/v1", flush=True)
    try:
        await server.serve([listener])
    finally:
        service.engine.stop()


def serve(backend: Backend, listener: socket.socket, options: ServerOptions) -> None:
    """Answer on `listener` until SIGTERM or Ctrl-C, and then finish the open requests."""
    # A full collection would walk all of torch and transformers while every row waits.
    gc.freeze()
    # The engine gives up the GIL for each mask, and should get it back soon from a thread that is compiling.
    sys.setswitchinterval(0.001)
    asyncio.run(_serve(backend, listener, options))
