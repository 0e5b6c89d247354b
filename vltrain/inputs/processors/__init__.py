"""How each family cuts up its media and writes them into the prompt."""

from vltrain.inputs.processors.base import Processor
from vltrain.inputs.processors.idefics3 import Idefics3Processor

PROCESSORS: dict[str, type[Processor]] = {
    "text": Processor,
    "idefics3": Idefics3Processor,
}
