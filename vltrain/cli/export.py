"""`vltrain export`."""

import os
import shlex
import shutil
import tempfile
from pathlib import Path
from typing import Annotated, Literal

import typer

from vltrain.errors import UserError, command_line, suggestion


def export(
    checkpoint: Annotated[
        Path,
        typer.Argument(
            help="A checkpoint or a run folder. A run folder gives its best checkpoint if eval.best is set, and "
            "otherwise its newest. This may also be an adapter to merge, or with --quantize or --push a model.",
            show_default=False,
        ),
    ],
    folder: Annotated[
        Path | None,
        typer.Argument(
            help="A new folder for the export. With --push it may be left out, and then an export or an adapter is "
            "pushed as it is.",
            show_default=False,
        ),
    ] = None,
    adapter: Annotated[Path | None, typer.Option(help="A new folder for the LoRA adapter as well.")] = None,
    dtype: Annotated[str, typer.Option(help="auto (as the recipe says), float32, bfloat16 or float16.")] = "auto",
    quantize: Annotated[
        Literal["int8", "int4", "fp8"] | None,
        typer.Option(help="Quantise the decoder's weights, and store them in the compressed-tensors format."),
    ] = None,
    model: Annotated[
        str | None, typer.Option("--model", "--base-model", help="Where the base model is, if it has moved.")
    ] = None,
    check: Annotated[
        bool, typer.Option(help="Run the self-check: compare the export's outputs on a few records with the trainer's.")
    ] = True,
    push: Annotated[
        str | None, typer.Option(metavar="REPO", help="Upload it to this repository on the hub, such as me/model.")
    ] = None,
    public: Annotated[
        bool, typer.Option("--public", help="Make a new repository public, or push to one that is. Default: private.")
    ] = False,
) -> None:
    """Make a Hugging Face folder, with LoRA merged, from any checkpoint or adapter, and push it to the hub if asked."""
    with command_line():
        if push is None and (public or not folder):
            raise UserError(
                "--public needs --push REPO." if public else "name a FOLDER for the export, or give --push."
            )
        if push is None and folder:
            print(_write(checkpoint, folder, adapter, dtype, quantize, model, check), _how_to_serve(folder))
            return

        from vltrain.training.export.pushing import Repository

        assert push is not None
        is_plain = not (folder or adapter or quantize or model) and dtype == "auto"
        if is_plain and (ready := _exported_already(checkpoint)):
            print(Repository(push, public).push(ready))
            return
        if folder and (folder / "config.json").is_file():
            raise UserError(
                f"{folder} already exists. Name a new folder, or push that one with: {_command(folder, push, public)}"
            )
        repository = Repository(push, public)
        # Beside the checkpoint, since the system's temporary folder is often too small for a model.
        homes = (each for each in (checkpoint.absolute().parent, Path.cwd()) if os.access(each, os.W_OK))
        home = next((each for each in homes if each.name != "checkpoints"), None)
        target = folder or Path(tempfile.mkdtemp(prefix="export-", dir=home))
        is_kept = bool(folder)
        try:
            said = _write(checkpoint, target, adapter, dtype, quantize, model, check)
            print(said, *([_how_to_serve(target)] if folder else []))
            try:
                print(repository.push(target))
            except UserError as error:
                is_kept = True
                raise UserError(
                    f"{error} The export is kept, so this pushes it as it is: {_command(target, push, public)}"
                ) from None
        finally:
            if not is_kept:
                shutil.rmtree(target, ignore_errors=True)


def _how_to_serve(folder: Path) -> str:
    return f"Serve it with: python {folder / 'server.py'}"


def _command(folder: Path, repository: str, public: bool) -> str:
    return shlex.join(["vltrain", "export", str(folder), "--push", repository, *["--public"] * public])


def _exported_already(path: Path) -> Path | None:
    """An export or an adapter, or the export of a run that has finished."""
    from vltrain.checkpoint.folder import ADAPTER_CONFIG_FILE, read_json
    from vltrain.checkpoint.hub import reading

    with reading(path):
        folder = path / "export" if read_json(path / "run.json").get("finished") else path
        return folder if any((folder / name).is_file() for name in ("config.json", ADAPTER_CONFIG_FILE)) else None


def _write(
    checkpoint: Path,
    folder: Path,
    adapter: Path | None,
    dtype: str,
    quantize: str | None,
    model: str | None,
    check: bool,
) -> str:
    """Says what it has written."""
    from vltrain.checkpoint.adapters.opening import OpenedModel
    from vltrain.checkpoint.folder import ADAPTER_CONFIG_FILE
    from vltrain.checkpoint.hub import reading
    from vltrain.platform.device import DTYPES, claim_device
    from vltrain.training.export.exporter import Exporter, quantise_model
    from vltrain.training.export.merging import merge_adapter
    from vltrain.training.export.model_card import write_merged_card
    from vltrain.training.export.replacing import require_empty
    from vltrain.training.run.retention import find_checkpoint

    with reading(checkpoint):
        has_config, is_adapter = ((checkpoint / name).is_file() for name in ("config.json", ADAPTER_CONFIG_FILE))
        is_model = quantize and (has_config or not checkpoint.exists())
    if has_config and not (quantize or is_adapter):
        raise UserError(
            f"{checkpoint} is a whole model already. To push it as it is, give only --push. For another dtype, export "
            "its run or checkpoint."
        )
    targets = [Path(os.path.realpath(path)) for path in (folder, adapter) if path]
    for target in targets:
        _refuse_input(target, checkpoint, *([Path(model)] if model else []))
        require_empty(target)
    if targets[0].is_relative_to(targets[-1]) and adapter:
        raise UserError("the adapter needs a folder of its own, without the export in it. Name another with --adapter.")
    if dtype not in (known := ["auto", *DTYPES]):
        raise UserError(f"unknown dtype '{dtype}'. {suggestion(dtype, known)}")

    if is_model or is_adapter:
        opened = OpenedModel(checkpoint, model)
        if opened.adapter_path and adapter:
            raise UserError(f"{checkpoint} is an adapter already. Drop --adapter.")
        if not opened.adapter_path and (adapter or model):
            raise UserError(f"{checkpoint} is no checkpoint of a run. Drop --adapter and --model.")
        if quantize and not opened.adapter_path:
            quantise_model(opened.base, targets[0], quantize, dtype)
            return f"Quantised to {quantize}."
        merge_adapter(opened, targets[0], dtype, quantize)
        write_merged_card(targets[0], opened.base)
        return f"Merged into {opened.base.name}."

    with reading(checkpoint):
        found = find_checkpoint(checkpoint)
    for target in targets:
        _refuse_among_checkpoints(target, found.path.resolve())
    exporter = Exporter(found, model)
    if adapter and not exporter.has_adapter:
        raise UserError(f"{found.path} was not trained by LoRA, so it has no adapter. Drop --adapter.")
    exporter.write_export(targets[0], claim_device(), dtype, check, quantize, replace=False)
    if adapter:
        exporter.write_adapter(targets[1], replace=False)
    best = f", the best by {found.manifest.best_by}" if found.manifest.best_by else ""
    return f"Exported step {found.manifest.progress.step}{best}."


def _refuse_input(target: Path, *inputs: Path) -> None:
    for path in inputs:
        if os.path.lexists(path) and Path(os.path.realpath(path)).is_relative_to(target):
            raise UserError(f"{target} holds what is to be exported ({path}). Name a new folder for the export.")


def _refuse_among_checkpoints(target: Path, checkpoint: Path) -> None:
    if target.is_relative_to(checkpoint.parent if checkpoint.parent.name == "checkpoints" else checkpoint):
        raise UserError(f"{target} is among a run's checkpoints, which the run may prune. Name a folder elsewhere.")
