"""The supported families, by the `model_type` of their config.json."""

from vltrain.models.families import idefics3, llama
from vltrain.models.family import Family

FAMILIES: dict[str, Family] = {
    "llama": llama.LLAMA,
    "idefics3": idefics3.IDEFICS3,
}
