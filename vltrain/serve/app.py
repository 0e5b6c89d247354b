"""The route table."""

from collections.abc import Awaitable, Callable
from typing import Any

from fastapi import FastAPI, Request, Response
from pydantic.json_schema import models_json_schema
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect

from vltrain import __version__
from vltrain.engine.loop import EngineStopped
from vltrain.errors import UserError
from vltrain.serve import bodies
from vltrain.serve.json_io import Json, error_response
from vltrain.serve.origins import OriginCheck
from vltrain.serve.request_scope import Handler, KeyCheck, RequestScope
from vltrain.serve.routes import generating, operating, page, pooling, tokens
from vltrain.serve.state import ServerState

_WITHOUT_BODY: dict[str, tuple[str, Callable[[ServerState], Awaitable[Response]]]] = {
    "/": ("GET", page.chat_page),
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


def create_app(state: ServerState) -> FastAPI:
    app = FastAPI(title="vltrain", version=__version__, docs_url=None, redoc_url=None)

    def plain(handler: Callable[[ServerState], Awaitable[Response]]) -> Callable[[], Awaitable[Response]]:
        async def endpoint() -> Response:
            return await handler(state)

        return endpoint

    def with_body(path: str, kind: type[bodies.Body], handler: Handler) -> Callable[[Request], Awaitable[Response]]:
        async def endpoint(request: Request) -> Response:
            if path in _UPDATES:
                operating.check_updates_are_on(state)
            else:
                state.admission.check("answers")  # before the body is read
            state.service.loop.check()
            return RequestScope(state, request, kind, handler)

        return endpoint

    for path, (method, function) in _WITHOUT_BODY.items():
        app.add_api_route(path, plain(function), methods=[method], name=function.__name__, description=function.__doc__)
    app.add_api_route("/health", plain(operating.health), methods=["HEAD"], include_in_schema=False)

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        """One entry of /v1/models."""
        return Json(operating.model_entry(state, *state.model(name)))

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
    # The last one comes first. A browser's preflight carries no key.
    if state.settings.api_key is not None:
        app.add_middleware(KeyCheck, key=state.settings.api_key)
    if origins := state.settings.allowed_origins:
        app.add_middleware(
            CORSMiddleware, origins, allow_methods=["*"], allow_headers=["*"], expose_headers=["Retry-After"]
        )
    app.add_middleware(OriginCheck, origins, state.settings.loopback_name)
    return app
