"""Fine-tune and serve vision-language and mixture-of-experts models. What is exported here is public."""

# ruff: noqa: PTH113, PTH118, PTH119, PTH120
import os
import sys

# Python puts a script's folder first on the import path. That of a model's server.py may hold anyone's code.
if os.path.basename(sys.argv[0] if sys.argv else "") == "server.py":
    _folder = os.path.dirname(os.path.realpath(sys.argv[0]))
    if os.path.isfile(os.path.join(_folder, "config.json")):
        sys.path[:] = [entry for entry in sys.path if os.path.realpath(entry) != _folder]

from contextlib import nullcontext
from importlib import import_module
from typing import TYPE_CHECKING, Any

from vltrain.platform.garbage import collector_paused

if TYPE_CHECKING:
    from vltrain.cli import run_server, run_training
    from vltrain.engine.api import Engine
    from vltrain.engine.boxes import Boxes
    from vltrain.engine.frontend.outputs import Answer
    from vltrain.engine.frontend.scoring import Score
    from vltrain.errors import UserError
    from vltrain.training.api import train
    from vltrain.training.callbacks import Callback
    from vltrain.training.evaluation.standalone import evaluate
    from vltrain.training.recipe.schema import Recipe
    from vltrain.training.run.folder import Run

__version__ = "0.1.0"
__all__ = [
    "Answer",
    "Boxes",
    "Callback",
    "Engine",
    "Recipe",
    "Run",
    "Score",
    "UserError",
    "evaluate",
    "run_server",
    "run_training",
    "train",
]

# Resolved on first use, so that serving never imports DeepSpeed and `--help` never imports torch.
_HOMES = {
    "Answer": "vltrain.engine.frontend.outputs",
    "Boxes": "vltrain.engine.boxes",
    "Callback": "vltrain.training.callbacks",
    "Engine": "vltrain.engine.api",
    "Recipe": "vltrain.training.recipe.schema",
    "Run": "vltrain.training.run.folder",
    "Score": "vltrain.engine.frontend.scoring",
    "UserError": "vltrain.errors",
    "evaluate": "vltrain.training.evaluation.standalone",
    "run_server": "vltrain.cli",
    "run_training": "vltrain.cli",
    "train": "vltrain.training.api",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'vltrain' has no attribute {name!r}")
    with nullcontext() if _HOMES[name] in sys.modules else collector_paused():
        return getattr(import_module(_HOMES[name]), name)
