"""A model with its decoder's projections quantised, in the compressed-tensors format."""

import logging
import re
from collections.abc import Callable, Collection
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from vltrain.checkpoint.export import keeping_update, write_export
from vltrain.checkpoint.folder import ModelFolder
from vltrain.checkpoint.loading import Weights, some_of
from vltrain.checkpoint.names import EMBEDDING
from vltrain.checkpoint.quantisation.format import words_for
from vltrain.checkpoint.quantisation.matrix import QuantisedMatrix
from vltrain.checkpoint.quantisation.schemes import INT4_GROUP
from vltrain.checkpoint.tensor_file import Pending
from vltrain.errors import UserError

logger = logging.getLogger(__name__)

_LAYOUTS: dict[str, tuple[str, dict[str, Any]]] = {
    "int8": ("pack-quantized", {"type": "int", "num_bits": 8, "strategy": "channel"}),
    "int4": ("pack-quantized", {"type": "int", "num_bits": 4, "strategy": "group", "group_size": INT4_GROUP}),
    "fp8": ("naive-quantized", {"type": "float", "num_bits": 8, "strategy": "channel"}),
}


def write_quantised(target: Path, source: ModelFolder, scheme: str, dtype: torch.dtype) -> None:
    """With the weights that `--quantization` gives at load time."""
    if source.quantisation:
        raise UserError(f"{source.name} is quantised with {source.quantisation.method} already. Name its source.")
    weights, (layout, arguments) = Weights(source, quantisation=scheme), _LAYOUTS[scheme]
    wanted = [each for each in weights.stored.values() if each.pieces[0].parameter in weights.quantised]
    group = arguments.get("group_size", 1)
    quantised = {each.name for each in wanted if len(each.shape) == 2 and each.shape[1] % group == 0}
    if any(each.expert is not None and each.name not in quantised for each in wanted):  # transformers wants all of them
        raise UserError(
            f"the experts' rows aren't whole groups of {group}, so they can't be stored as {scheme}. Use int8, or "
            f"serve a plain export with --quantization {scheme}."
        )
    if left := [each.name for each in wanted if each.name not in quantised]:
        fault = f"the format has no place for stacked experts, or for rows that aren't whole groups ({some_of(left)})"
        if not quantised:
            raise UserError(f"nothing can be stored as {scheme}: {fault}. Serve it with --quantization {scheme}.")
        logger.warning(
            "Some weights stay unquantised: %s. --quantization %s on a plain export covers all.", fault, scheme
        )

    matrix_of = lru_cache(maxsize=1)(lambda name: weights.matrix(weights.stored[name]))
    tensors: dict[str, Pending] = {}
    for name, shape in weights.shapes.items():
        if name in quantised:
            leaves = _leaves(partial(matrix_of, name), shape, arguments)
            tensors |= {f"{name.removesuffix('.weight')}.{leaf}": each for leaf, each in leaves.items()}
        else:
            tensors[name] = Pending(shape, partial(weights.read, name))
            if source.settings:  # a tied head's copy must stay equal to the embedding
                seed = weights.name_of(EMBEDDING) if name == weights.tied_copy else name
                tensors[name] = keeping_update(tensors[name], dtype, seed)
    plain = [name for name, shape in weights.shapes.items() if len(shape) == 2 and name not in quantised]
    settings = {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": layout,
        "config_groups": {
            "group_0": {"targets": ["Linear"], "format": layout, "weights": {**arguments, "symmetric": True}}
        },
        "ignore": ["lm_head", *_patterns(plain, quantised)],
    }
    write_export(target, tensors, source, dtype, {}, settings)
    Weights(ModelFolder(target))  # all names and shapes, as a server would check them


def _leaves(
    matrix: Callable[[], QuantisedMatrix], shape: tuple[int, ...], arguments: dict[str, Any]
) -> dict[str, Pending]:
    (rows, columns), bits = shape, arguments["num_bits"]
    scales = Pending((rows, columns // arguments.get("group_size", columns)), lambda: matrix().scales)
    if arguments["type"] == "float":
        kind = torch.float8_e4m3fn
        return {"weight": Pending(shape, lambda: matrix().qweight.view(kind), kind), "weight_scale": scales}

    def words() -> Tensor:
        own = matrix().qweight
        stream = own[:, ::2] | own[:, 1::2] << 4 if bits == 4 else own ^ 128
        return torch.cat([stream, stream.new_zeros(rows, -stream.shape[1] % 4)], 1).view(torch.int32)

    return {
        "weight_packed": Pending((rows, words_for(columns, bits)), words, torch.int32),
        "weight_scale": scales,
        "weight_shape": Pending((2,), lambda: torch.tensor(shape), torch.int64),
    }


def _patterns(plain: Collection[str], quantised: Collection[str]) -> list[str]:
    """By their endings, since transformers puts some families' modules under other parents than their files do."""
    taken, patterns = "\n".join(f".{name.removesuffix('.weight')}" for name in quantised) + "\n", set()
    for name in plain:
        parts = name.removesuffix(".weight").split(".")
        endings = (".".join(parts[first:]) for first in reversed(range(len(parts))) if not parts[first].isdigit())
        own = next(ending for ending in endings if f".{ending}\n" not in taken)
        patterns.add(f"re:(.*\\.)?{re.escape(own)}$")
    return sorted(patterns)
