"""The routes that watch the server, or change what it serves."""

import asyncio
import time
from typing import Any

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.exceptions import HTTPException
from starlette.responses import Response

from vltrain.engine.frontend.served_model import ServedModel
from vltrain.serve.admission import Reservation
from vltrain.serve.bodies import LoadAdapterBody, UnloadAdapterBody, WeightsBody
from vltrain.serve.json_io import Json
from vltrain.serve.state import ServerState

_STARTED = int(time.time())


async def health(state: ServerState) -> Response:
    """200 only while the engine can serve."""
    state.service.loop.check()
    return Response()


async def metrics(state: ServerState) -> Response:
    """For Prometheus."""
    return Response(state.metrics.text(), media_type=CONTENT_TYPE_PLAIN_0_0_4)


async def models(state: ServerState) -> Response:
    """The model, and each adapter."""
    catalog = state.service.catalog
    served = {state.settings.names[0]: catalog.base, **catalog.adapters}
    return Json({"object": "list", "data": [model_entry(state, *each) for each in served.items()]})


def model_entry(state: ServerState, name: str, served: ServedModel) -> dict[str, Any]:
    return {
        **{"id": name, "object": "model", "created": _STARTED, "owned_by": "vltrain"},
        "root": served.adapter.path or served.pipeline.folder.name,
        "parent": state.settings.names[0] if served.adapter.number else None,
        "max_model_len": served.max_length,
    }


async def start_recording(state: ServerState) -> Response:
    """Count, from zero, how often each expert is chosen."""
    await state.off_loop("operating", state.service.recorder.start)
    return _done("Recording.")


async def stop_recording(state: ServerState) -> Response:
    """The counts stay until they are dumped."""
    await state.off_loop("operating", state.service.recorder.stop)
    return _done("Stopped.")


async def dump_recording(state: ServerState) -> Response:
    """The counts by layer and expert, since the start or the last dump."""
    return Json(await state.off_loop("operating", state.service.recorder.dump))


async def load_adapter(state: ServerState, reservation: Reservation, body: LoadAdapterBody) -> Response:
    """Serve an adapter under a name. Requests under way finish with the one that it replaces."""
    state.settings.check_adapter_name(body.lora_name)
    await state.off_loop(
        "operating", state.service.catalog.load_adapter, body.lora_name, body.lora_path, body.load_inplace
    )
    return _done(f"The adapter '{body.lora_name}' is loaded.")


async def unload_adapter(state: ServerState, reservation: Reservation, body: UnloadAdapterBody) -> Response:
    """Requests under way finish with it."""
    await state.off_loop("operating", state.service.catalog.unload_adapter, body.lora_name)
    return _done(f"The adapter '{body.lora_name}' is unloaded.")


async def update_weights(state: ServerState, reservation: Reservation, body: WeightsBody) -> Response:
    """Serve another model of the same architecture, once the requests under way have ended."""
    catalog = state.service.catalog
    await state.off_loop("operating", catalog.check_weights, body.model_path)  # a refusal here holds up no request

    async def update() -> None:
        async with state.admission.alone():
            await state.off_loop("operating", catalog.load_weights, body.model_path)

    await asyncio.shield(update())  # a client that gives up must not let requests in halfway through
    return _done(f"Serving {body.model_path}.")


def check_updates_are_on(state: ServerState) -> None:
    if not state.settings.allows_updates:
        raise HTTPException(403, "this route is off. Start the server with --enable-runtime-updates.")


def _done(message: str) -> Response:
    return Json({"success": True, "message": message})
