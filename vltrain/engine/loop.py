"""The engine's thread: it steps the engine, takes commands from any other thread, and leaves nobody waiting."""

import logging
import queue
import threading
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from vltrain.engine.frontend.output_processor import RequestState
from vltrain.engine.sync_engine import SyncEngine
from vltrain.engine.worker.ranks import Ranks
from vltrain.errors import UserError

logger = logging.getLogger(__name__)

T = TypeVar("T")
_SECONDS_BETWEEN_CHECKS = 0.2
_SECONDS_TO_UNWIND = 5


class EngineStopped(RuntimeError):
    """The engine was closed, or has failed."""


class Loop:
    def __init__(self, engine: SyncEngine, ranks: Ranks) -> None:
        self._engine, self._ranks = engine, ranks
        self._inbox: queue.SimpleQueue[Callable[[], Any]] = queue.SimpleQueue()
        self._lock, self._stopped, self._reason = threading.Lock(), threading.Event(), ""
        self._waiting: weakref.WeakSet[RequestState | Future[Any]] = weakref.WeakSet()
        self._thread = threading.Thread(target=self._serve, name="vltrain-engine", daemon=True)
        self._thread.start()
        if ranks.count > 1:
            threading.Thread(target=self._watch, name="vltrain-watch", daemon=True).start()

    def check(self) -> None:
        if self._stopped.is_set():
            raise EngineStopped(self._reason)

    def submit(self, requests: Sequence[RequestState]) -> None:
        self._send(partial(self._engine.submit, requests), requests)

    def abort(self, requests: Sequence[RequestState]) -> None:
        """Of submitted requests. It is harmless once they have finished."""
        if not all(request.is_over for request in requests):
            self.post(partial(self._engine.abort, requests))

    def post(self, command: Callable[[], Any]) -> None:
        """Without waiting, and without a lock, so that a finaliser may call it."""
        if not self._stopped.is_set():
            self._inbox.put(command)

    def call(self, command: Callable[[], T]) -> T:
        """Between two steps. A `UserError` fails only the caller, and any other error the engine."""
        future: Future[T] = Future()

        def carry_out() -> None:
            self._engine.settle()
            with suppress(InvalidStateError):  # the engine has failed meanwhile, and the caller knows
                try:
                    future.set_result(command())
                except UserError as error:
                    future.set_exception(error)

        self._send(carry_out, [future])
        return future.result()

    def close(self) -> None:
        has_failed = self._stopped.is_set()
        self._stop("the engine is closed")
        self._thread.join(_SECONDS_TO_UNWIND if has_failed else None)  # NCCL waits long for a rank that has died

    def _send(self, command: Callable[[], Any], waiting: Sequence[RequestState | Future[Any]]) -> None:
        with self._lock:
            self.check()
            self._waiting.update(waiting)
            self._inbox.put(command)

    def _serve(self) -> None:
        try:
            while not self._stopped.is_set():
                # Only the commands that are there by now, so that a stream of them can't hold up the steps.
                for _ in range(self._inbox.qsize() or not self._engine.busy):
                    self._inbox.get()()
                if self._engine.busy:
                    self._engine.step()
        except BaseException as error:  # a panic in an extension is no Exception
            if not self._stopped.is_set():
                logger.exception("The engine failed.")
            self._stop(f"the engine failed: {error}")
            self._ranks.kill()

    def _watch(self) -> None:
        """The engine's own thread may be idle, or waiting for the rank that died."""
        while not self._stopped.wait(_SECONDS_BETWEEN_CHECKS):
            if (rank := self._ranks.first_dead()) and not self._stopped.is_set():
                logger.error("Rank %d has died.", rank)
                self._stop(f"the engine failed: rank {rank} has died")
                self._ranks.kill()

    def _stop(self, reason: str) -> None:
        with self._lock:
            if self._stopped.is_set():
                return
            self._reason = reason
            self._stopped.set()
            self._inbox.put(lambda: None)
            waiting = list(self._waiting)
        for each in waiting:
            if isinstance(each, Future):
                with suppress(InvalidStateError):
                    each.set_exception(EngineStopped(reason))
            else:
                each.listener(EngineStopped(reason))
