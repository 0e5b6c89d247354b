"""`vltrain export`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from vltrain.errors import UserError, command_line, suggestion


def export(
    checkpoint: Annotated[
        Path,
        typer.Argument(
            help="A checkpoint, or a run folder for its newest one. With --quantize, also a model.", show_default=False
        ),
    ],
    folder: Annotated[Path, typer.Argument(help="A new folder for the export.", show_default=False)],
    adapter: Annotated[Path | None, typer.Option(help="A new folder for the LoRA adapter as well.")] = None,
    dtype: Annotated[str, typer.Option(help="auto (as the recipe says), float32, bfloat16 or float16.")] = "auto",
    quantize: Annotated[
        Literal["int8", "int4", "fp8"] | None,
        typer.Option(help="Round the decoder, and store it as compressed-tensors."),
    ] = None,
    model: Annotated[str | None, typer.Option(help="Where the run's base model is, if it has moved.")] = None,
    check: Annotated[bool, typer.Option(help="Read it back, and compare a few records with the trainer.")] = True,
) -> None:
    """Make a Hugging Face folder, with LoRA merged, from any checkpoint."""
    with command_line():
        targets = [path.resolve() for path in (folder, adapter) if path]
        for target in targets:
            if target.exists() and (not target.is_dir() or any(target.iterdir())):
                raise UserError(f"{target} already exists. Remove it, or name another folder.")
        if targets[0].is_relative_to(targets[-1]) and adapter:
            raise UserError(
                "the adapter needs a folder of its own, without the export in it. Name another with --adapter."
            )

        from vltrain.platform.device import DTYPES, claim_device
        from vltrain.training.checkpoints import find_checkpoint
        from vltrain.training.exporting import Exporter, quantise_model

        if dtype not in (known := ["auto", *DTYPES]):
            raise UserError(f"unknown dtype '{dtype}'. {suggestion(dtype, known)}")
        if quantize and (not checkpoint.exists() or (checkpoint / "config.json").is_file()):
            if adapter or model:
                raise UserError(f"{checkpoint} is no checkpoint of a run. Drop --adapter and --model.")
            quantise_model(str(checkpoint), targets[0], quantize, dtype)
            print(f"Quantised to {quantize}. Serve it with: python {folder / 'server.py'}")
            return
        exporter = Exporter(found := find_checkpoint(checkpoint), model)
        if adapter and not exporter.has_adapter:
            raise UserError(f"{found.path} was not trained by LoRA, so it has no adapter. Drop --adapter.")
        exporter.write_export(targets[0], claim_device(), dtype, check, quantize)
        if adapter:
            exporter.write_adapter(targets[1])
        print(f"Exported step {found.manifest.progress.step}. Serve it with: python {folder / 'server.py'}")
