"""What a long job prints: output that may fail, as on a full disk or a closed pipe, and progress."""

import atexit
import logging
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import Any, TextIO, cast

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, ProgressColumn

logger = logging.getLogger(__name__)

_SECONDS_OF_SILENCE, _SECONDS_BETWEEN_LINES, _LONGEST_SILENCE = 2, 10, 60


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


def _is_tty(stream: Any) -> bool:
    with suppress(AttributeError, ValueError):  # it is absent or closed
        return bool(stream.isatty())
    return False


class ProgressBar(Progress):
    """It is drawn only on a terminal. A log gets plain lines instead."""

    def __init__(self, *columns: str | ProgressColumn, visible: bool = True, **options: Any) -> None:
        console = Console(stderr=True, quiet=not visible, highlight=False, markup=False, soft_wrap=True)
        options["redirect_stdout"] = _is_tty(sys.stdout)  # what a callback prints into a file must stay there
        super().__init__(*columns, console=console, disable=not (visible and console.is_terminal), **options)
        self._last_line, self._diverted = -float("inf"), ExitStack()

    def start(self) -> None:
        """rich prints above the bar what goes to sys.stderr. A line that a handler writes past that would be erased."""
        super().start()
        for handler in () if self.disable else (*logging.getLogger("vltrain").handlers, *logging.root.handlers):
            if type(handler) is logging.StreamHandler and _is_tty(stream := handler.stream):
                handler.setStream(sys.stderr)
                self._diverted.callback(handler.setStream, stream)

    def tell_log(self, line: str) -> None:
        """Now and then, and at the end."""
        if self.disable and (self.finished or time.monotonic() - self._last_line > _SECONDS_BETWEEN_LINES):
            self._last_line = time.monotonic()
            self.console.print(line)

    def stop(self) -> None:
        self._diverted.close()
        if not self.disable:  # some versions of rich would print an empty line
            super().stop()


@contextmanager
def counting(activity: str, total: int, visible: bool) -> Iterator[Callable[[int], None]]:
    """Gives the function that advances its bar."""
    with ProgressBar(*Progress.get_default_columns(), MofNCompleteColumn(), visible=visible) as bar:
        task = bar.add_task(activity, total=total)

        def advance(count: int) -> None:
            bar.advance(task, count)
            bar.tell_log(f"{activity}: {bar.tasks[0].completed:.0f}/{total}")

        yield advance


@contextmanager
def activity(work: str, is_routine: bool = False) -> Iterator[None]:
    """Says what is being done if that takes a while, and then ever more rarely for as long as it lasts."""
    began, is_over = time.monotonic(), threading.Event()

    def tell() -> None:
        wait: float = _LONGEST_SILENCE if is_routine else _SECONDS_OF_SILENCE
        while not is_over.wait(wait):
            logger.info("%s... (%.0f s)", work, seconds := time.monotonic() - began)
            wait = min(max(_SECONDS_BETWEEN_LINES, seconds), _LONGEST_SILENCE)

    threading.Thread(target=tell, name="vltrain-activity", daemon=True).start()
    try:
        yield
    finally:
        is_over.set()
