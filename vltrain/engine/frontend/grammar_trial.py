"""Trying grammars in a process of their own: a short one can take minutes and gigabytes, or overflow the stack."""

import json
import resource
import subprocess
import sys
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import llguidance

from vltrain.errors import UserError

MAX_SECONDS = 2  # of processor time, so that a busy host refuses no more than an idle one
_MAX_BYTES = 2 << 30
_STACK_BYTES = 2 << 20  # well below that of the threads which compile it afterwards


def faults_of(grammars: Sequence[str]) -> list[str]:
    """For each, llguidance's objection, or nothing."""
    trial = subprocess.run(
        [sys.executable, "-P", "-m", __name__], input=json.dumps(grammars), capture_output=True, text=True
    )
    if trial.returncode == 1:  # Python's own status for an exception; a limit ends it with a signal
        raise RuntimeError(f"the grammar's trial failed: {trial.stderr}")
    if trial.returncode:
        raise UserError(
            f"the schema or pattern can't be enforced (it is too deep, or takes over {MAX_SECONDS} seconds to "
            "compile). Simplify it."
        )
    return list(json.loads(trial.stdout))


def _try() -> None:
    grammars = json.load(sys.stdin)
    threading.stack_size(_STACK_BYTES)
    for limit, value in (
        (resource.RLIMIT_CPU, MAX_SECONDS),
        (resource.RLIMIT_AS, _MAX_BYTES),
        (resource.RLIMIT_CORE, 0),
    ):
        resource.setrlimit(limit, (value, value))
    with ThreadPoolExecutor(1) as thread:
        json.dump(list(thread.map(llguidance.LLMatcher.validate_grammar, grammars)), sys.stdout)


if __name__ == "__main__":
    _try()
