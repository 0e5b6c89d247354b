"""The routes."""

import asyncio
import json
import secrets
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from vltrain.engine.service import EngineStopped, Service
from vltrain.errors import UserError
from vltrain.serve.chat import Completion
from vltrain.serve.pooling import classify, embeddings
from vltrain.serve.protocol import ChatRequest, error_body

MAX_BODY_BYTES = 128 << 20
_CLIENT_GONE = 499


def create_app(service: Service, model_name: str, aliases: frozenset[str], api_key: str | None) -> FastAPI:
    """A request may call the model by its name or by any of `aliases`."""
    app = FastAPI(title="vltrain", docs_url=None, redoc_url=None, openapi_url=None)
    preparing = ThreadPoolExecutor(4, thread_name_prefix="vltrain-inputs")
    pooling = ThreadPoolExecutor(4, thread_name_prefix="vltrain-pooling")
    started = int(time.time())

    async def check_key(request: Request) -> None:
        sent = request.headers.get("authorization", "")
        if api_key is not None and not secrets.compare_digest(sent.encode(), f"Bearer {api_key}".encode()):
            raise HTTPException(401, "the API key is missing or wrong. Send it as 'Authorization: Bearer KEY'.")

    guarded = APIRouter(dependencies=[Depends(check_key)])

    @app.get("/health")
    async def health() -> Response:
        if not service.healthy:
            raise EngineStopped("the engine has stopped")
        return Response()

    @guarded.get("/v1/models")
    async def models() -> dict[str, Any]:
        entry = {"id": model_name, "object": "model", "created": started, "owned_by": "vltrain"}
        return {"object": "list", "data": [{**entry, "max_model_len": service.core.max_length}]}

    def refuse_other_model(name: Any) -> Response | None:
        if name in (None, model_name, *aliases):
            return None
        message = f"the model '{name}' is not served here. Ask for '{model_name}'."
        return JSONResponse(error_body(message, 404, "model_not_found"), 404)

    async def pooled(route: Callable[[Service, Any, str], dict[str, Any]], request: Request) -> Response:
        body = await _json_body(request)
        # These threads wait for the engine, so they are not the ones that prepare chats.
        return refuse_other_model(body.get("model") if isinstance(body, dict) else None) or JSONResponse(
            await asyncio.get_running_loop().run_in_executor(pooling, route, service, body, model_name)
        )

    @guarded.post("/classify")
    async def classify_inputs(request: Request) -> Response:
        return await pooled(classify, request)

    @guarded.post("/v1/embeddings")
    async def embed_inputs(request: Request) -> Response:
        return await pooled(embeddings, request)

    @guarded.post("/v1/chat/completions")
    async def chat_completions(request: Request) -> Response:
        chat = ChatRequest.parse(await _json_body(request))
        if refusal := refuse_other_model(chat.model):
            return refusal
        completion = Completion(service, chat, model_name)
        await asyncio.get_running_loop().run_in_executor(preparing, completion.prepare)
        return _EventStream(completion) if chat.stream else await _whole_unless_abandoned(completion, request)

    async def explain(request: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            return JSONResponse(error_body(error.detail, error.status_code), error.status_code, error.headers)
        status = (
            503 if isinstance(error, EngineStopped) else _CLIENT_GONE if isinstance(error, ClientDisconnect) else 400
        )
        return JSONResponse(error_body(str(error), status), status)

    app.include_router(guarded)
    for kind in (HTTPException, UserError, EngineStopped, ClientDisconnect):
        app.add_exception_handler(kind, explain)
    return app


async def _json_body(request: Request) -> Any:
    too_large = HTTPException(413, f"the body is over {MAX_BODY_BYTES >> 20} MB. Send fewer or smaller media.")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_BODY_BYTES:
            raise too_large
    try:
        return json.loads(body)
    except (ValueError, RecursionError) as error:
        raise UserError(f"the body is not valid JSON ({error}).") from None


async def _whole_unless_abandoned(completion: Completion, request: Request) -> Response:
    # With the body read, the only message left to receive is the disconnect.
    whole, disconnect = asyncio.ensure_future(completion.whole()), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([whole, disconnect], return_when=asyncio.FIRST_COMPLETED)
        return JSONResponse(whole.result()) if whole.done() else Response(status_code=_CLIENT_GONE)
    finally:
        whole.cancel()
        disconnect.cancel()
        completion.cancel()


class _EventStream(StreamingResponse):
    """Frees its requests however the response ends."""

    def __init__(self, completion: Completion) -> None:
        super().__init__(completion.events(), media_type="text/event-stream")
        self._completion = completion

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await super().__call__(scope, receive, send)
        finally:
            self._completion.cancel()
