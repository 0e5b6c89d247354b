"""An adapter's whole embedding and head, which other tools resize for the tokens that they add."""

from collections.abc import Callable, Mapping

from torch import Tensor

from vltrain.checkpoint.adapters.lora import MAGNITUDE
from vltrain.checkpoint.folder import ModelFolder
from vltrain.checkpoint.names import EMBEDDING, TIED_HEAD, published_name
from vltrain.errors import UserError


def with_vocabulary_lora_merged(
    tensors: Mapping[str, Tensor], base: ModelFolder, scale: Callable[[str, int], float]
) -> dict[str, Tensor]:
    """PEFT stores an embedding or a head whole beside its LoRA factors, so those can be merged at once."""
    # After a resize, it also stores the insides of a module in modules_to_save: the trained and the earlier weight.
    merged = {
        name.replace(".modules_to_save.", "."): value
        for name, value in tensors.items()
        if ".original_module." not in name
    }
    for names in base.family.layouts:
        embedding, head = (published_name(names, each) for each in (EMBEDDING, TIED_HEAD))
        for name, other, factor in ((embedding, head, "lora_embedding_{}"), (head, embedding, "lora_{}.weight")):
            module = name.removesuffix(".weight")
            factors = [f"{module}.{factor.format(side)}" for side in "AB"]
            if not all(each in merged for each in (name, *factors)):
                continue
            a, b = (merged.pop(each).float() for each in factors)
            if base.config.decoder.tied and len(merged[name]) != base.config.decoder.vocabulary:
                merged.setdefault(other, merged[name])  # PEFT saves only the one that has factors
            weight = (merged[name].T if name == embedding else merged[name]) + b @ a * scale(module, len(a))
            if (magnitude := merged.pop(f"{module}.{MAGNITUDE}", None)) is not None:
                weight *= (magnitude / weight.norm(dim=1))[:, None]
            merged[name] = weight.T if name == embedding else weight
    return merged


def with_own_vocabulary(tensors: Mapping[str, Tensor], folder: ModelFolder, base: ModelFolder) -> ModelFolder:
    """The adapter's `folder`, with as many rows as its embedding and its head have."""
    decoder = folder.config.decoder
    rows = []
    for parameter in (EMBEDDING,) if decoder.score else (EMBEDDING, TIED_HEAD):
        names = {published_name(layout, parameter) for layout in folder.family.layouts} & tensors.keys()
        rows.append(len(tensors[names.pop()]) if names else base.config.decoder.vocabulary)
    if len(set(rows)) > 1:
        raise UserError(
            f"it was trained with a resized vocabulary, but holds only its embedding or its head ({rows[0]} and "
            f"{rows[1]} rows). Save it again with save_embedding_layers=True, or merge it in the tool that trained it."
        )
    return folder if rows[0] == decoder.vocabulary else folder.with_vocabulary(rows[0])
