"""The end of a run: the adapter and the export, checked before they take their names."""

from collections import deque
from pathlib import Path

import numpy as np
import torch

from vltrain.checkpoint.adapter import gather_adapter
from vltrain.checkpoint.export import Reader, merged_tensors, write_export
from vltrain.checkpoint.folder import ModelFolder
from vltrain.checkpoint.loading import Weights
from vltrain.checkpoint.lora import LoraSettings
from vltrain.data.dataset import Dataset
from vltrain.errors import UserError
from vltrain.inputs.pipeline import Pipeline
from vltrain.models.model import Model
from vltrain.training.preparation import Materials
from vltrain.training.world import World


def export_run(
    run: Path,
    model: Model,
    weights: Weights,
    read: Reader,
    lora: LoraSettings | None,
    dtype: torch.dtype,
    materials: Materials,
    world: World,
) -> None:
    """Every rank helps to gather; rank 0 writes. The export is renamed last, since it marks the run as finished."""
    adapter = gather_adapter(model, weights, lora, read) if lora else None
    tensors = merged_tensors(model, weights, read)

    def write() -> None:
        try:
            if adapter:
                adapter.write(run / "adapter.partial")
                (run / "adapter.partial").rename(run / "adapter")
            write_export(run / "export.partial", tensors, weights.folder, dtype, materials.export_files)
        except OSError as error:
            raise UserError(
                f"the export can't be written to {run} ({error}). Free some space, or choose another output."
            ) from None
        _check(run / "export.partial", materials.train)
        (run / "export.partial").rename(run / "export")

    def take_part() -> None:
        try:
            if world.rank == 0:
                write()
        finally:
            deque(tensors, maxlen=0)  # the gathers must run to their end on every rank, whatever befell the writer

    world.together(take_part)


def _check(export: Path, data: Dataset) -> None:
    """Open the export as a server would: all names and shapes, and the same tokens for a training record."""
    folder = ModelFolder(export)
    Weights(folder)
    conversation = data.record(0).conversation()
    trained, served = (pipeline.encode_example(conversation) for pipeline in (data.pipeline, Pipeline(folder)))
    if not (np.array_equal(trained.tokens, served.tokens) and np.array_equal(trained.positions, served.positions)):
        raise RuntimeError(f"{export} prepares {data.record(0).where} differently from training")
