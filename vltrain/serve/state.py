"""What the routes share."""

import asyncio
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeVar

from vltrain.engine.frontend.served_model import ServedModel
from vltrain.engine.service import Service
from vltrain.errors import UnknownModel, UserError, located
from vltrain.inputs.conversation import Conversation, has_media, parse_conversation
from vltrain.inputs.media.access import MediaAccess, MustFetch
from vltrain.serve.admission import Admission, Reservation
from vltrain.serve.metrics import Metrics

T = TypeVar("T")
Job = Literal["parsing", "text", "compiling", "fetching", "decoding", "waiting", "operating"]


@dataclass(frozen=True)
class Settings:
    names: Sequence[str]  # that requests may call the model; replies use the first
    api_key: str | None = None
    access: MediaAccess = field(default_factory=MediaAccess)
    max_body_bytes: int = MediaAccess.max_bytes
    max_queued_requests: int = 1024
    allows_updates: bool = False
    allowed_origins: Sequence[str] = ()
    loopback_name: str | None = "localhost"  # that it listens on. Other hosts may know it by any name

    def __post_init__(self) -> None:
        self.access.check()

    def check_adapter_name(self, name: str) -> None:
        if name in self.names:
            raise UserError(f"'{name}' is the model's own name. Give the adapter another.")


class ServerState:
    def __init__(self, service: Service, settings: Settings) -> None:
        self.service, self.settings = service, settings
        if settings.allows_updates:
            service.catalog.expect_updates()
        self.admission = Admission(service.options.max_num_seqs + settings.max_queued_requests, settings.max_body_bytes)
        self.metrics = Metrics(service, self.admission, settings.names[0])
        # Each kind of slow work has threads of its own, so that it holds up neither the loop nor another kind.
        cores = min(8, max(2, os.cpu_count() or 1))
        sizes = {
            "parsing": 2,
            "text": 4,
            "compiling": 2,
            "fetching": 32,
            "decoding": cores,
            "waiting": 4,
            "operating": 4,
        }
        self._threads = {job: ThreadPoolExecutor(size, f"vltrain-{job}") for job, size in sizes.items()}

    async def off_loop(self, job: Job, function: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._threads[job], function, *arguments)

    def model(self, name: str | None) -> tuple[str, ServedModel]:
        """And the name that the reply gives."""
        catalog, names = self.service.catalog, self.settings.names
        if name is None or name in names:
            return names[0], catalog.base
        if served := catalog.adapters.get(name):
            return name, served
        known = "' or '".join([names[0], *catalog.adapters])
        raise UnknownModel(f"the model '{name[:200]}' is not served here. Ask for '{known}'.", "model")

    async def with_conversations(
        self, reservation: Reservation, messages: Sequence[Any], prepare: Callable[[list[Conversation]], T]
    ) -> T:
        """Read each list of messages, and then prepare them. Text never waits behind media, nor media behind URLs."""
        access = replace(self.settings.access, max_bytes=self.settings.max_body_bytes)

        def read() -> list[Conversation]:
            conversations: list[Conversation] = []
            for index, each in enumerate(messages):
                with located(f"input {index}") if len(messages) > 1 else nullcontext():
                    conversations.append(parse_conversation(each, access))
            return conversations

        if not await self.off_loop("text", lambda: any(map(has_media, messages))):
            return await self.off_loop("text", lambda: prepare(read()))
        try:
            conversations = await self.off_loop("parsing", read)
        except MustFetch:
            access.taken, access.abandoned = 0, reservation.is_over
            conversations = await self.off_loop("fetching", read)
        reservation.take("bytes", access.taken)
        await reservation.make_room_for_pixels()
        return await self.off_loop("decoding", prepare, conversations)
