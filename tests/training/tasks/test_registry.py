"""A task is one file, and its name is the registry's business."""

import subprocess
import sys
from pathlib import Path

import vltrain
from vltrain.training.tasks import TASKS

SOURCE = Path(vltrain.__file__).parent
# The kind of a stored score head, the metric of eval.reward_model, and splits such as `train_sft` are spelt like tasks.
NAMESAKES = {
    "data/formats/splits.py": {"sft", "dpo", "reward"},
    "models/heads.py": {"reward"},
    "checkpoint/score_head.py": {"reward", "classify"},
    "checkpoint/adapters/reading.py": {"reward"},
    "training/evaluation/coverage.py": {"reward"},
}


def test_no_other_file_spells_a_task_s_name():
    found = {}
    for path in set(SOURCE.rglob("*.py")) - set(SOURCE.glob("training/tasks/*.py")):
        text = path.read_text("utf-8")
        if names := {name for name in TASKS if f'"{name}"' in text or f"'{name}'" in text}:
            found[str(path.relative_to(SOURCE))] = names
    assert found == NAMESAKES


def test_the_commands_know_the_names_without_importing_torch():
    check = "import sys, vltrain.cli; print('vltrain.training.tasks' in sys.modules, 'torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check], capture_output=True, text=True).stdout == "True False\n"
