"""The README.md of an export or an adapter, in the form that the hub reads. It names no record and no local path."""

import hashlib
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id

from vltrain.checkpoint.folder import SETTINGS_FILE, ModelFolder, read_json
from vltrain.inputs.run_settings import KEY, RunSettings
from vltrain.training.evaluation.answer_metrics import metric_name
from vltrain.training.evaluation.coverage import COUNTS
from vltrain.training.export.card_example import PATH_LINE, example, pipeline_tag
from vltrain.training.run.checkpoints import Manifest
from vltrain.training.tasks import TASKS, task_named

CARD_FILE = "README.md"
_TITLE = "tuned with vltrain"
_SHOWN_WHOLE = ("new_tokens", "task", "media", "tune", "train", *TASKS, "parallel")
_SHOWN_KEYS = {
    "data": (
        "question",
        "system",
        "columns",
        "boxes",
        "max_length",
        "too_long",
        "on_error",
        "validation_split",
        "max_records",
    ),
    "eval": ("every", "max_records", "max_new_tokens", "metrics", "best", "patience"),
    "export": ("checkpoint", "dtype", "check"),
}
_YAML = r"`{3,}yaml\n(?:(?!`{3}).*\n)*`{3,}"
_UNSEALED = re.compile(  # as version 0.1.0 wrote it
    r"---\n(?:base_model: .*\n)?library_name: transformers\ntags:\n- vltrain\n- \w+\n---\n\n"
    r"# A model tuned with vltrain\n\nStep \d+ of \d+, trained in \w+\. The base model's licence applies\.\n\n"
    r"`python server\.py` .* installed\.\n\n"
    rf"## Results\n\n(?:On the validation records, at this step:\n\n{_YAML}|This step was not evaluated\.)\n\n"
    rf"(?:Read back, .* the limit is [\d.]+\.|The export was not compared with the trainer\.)\n\n## Recipe\n\n{_YAML}\n"
)


def write_export_card(folder: Path, manifest: Manifest, base: ModelFolder, findings: Sequence[str]) -> None:
    model = ModelFolder(folder)
    header, usage = (
        _header("transformers", model, _base_name(base, manifest)),
        _export_usage(model, _has_turns(manifest)),
    )
    _write_of_run(folder, header, "A model", usage, manifest, findings)


def write_adapter_card(folder: Path, manifest: Manifest, base: ModelFolder) -> None:
    tune, name = manifest.origin.recipe["tune"], _base_name(base, manifest)
    scheme = tune.get("quantize")
    use = (
        f"It belongs on {f'`{name}`' if name else 'the model that it was trained from'}"
        f"{f', quantised to {scheme}' if scheme else ''}. `vltrain serve BASE --lora-modules NAME=FOLDER` serves it. "
        "Load the processor or tokenizer from this folder, not from the base: these files have the run's image limit "
        "and chat template."
    )
    if manifest.origin.trainable_tokens:
        use += " It holds trained token rows, which vLLM doesn't load from an adapter. Give vLLM the run's export."
    elif tune["lora"].get("dora"):
        use += " It is a DoRA adapter, which vLLM doesn't load. Give vLLM the run's export."
    run = RunSettings.model_validate(read_json(folder / SETTINGS_FILE)["files"][SETTINGS_FILE].get(KEY, {}))
    usage = [_fenced("python", example(base, run, _has_turns(manifest), is_adapter=True, base=name)), use]
    _write_of_run(folder, _header("peft", base, name), "A LoRA adapter", usage, manifest, ())


def write_merged_card(folder: Path, base: ModelFolder) -> None:
    """An adapter tells nothing of its run."""
    model = ModelFolder(folder)
    origin = "A LoRA adapter, merged into its base model, whose licence applies."
    _write(
        folder,
        _header("transformers", model, _base_name(base)),
        ["# A merged model", origin, "## Usage", *_export_usage(model)],
    )


def _has_turns(manifest: Manifest) -> bool:
    return task_named(manifest.origin.recipe["task"]).records.has_turns


def _export_usage(model: ModelFolder, has_turns: bool = True) -> list[str]:
    use = "`python server.py` serves it with OpenAI's API, where vltrain is installed."
    if model.quantisation:
        use += " transformers needs the `compressed-tensors` package for these weights."
    return [_fenced("python", example(model, RunSettings.of(model), has_turns)), use]


def _header(library: str, model: ModelFolder, base: str | None) -> dict[str, Any]:
    header = {"library_name": library, "pipeline_tag": pipeline_tag(model), "tags": ["vltrain"]}
    return header | ({"base_model": base} if base else {})


def _base_name(base: ModelFolder, manifest: Manifest | None = None) -> str | None:
    """On the hub."""
    given = manifest.origin.recipe["export"].get("base_model") if manifest else None
    return given if is_hub_name(given) else base.hub_revision and base.hub_revision[0]


def is_hub_name(name: str | None) -> bool:
    """As against a local path."""
    with suppress(HFValidationError):
        validate_repo_id(name or "")
        return not Path(name or "").exists()
    return False


def _write_of_run(
    folder: Path, header: dict[str, Any], kind: str, usage: list[str], manifest: Manifest, findings: Sequence[str]
) -> None:
    origin, progress, recipe = manifest.origin, manifest.progress, manifest.origin.recipe
    history = {
        f"Step {progress.step} of {origin.steps}, trained in {origin.dtype}.": True,
        f"It is the run's best by `{manifest.best_by}`.": manifest.best_by,
        "The run went on from an earlier LoRA adapter, whose training this includes.": recipe.get("adapter"),
        "The run branched from another run's checkpoint.": recipe["train"].get("resume_from"),
        "The base model's licence applies.": True,
    }
    paragraphs = [
        f"# {kind} {_TITLE}",
        " ".join(sentence for sentence, holds in history.items() if holds),
        *("## Usage", *usage),
        *("## Results", *_results(progress.evaluation, _safe_parts(recipe)), *findings),
        *("## Recipe", "Without its paths:"),
        _block(({"model": header["base_model"]} if "base_model" in header else {}) | _shown(recipe)),
    ]
    _write(folder, header | {"tags": [*header["tags"], recipe["task"]]}, paragraphs)


def _write(folder: Path, header: dict[str, Any], paragraphs: list[str]) -> None:
    content = ("\n\n".join([f"---\n{yaml.safe_dump(header)}---", *paragraphs]) + "\n\n").encode(errors="replace")
    (folder / CARD_FILE).write_bytes(content + _seal(content))


def _safe_parts(recipe: dict[str, Any]) -> list[str]:
    """Other names with a slash may hold a part of a record: a value of eval.split_by, or a key of an answer."""
    columns = recipe["data"].get("columns", {}).get("answer")
    fields = [f"json_field_accuracy/{name}" for name in columns] if isinstance(columns, list | tuple) else []
    return [] if recipe["eval"].get("split_by") else [*fields, recipe["eval"].get("best")]


def _results(evaluation: dict[str, float], parts: list[str]) -> list[str]:
    if not evaluation:
        return ["This step was not evaluated."]
    records, total, cut, failed = (int(evaluation.get(name, 0)) for name in COUNTS)
    names = [name for name in evaluation if name not in COUNTS and ("/" not in name or name in parts)]
    shown = {name: round(evaluation[name], 6) for name in names}
    measured = f"{records} of {total}" if total else "the"
    paragraphs = [f"On {measured} validation records, at this step:", _block(shown)]
    if cut:
        paragraphs.append(f"{cut} of the answers were cut at the limit on their length, and were scored as they stood.")
    if failed:
        paragraphs.append(f"{failed} of the answers failed.")
    return paragraphs


def _shown(recipe: dict[str, Any]) -> dict[str, Any]:
    """By a list of what is safe, so that a new key is left out until it is added here."""
    parts = {
        section: {key: value for key, value in recipe[section].items() if key in keys}
        for section, keys in _SHOWN_KEYS.items()
    }
    parts["eval"]["metrics"] = parts["eval"]["metrics"] and list(map(metric_name, parts["eval"]["metrics"]))
    parts["train"] = {key: value for key, value in recipe["train"].items() if key != "resume_from"}
    return {name: parts.get(name, value) for name, value in recipe.items() if name in (*_SHOWN_WHOLE, *parts)}


def _block(value: Any) -> str:
    return _fenced("yaml", yaml.safe_dump(value, sort_keys=False, allow_unicode=True))


def _fenced(language: str, text: str) -> str:
    """In a fence that no text of the user's can close."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text}{fence}"


def _seal(content: bytes) -> bytes:
    return f"<!-- sha256 of the text above: {hashlib.sha256(content).hexdigest()[:16]} -->\n".encode()


def with_repository(card: bytes, name: str) -> bytes:
    """Its example opens the model by that name."""
    size = len(_seal(b""))
    named = re.sub(f"(?m)^{PATH_LINE.format('.*')}".encode(), PATH_LINE.format(name).encode(), card)
    return named[:-size] + _seal(named[:-size]) if card[-size:] == _seal(card[:-size]) else named


def names_paths(card: str) -> bool:
    """Version 0.1.0 wrote the whole recipe."""
    return bool(re.search(r"(?ms)^## Recipe\n\n`{3,}yaml\n.*^output: ", card))


def is_card(path: Path) -> bool:
    """Whether we wrote it, whatever was done to it since."""
    return bool(re.search(f"^# .* {_TITLE}$|^<!-- sha256 of the text above".encode(), path.read_bytes(), re.MULTILINE))


def is_unedited_card(path: Path) -> bool:
    content, size = path.read_bytes(), len(_seal(b""))
    return content[-size:] == _seal(content[:-size]) or bool(_UNSEALED.fullmatch(content.decode(errors="replace")))
