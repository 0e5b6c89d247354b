"""An export's README.md, in the form that the hub reads."""

import re
from pathlib import Path
from typing import Any

import yaml

from vltrain.training.checkpoints import Manifest
from vltrain.training.proof import Proof


def _block(value: Any) -> str:
    """In a fence that no text of the user's can close."""
    text = yaml.safe_dump(value, sort_keys=False, allow_unicode=True)
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}yaml\n{text}{fence}"


def model_card(manifest: Manifest, proof: Proof | None, rounding: str | None = None) -> str:
    origin, progress = manifest.origin, manifest.progress
    is_from_hub = Path(origin.model_path).parent.name == "snapshots" and not Path(origin.recipe["model"]).is_absolute()
    header = {"library_name": "transformers", "tags": ["vltrain", origin.recipe["task"]]}
    header |= {"base_model": origin.recipe["model"]} if is_from_hub else {}
    results = {name: round(value, 6) for name, value in progress.evaluation.items()}
    paragraphs = [
        f"---\n{yaml.safe_dump(header)}---",
        "# A model tuned with vltrain",
        f"Step {progress.step} of {origin.steps}, trained in {origin.dtype}. The base model's licence applies.",
        "`python server.py` serves it with OpenAI's API, where vltrain is installed.",
        "## Results",
        f"On the validation records, at this step:\n\n{_block(results)}" if results else "This step was not evaluated.",
        str(proof or "The export was not compared with the trainer."),
        *([rounding] if rounding else []),
        "## Recipe",
        _block(origin.recipe),
    ]
    return "\n\n".join(paragraphs) + "\n"
