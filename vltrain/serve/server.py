"""Load a model and serve it until told to stop."""

import logging
import socket
from contextlib import closing, suppress
from pathlib import Path

import uvicorn

from vltrain.engine.options import EngineOptions
from vltrain.engine.service import Service
from vltrain.errors import UserError
from vltrain.serve.app import create_app

logger = logging.getLogger(__name__)


def serve(
    model: str, options: EngineOptions, host: str, port: int, served_name: str | None, api_key: str | None
) -> None:
    if api_key == "":
        raise UserError("the API key is empty. Give one, or leave out --api-key.")
    name = served_name or model
    aliases = frozenset() if served_name else frozenset([Path(model).name])
    # Bound first, so that a taken port is reported before a long load. It refuses connections until the model is ready.
    with closing(_bind(host, port)) as listener, closing(Service(model, options)) as service:
        config = uvicorn.Config(create_app(service, name, aliases, api_key), log_level="warning")
        listener.listen(config.backlog)
        logger.info(
            "Serving '%s' at http://%s:%d/v1", name, f"[{host}]" if ":" in host else host, listener.getsockname()[1]
        )
        with suppress(KeyboardInterrupt):
            uvicorn.Server(config).run([listener])


def _bind(host: str, port: int) -> socket.socket:
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host, port))
    except (OSError, OverflowError) as error:
        listener.close()
        raise UserError(f"can't listen on {host}:{port} ({error}). Choose another --host or --port.") from None
    return listener
