"""A rank's share of new weights, read and checked whole before any of it replaces the old."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from vltrain.checkpoint.folder import ModelFolder
from vltrain.checkpoint.loading import Weights
from vltrain.engine.options import EngineOptions
from vltrain.errors import UserError, located
from vltrain.models.model import Model
from vltrain.ops.linear import Weight
from vltrain.ops.quantised import Quantised
from vltrain.platform.device import memory
from vltrain.platform.paths import cause_and_cure


@contextmanager
def update_faults(model: str) -> Iterator[None]:
    """Its files may hold anything, or change while they are read, and a running server must outlive that."""
    try:
        yield
    except UserError:
        raise
    except OSError as error:
        raise UserError(f"{model} can't be read {cause_and_cure(error)}.") from None
    except Exception as error:
        raise UserError(f"{model} can't be loaded ({error!r:.200}). Check its files, and send it again.") from None


class WeightUpdate:
    """It waits in host memory, safe from later changes to the files. What has no room there is read twice."""

    def __init__(self, path: str, model: Model, options: EngineOptions) -> None:
        self._model, self._like = model, model.decoder.norm.weight
        self._values: dict[str, Weight | None] = {}
        room = memory(torch.device("cpu"))[0] // (2 * options.ranks)
        with update_faults(path):
            self.folder = ModelFolder(path)
            self._weights = weights = Weights(self.folder, model.mesh, options.quantization)
            if self.folder.config != model.config:
                raise UserError(f"{path} changed while it was being read. Send it again once it is written.")
            with located(path):
                for name in (name for name, _ in weights.skeleton.named_parameters() if model.holds(name)):
                    value = weights.checked(name, self._like.dtype)
                    self._values[name] = value if (room := room - value.nbytes) >= 0 else None

    def apply(self) -> None:
        """In place, so that the device needs no room for two models."""
        while self._values:
            name, value = self._values.popitem()
            try:
                value = self._weights.checked(name, self._like.dtype) if value is None else value
            except UserError as error:  # the files have changed since, and the engine must not go on
                raise RuntimeError(f"the weights are only partly replaced: {error}") from None
            if isinstance(value, Quantised):
                value = value.changed(lambda tensor: tensor.to(self._like.device))
            self._model.value_of(name).copy_(value)  # type: ignore[arg-type]
