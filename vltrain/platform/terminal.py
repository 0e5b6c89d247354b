"""What a long job prints: output that may fail, as on a full disk or a closed pipe, and progress."""

import atexit
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, redirect_stderr, redirect_stdout, suppress
from typing import Any, TextIO, cast

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

_SECONDS_BETWEEN_LINES = 10


class _Lossy:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with suppress(OSError):
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with suppress(OSError):
            self._stream.flush()


def _drop_unwritten() -> None:
    """Python would try once more as it exits, and then give status 120."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


@contextmanager
def lossy_output() -> Iterator[None]:
    atexit.unregister(_drop_unwritten)
    atexit.register(_drop_unwritten)
    with redirect_stdout(cast(TextIO, _Lossy(sys.stdout))), redirect_stderr(cast(TextIO, _Lossy(sys.stderr))):
        yield


@contextmanager
def counting(activity: str, total: int, visible: bool) -> Iterator[Callable[[int], None]]:
    """Gives the function that advances it: a bar on a terminal, and plain lines in a log."""
    console, told = Console(stderr=True, quiet=not visible, highlight=False), -float("inf")
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    bar = Progress(*columns, console=console, disable=not (visible and console.is_terminal))
    task = bar.add_task(activity, total=total)

    def advance(count: int) -> None:
        nonlocal told
        bar.advance(task, count)
        if bar.disable and (bar.finished or time.monotonic() - told > _SECONDS_BETWEEN_LINES):
            told = time.monotonic()
            console.print(f"{activity}: {bar.tasks[0].completed:.0f}/{total}")

    with nullcontext() if bar.disable else bar:
        yield advance
