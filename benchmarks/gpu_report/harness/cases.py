"""What a case is, and what it is given."""

import os
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
from filelock import FileLock

Figures = dict[str, Any]
ROOT = Path(__file__).parents[3]


@dataclass(frozen=True)
class Context:
    scratch: Path  # shared by a part's cases
    output: Path
    layers: int | None = None  # of the large models, if not as published
    cards: int = field(default_factory=torch.cuda.device_count)
    results: dict[str, Figures] = field(default_factory=dict)  # of the cases that have passed, by name

    def made_once(self, name: str, make: Callable[[Path], Any]) -> Path:
        """A folder that `make` has filled, for this process or for another."""
        folder, done = self.scratch / name, self.scratch / f"{name}.done"
        with FileLock(self.scratch / f"{name}.lock"):
            if not done.exists():
                shutil.rmtree(folder, ignore_errors=True)
                folder.mkdir()
                make(folder)
                done.touch()
        return folder

    def needs_card(self) -> str | None:
        return None if self.cards else "it needs a GPU"


class Case(NamedTuple):
    name: str
    run: Callable[[Context], Figures]  # on each rank; it fails by raising, and the first rank's figures are kept
    seconds: float
    ranks: int = 1
    needs: tuple[str, ...] = ()  # earlier cases, without which it can't run
    unsuited: str | None = None  # why it is not for this machine: the only skip that is no failure


Stage = Sequence[Case]
"""Cases that may run at the same time. One that is timed is a stage by itself."""


def subprocess_variables() -> dict[str, str]:
    """With which another interpreter finds this tree, whether it is installed or not."""
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))}
