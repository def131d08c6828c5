"""What stands before every route: the key, the size of the body, and the watch for a client that leaves."""

import json
from secrets import compare_digest

import anyio
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from constrain.server.metrics import Metrics
from constrain.server.options import ServerOptions
from constrain.server.protocol import Refusal
from constrain.server.responses import as_refusal, error_body

_CLIENT_LEFT = 499
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


def json_response(body: object, status: int = 200) -> Response:
    # In ASCII, half of a surrogate pair that a client has sent can still be quoted to it.
    return Response(json.dumps(body), status, _HEADERS.get(status), "application/json")


def error_response(error: Exception) -> Response:
    refusal = as_refusal(error)
    return json_response(error_body(refusal), refusal.status)


class Guard:
    def __init__(self, app: ASGIApp, options: ServerOptions, metrics: Metrics) -> None:
        self._app, self._options, self._metrics = app, options, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        begun = status = _CLIENT_LEFT

        async def watched(message: Message) -> None:
            nonlocal begun, status
            begun = message.get("status", begun)
            if message["type"] == "http.response.body" and not message.get("more_body"):
                status = begun
            await send(message)

        request = Request(scope, receive)
        try:
            self._check_key(request)
            body = await self._read(request)
        except Refusal as refusal:
            await error_response(refusal)(scope, receive, watched)
        except ClientDisconnect:
            pass
        else:
            await self._until_disconnect(scope, body, receive, watched)
        if request.method == "POST":
            self._metrics.requests.labels(status).inc()

    def _check_key(self, request: Request) -> None:
        key = self._options.api_key
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        if key is None or request.scope["path"] == "/health":
            return
        if not (scheme.lower() == "bearer" and compare_digest(given.encode(), key.encode())):
            raise Refusal(401, "the API key is missing or wrong", code="invalid_api_key")

    async def _read(self, request: Request) -> bytes:
        limit, body = self._options.max_body, bytearray()
        refusal = Refusal(413, f"the body is larger than {limit:,} bytes", code="request_too_large")
        if int(request.headers.get("content-length", 0)) > limit:
            raise refusal
        async for piece in request.stream():
            body += piece
            if len(body) > limit:
                raise refusal
        return bytes(body)

    async def _until_disconnect(self, scope: Scope, body: bytes, receive: Receive, send: Send) -> None:
        """Run the route, and cancel it when the client has left, even if it has nothing to send yet."""
        unread: list[Message] = [{"type": "http.request", "body": body}]

        async def replayed() -> Message:
            if not unread:
                await anyio.sleep_forever()
            return unread.pop()

        async def cancel_on_disconnect() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            group.cancel_scope.cancel()

        async with anyio.create_task_group() as group:
            group.start_soon(cancel_on_disconnect)
            await self._app(scope, replayed, send)
            group.cancel_scope.cancel()
