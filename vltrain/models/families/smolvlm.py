"""SmolVLM2: Idefics3's network, with a processor that also takes video."""

from dataclasses import replace

from vltrain.models.families.idefics3 import IDEFICS3

SMOLVLM = replace(IDEFICS3, processor="smolvlm")
