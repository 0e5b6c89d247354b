"""Runs a part's cases within its budget, and writes down each outcome as it comes."""

import json
import os
import time
import traceback
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from typing import Any

from benchmarks.gpu_report.harness.cases import Case, Context, Stage
from benchmarks.gpu_report.harness.processes import Running, start_method

_SECONDS_TO_WIND_UP = 10
_LAST_OUTPUT = 3000  # characters, kept with a failure


class Runner:
    def __init__(self, part: str, context: Context, deadline: float, patience: float = 1.0) -> None:
        """`deadline` is by `time.monotonic`, and `patience` multiplies the cases' time-outs."""
        self._part, self._context, self._patience = part, context, patience
        self._deadline = deadline - _SECONDS_TO_WIND_UP
        self._slots, self._statuses = len(os.sched_getaffinity(0)), Counter[str]()
        self._running: list[Running] = []
        context.output.mkdir(parents=True, exist_ok=True)

    def run(self, stages: Sequence[Stage], only: str = "") -> None:
        wanted = _with_needs([case for stage in stages for case in stage], only)
        method = start_method(self._context)
        try:
            for stage in stages:
                waiting = [case for case in stage if case.name in wanted]
                while waiting or self._running:
                    busy = sum(each.case.ranks for each in self._running)
                    if waiting and (not busy or busy + waiting[0].ranks <= self._slots):
                        self._start(waiting.pop(0), method, is_alone=len(stage) == 1)
                    else:
                        time.sleep(0.02)
                    self._collect()
        finally:
            for each in self._running:
                each.end()

    def _start(self, case: Case, method: str, is_alone: bool) -> None:
        left = self._deadline - time.monotonic()
        if case.unsuited:
            self._record(case.name, "not for this machine", reason=case.unsuited)
        elif left <= 0:
            self._record(case.name, "not run", reason="the part's time was spent")
        elif lacking := [name for name in case.needs if name not in self._context.results]:
            self._record(case.name, "not run", reason=f"it needs '{lacking[0]}' to pass")
        else:
            seconds = min(left, case.seconds * self._patience)
            self._running.append(Running(case, self._context, method, seconds, is_alone))

    def _collect(self) -> None:
        for each in [each for each in self._running if each.is_over()]:
            self._running.remove(each)
            status, figures, error, output = each.end()
            with (self._context.output / f"{self._part}.log").open("a", encoding="utf-8") as log:
                print(f"==== {each.case.name}: {status}\n{output}", file=log)
            details: dict[str, Any] = {"traceback": error, "output": output[-_LAST_OUTPUT:]}
            if status == "passed":
                self._context.results[each.case.name], details = figures, {"figures": figures}
            self._record(each.case.name, status, seconds=round(time.monotonic() - each.began, 1), **details)

    def _record(self, name: str, status: str, **details: Any) -> None:
        self._statuses[status] += 1
        at = datetime.now().isoformat(timespec="seconds")
        line = {"case": name, "status": status, "cards": self._context.cards, "at": at, **details}
        with (self._context.output / f"{self._part}.jsonl").open("a", encoding="utf-8") as file:
            print(json.dumps(line), file=file)
        figures = ", ".join(f"{key} {value}" for key, value in details.get("figures", {}).items() if _is_brief(value))
        last_words = details.get("traceback", "").strip().rpartition("\n")[2]
        took = f" in {details['seconds']} s" if "seconds" in details else ""
        print(f"{name}: {status}{took}. {figures or details.get('reason') or last_words}", flush=True)

    @contextmanager
    def recording_failure(self) -> Iterator[None]:
        """Of the runner's own process, such as a package that is missing."""
        try:
            yield
        except Exception:
            self._record("the part itself", "failed", traceback=traceback.format_exc())

    def finish(self) -> bool:
        """Whether the part passed."""
        where = f"{self._context.cards} GPU(s)" if self._context.cards else "a CPU, as a rehearsal"
        print(f"{self._part} on {where}: {', '.join(f'{n} {status}' for status, n in self._statuses.items())}.")
        return self._statuses.keys() <= {"passed", "not for this machine"}


def _with_needs(cases: Sequence[Case], only: str) -> set[str]:
    wanted = {case.name for case in cases if only in case.name}
    if not wanted:
        raise ValueError(f"no case has '{only}' in its name. They are: {'; '.join(case.name for case in cases)}")
    for case in reversed(cases):
        wanted.update(case.needs if case.name in wanted else ())
    return wanted


def _is_brief(value: Any) -> bool:
    return not isinstance(value, list | dict) and value is not None
