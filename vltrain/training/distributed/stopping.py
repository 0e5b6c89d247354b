"""Stopping on a signal: after the step and a checkpoint while training, and at once where no step would be lost.

Python runs a handler only when the main thread is back from a collective or a kernel, which may be never. So a thread
counts the signals, and ends the process if the main thread doesn't answer.
"""

import math
import os
import select
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NoReturn

from vltrain.training.distributed.launcher import Launcher
from vltrain.training.distributed.placement import read_placement

SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)

_TICK = 0.2
_SECONDS_OF_ONE_SIGNAL = 0.1
_SECONDS_TO_FORWARD = 2  # a launcher answers a signal to the whole group with a SIGTERM of its own
_SECONDS_TO_ANSWER = 3
_SECONDS_TO_CLOSE = 20  # for loggers to send what they hold
_SECONDS_BEFORE_PAUSE = 20  # DeepSpeed's launcher kills a rank 30 seconds after its SIGTERM

_current: "StopRequest | None" = None


class Stopped(BaseException):
    """The job was told to stop. It is a KeyboardInterrupt after Ctrl-C, and otherwise a SystemExit."""

    def __init__(self, number: int) -> None:
        super().__init__(128 + number)
        self.signal = number


class _Interrupted(Stopped, KeyboardInterrupt):
    pass


class _Terminated(Stopped, SystemExit):
    pass


def is_repeated(number: int, seconds_since_first: float) -> bool:
    """`timeout` signals its child and then its group, and a hang-up comes from both the terminal and the shell."""
    return number != signal.SIGHUP and seconds_since_first > _SECONDS_OF_ONE_SIGNAL


@contextmanager
def handling(handler: Callable[[int, object], None]) -> Iterator[None]:
    """Ctrl-C and a hang-up stay ignored if they are, as under nohup."""
    with ExitStack() as stack:
        for number in SIGNALS:
            if number == signal.SIGTERM or signal.getsignal(number) != signal.SIG_IGN:
                stack.callback(signal.signal, number, signal.signal(number, handler) or signal.SIG_DFL)
        yield


class StopRequest:
    """`signal` is the first that this rank has had."""

    def __init__(self, is_command: bool = False) -> None:
        self.signal: int | None = None
        self._launcher, placement = Launcher(), read_placement()
        self._advice, self._speaks = self._launcher.how_to_resume(placement.size), placement.rank == 0
        self._may_exit = is_command or placement.size > 1  # a program of the user's, such as a notebook, lives on
        self._has_handlers = threading.current_thread() is threading.main_thread()
        self._checkpoint: Path | None = None
        self._is_deferred = self._is_repeated = self._is_raised = False
        self._deadline = self._first_at = math.inf
        self._expects_forwarded = bool(self._launcher)
        self._kept: ExitStack | None = None

    def saved(self, checkpoint: Path) -> None:
        self._checkpoint = checkpoint

    def stopped(self, number: int) -> Stopped:
        """Says how to resume now, since a launcher may end this rank as soon as another has left."""
        self.signal, self._is_raised = self.signal or number, True
        self._deadline = time.monotonic() + (_SECONDS_TO_CLOSE if self._checkpoint else _SECONDS_TO_ANSWER)
        self._announce()
        return _Interrupted(number) if number == signal.SIGINT else _Terminated(number)

    @contextmanager
    def at_once(self) -> Iterator[None]:
        """For work that starts from a whole checkpoint, and so may be dropped."""
        was_deferred, self._is_deferred = self._is_deferred, False
        try:
            if self.signal:
                raise self.stopped(self.signal)
            yield
        finally:
            self._is_deferred = was_deferred

    def ask(self, number: int, seconds_to_leave: float = math.inf) -> None:
        """As if this rank had had the signal, from any thread."""
        if not self._is_raised:
            self._deadline = min(self._deadline, time.monotonic() + seconds_to_leave)
        if not self.signal:
            self._note(number)
            self._wake_main_thread()

    def _note(self, number: int) -> None:
        if not self.signal:
            self.signal = int(number)
            if self._launcher.has_lost_a_rank():  # it is ending a job that has failed
                self._speaks = False

    def _wake_main_thread(self) -> None:
        if self._has_handlers:
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)

    def _handle(self, number: int, _: object) -> None:
        self._note(number)
        if self._is_repeated or not (self._is_deferred or self._is_raised):
            raise self.stopped(self.signal or number)

    def _announce(self) -> None:
        if self._speaks:
            self._speaks = False
            kept = f" The newest checkpoint is {self._checkpoint}." if self._checkpoint else ""
            _say(f"Stopped by {signal.Signals(self.signal or signal.SIGTERM).name}.{kept} {self._advice}")

    def _exit(self) -> NoReturn:
        self._announce()
        if os.isatty(2):
            _say("\x1b[?25h")  # a progress bar hides the cursor
        os._exit(128 + (self.signal or signal.SIGTERM))

    def _count(self, number: int) -> None:
        self._note(number)
        waited = time.monotonic() - self._first_at
        if self._first_at == math.inf:
            self._first_at = time.monotonic()
            if self._speaks and self._is_deferred:
                _say(f"Finishing the step and saving it. To end at once, signal again (process {os.getpid()}).")
        elif self._is_repeated or not is_repeated(number, waited):
            pass
        elif number == signal.SIGTERM and self._launcher and self._is_raised:
            pass  # another rank has left first
        elif number == signal.SIGTERM and self._expects_forwarded and waited < _SECONDS_TO_FORWARD:
            self._expects_forwarded = False
        elif self._may_exit:
            self._exit()
        else:
            self._is_repeated = True
            self._wake_main_thread()

    def _enforce(self) -> None:
        if not self._is_raised:
            if self._launcher.has_lost_a_rank():  # so the step can't be finished
                self._exit()
            if not self._is_deferred:
                self._deadline = min(self._deadline, time.monotonic() + _SECONDS_TO_ANSWER)
        if time.monotonic() > self._deadline:
            self._exit()

    def _watch(self, signals: int) -> None:
        """Python writes each signal's number to the pipe as it arrives."""
        with ExitStack() as stack, open(signals, "rb", buffering=0) as pipe:
            is_paused = False
            while True:
                if select.select([pipe], [], [], _TICK)[0]:
                    if not (byte := pipe.read(1)):
                        return
                    if signal.getsignal(byte[0]) == self._handle:
                        self._count(byte[0])
                elif self._is_repeated and not self._is_raised:
                    self._wake_main_thread()  # a signal that lands just before a blocking call doesn't interrupt it
                elif self._launcher.is_gone():
                    self.ask(signal.SIGTERM)
                if self.signal and self._may_exit:
                    self._enforce()
                if time.monotonic() > self._first_at + _SECONDS_BEFORE_PAUSE and not is_paused:
                    is_paused = True
                    stack.enter_context(self._launcher.paused())


def _say(line: str) -> None:
    """Past Python's buffers, whose locks the interrupted code may hold. The terminal or the pipe may be gone."""
    with suppress(OSError):
        os.write(2, os.fsencode(("\r\x1b[K" if os.isatty(2) else "") + line + "\n"))


@contextmanager
def stop_on_signals(is_command: bool = False) -> Iterator[None]:
    """Raise `Stopped` at a signal, or when the launcher is gone. Inside `catch_signals` that waits for the caller."""
    global _current
    if _current:
        yield
        return
    request, (reading, writing) = StopRequest(is_command), os.pipe()
    os.set_blocking(writing, False)
    with ExitStack() as stack:
        watcher = threading.Thread(target=request._watch, args=(reading,), name="vltrain-signals", daemon=True)
        stack.callback(lambda: watcher.join() if watcher.is_alive() else None)
        stack.callback(os.close, writing)
        try:
            _current = request
            if request._has_handlers:
                stack.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(writing))
                stack.enter_context(handling(request._handle))
            watcher.start()
            yield
        except Exception:
            if not (request._is_raised and request.signal):
                raise
            raise request.stopped(request.signal) from None  # an import or a library has made an error of it
        finally:
            _current = None
            if is_command and request._is_raised:
                # The deadline stands, since Python waits for threads as it exits, and one may be in a long download.
                request._kept = stack.pop_all()


def current_request() -> StopRequest:
    """Outside `stop_on_signals`, one that hears of no signal."""
    return _current or StopRequest()


@contextmanager
def catch_signals() -> Iterator[StopRequest]:
    """Inside, a signal is only noted, for the caller to act on. Without `stop_on_signals` around it, none is caught."""
    request = current_request()
    request._launcher.note_ranks()
    request._is_deferred = True
    try:
        yield request
    finally:
        request._is_deferred = False
    if request.signal:  # it came too late for the last step to notice
        raise request.stopped(request.signal)
