"""Load a model and serve it until told to stop."""

import logging
import signal
import socket
from contextlib import closing
from dataclasses import replace
from typing import Any

import uvicorn

from vltrain.engine.options import EngineOptions
from vltrain.engine.service import Service
from vltrain.errors import UserError
from vltrain.serve.app import create_app
from vltrain.serve.origins import is_loopback
from vltrain.serve.state import ServerState, Settings

logger = logging.getLogger(__name__)

_SECONDS_KEPT_ALIVE = 75  # longer than a load balancer's or a client's, so that they close first


def serve(model: str, options: EngineOptions, settings: Settings, host: str, port: int, seconds_to_drain: int) -> None:
    """On SIGTERM or Ctrl-C it takes no new connection, finishes the requests under way, and returns."""
    for name in options.lora_modules:
        settings.check_adapter_name(name)
    # Bound first, so that a taken port is reported before a long load. It refuses connections until the model is ready.
    with closing(_bind(host, port)) as listener, closing(Service(model, options)) as service:
        settings = replace(settings, loopback_name=host if is_loopback(listener.getsockname()[0]) else None)
        server = http_server(ServerState(service, settings), seconds_to_drain)
        for number in (signal.SIGINT, signal.SIGTERM):  # uvicorn passes the signal on here once it has drained
            signal.signal(number, server.handle_exit)
        listener.listen(server.config.backlog)
        address = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
        logger.info("Serving '%s' at %s/v1 (chat page: %s/)", settings.names[0], address, address)
        server.run([listener])


def http_server(state: ServerState, seconds_to_drain: int) -> uvicorn.Server:
    limits: dict[str, Any] = {"timeout_keep_alive": _SECONDS_KEPT_ALIVE, "timeout_graceful_shutdown": seconds_to_drain}
    return uvicorn.Server(uvicorn.Config(create_app(state), log_level="warning", ws="none", **limits))


def _bind(host: str, port: int) -> socket.socket:
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host, port))
    except (OSError, OverflowError) as error:
        listener.close()
        raise UserError(f"can't listen on {host}:{port} ({error}). Choose another --host or --port.") from None
    return listener
