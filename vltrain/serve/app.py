"""The route table, and what every request passes through."""

import asyncio
import secrets
from collections.abc import Awaitable, Callable
from importlib.resources import files
from typing import Any

from fastapi import FastAPI, Request, Response
from pydantic.json_schema import models_json_schema
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import StreamingResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from vltrain import __version__
from vltrain.engine.loop import EngineStopped
from vltrain.errors import UserError
from vltrain.inputs.bounded_json import parse_json
from vltrain.serve import bodies
from vltrain.serve.gate import Ticket
from vltrain.serve.routes import generating, operating, pooling, tokens
from vltrain.serve.site import Site
from vltrain.serve.wire import Json, error_response, read_body

Handler = Callable[[Site, Ticket, Any], Awaitable[Response]]

OPEN_PATHS = ("/", "/health")
_PARSED_ON_THE_LOOP = 1 << 14  # bytes


async def _page(site: Site) -> Response:
    """A chat page."""
    nonce = secrets.token_urlsafe()
    policy = (
        f"default-src 'none'; script-src 'nonce-{nonce}'; style-src 'nonce-{nonce}'; img-src data:; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    )
    text = files(__package__).joinpath("page.html").read_text("utf-8").replace("{nonce}", nonce)
    return Response(text, headers={"Content-Security-Policy": policy}, media_type="text/html")


_WITHOUT_BODY: dict[str, tuple[str, Callable[[Site], Awaitable[Response]]]] = {
    "/": ("GET", _page),
    "/health": ("GET", operating.health),
    "/metrics": ("GET", operating.metrics),
    "/v1/models": ("GET", operating.models),
    "/tokenizer_info": ("GET", tokens.tokenizer_info),
    "/start_expert_distribution_record": ("POST", operating.start_recording),
    "/stop_expert_distribution_record": ("POST", operating.stop_recording),
    "/dump_expert_distribution_record": ("POST", operating.dump_recording),
}
_QUEUED: dict[str, tuple[type[bodies.Body], Handler]] = {
    "/v1/chat/completions": (bodies.ChatBody, generating.chat),
    "/v1/completions": (bodies.CompletionBody, generating.complete),
    "/v1/embeddings": (bodies.EmbeddingsBody, pooling.embed),
    "/classify": (bodies.ClassifyBody, pooling.classify),
    "/tokenize": (bodies.TokenizeBody, tokens.tokenize),
    "/detokenize": (bodies.DetokenizeBody, tokens.detokenize),
}
_UPDATES: dict[str, tuple[type[bodies.Body], Handler]] = {
    "/v1/load_lora_adapter": (bodies.LoadAdapterBody, operating.load_adapter),
    "/v1/unload_lora_adapter": (bodies.UnloadAdapterBody, operating.unload_adapter),
    "/update_weights_from_disk": (bodies.WeightsBody, operating.update_weights),
}


def create_app(site: Site) -> FastAPI:
    app = FastAPI(title="vltrain", version=__version__, docs_url=None, redoc_url=None, redirect_slashes=False)

    def plain(handler: Callable[[Site], Awaitable[Response]]) -> Callable[[], Awaitable[Response]]:
        async def endpoint() -> Response:
            return await handler(site)

        return endpoint

    def with_body(path: str, kind: type[bodies.Body], handler: Handler) -> Callable[[Request], Awaitable[Response]]:
        async def endpoint(request: Request) -> Response:
            operating.check_updates_are_on(site) if path in _UPDATES else site.gate.check("answers")
            site.service.loop.check()
            return _Exchange(site, request, kind, handler)

        return endpoint

    for path, (method, function) in _WITHOUT_BODY.items():
        app.add_api_route(path, plain(function), methods=[method], name=function.__name__, description=function.__doc__)
    app.add_api_route("/health", plain(operating.health), methods=["HEAD"], include_in_schema=False)

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        """One entry of /v1/models."""
        return Json(operating.model_entry(site, *site.model(name)))

    for path, (kind, handler) in (_QUEUED | _UPDATES).items():
        content = {"application/json": {"schema": {"$ref": f"#/components/schemas/{kind.__name__}"}}}
        app.add_api_route(
            path,
            with_body(path, kind, handler),
            methods=["POST"],
            name=handler.__name__,
            description=handler.__doc__,
            openapi_extra={"requestBody": {"required": True, "content": content}},
        )
    kinds: Any = [(kind, "validation") for kind, _ in (_QUEUED | _UPDATES).values()]
    app.openapi()["components"] = {
        "schemas": models_json_schema(kinds, ref_template="#/components/schemas/{model}")[1]["$defs"]
    }

    async def explain(request: Request, error: Exception) -> Response:
        return error_response(error)

    for fault in (HTTPException, UserError, EngineStopped, ClientDisconnect, Exception):
        app.add_exception_handler(fault, explain)
    if site.settings.api_key is not None:
        app.add_middleware(_KeyCheck, key=site.settings.api_key)
    return app


class _KeyCheck:
    """Stands before the routing, so that no route can be added without it."""

    def __init__(self, app: ASGIApp, key: str) -> None:
        self._app, self._key = app, key.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] != "lifespan" and scope["path"] not in OPEN_PATHS:
            scheme, _, sent = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
            if scheme.lower() != b"bearer" or not secrets.compare_digest(sent, self._key):
                message = "the API key is missing or wrong. Send it as 'Authorization: Bearer KEY'."
                app = error_response(HTTPException(401, message, {"WWW-Authenticate": "Bearer"}))
        await app(scope, receive, send)


class _Exchange(Response):
    """Reads, answers and sends in one scope, so that a disconnect at any point frees all that the request holds."""

    def __init__(self, site: Site, request: Request, kind: type[bodies.Body], handler: Handler) -> None:
        super().__init__()
        self._site, self._request, self._kind, self._handler = site, request, kind, handler

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._site.gate.ticket() as ticket:
            body = await self._read(ticket)
            # With the body read, the only message left to receive is the disconnect.
            answer, gone = (
                asyncio.create_task(self._answer(ticket, body, scope, send)),
                asyncio.ensure_future(receive()),
            )
            try:
                await asyncio.wait([answer, gone], return_when=asyncio.FIRST_COMPLETED)
            finally:
                gone.cancel()
                answer.cancel()
                await asyncio.wait([answer])
            if not answer.cancelled():
                answer.result()

    async def _read(self, ticket: Ticket) -> bodies.Body:
        site, kind = self._site, self._kind
        content = await read_body(self._request, site.settings.max_body_bytes, lambda more: ticket.take("bytes", more))
        if len(content) <= _PARSED_ON_THE_LOOP:
            return kind.read(parse_json(content, "the body"))
        return await site.off_loop("parsing", lambda: kind.read(parse_json(content, "the body")))

    async def _answer(self, ticket: Ticket, body: bodies.Body, scope: Scope, send: Send) -> None:
        response = await self._handler(self._site, ticket, body)
        if isinstance(response, StreamingResponse):
            await response.stream_response(send)
        else:
            await response(scope, self._request.receive, send)
