"""An engine's further rank, with the stand-ins that its first has: weights made on the device, and a shared card."""

import os
import sys
from multiprocessing.connection import Connection
from unittest.mock import patch

from benchmarks.gpu_report.harness.processes import sharing_variables
from benchmarks.gpu_report.models import make_weights_on_the_device
from vltrain.engine.worker import rank, ranks
from vltrain.platform.device import claim_device, device_count


def allow_ranks(count: int) -> None:
    """Call it before an engine starts. With too few cards, the product itself would refuse."""

    def claim(number: int) -> object:
        os.environ.update(sharing_variables(number, count, cards))
        return claim_device(number % (cards or count))

    cards, os.environ["VLTRAIN_REPORT_RANKS"] = device_count(), str(count)
    patch.object(rank, "claim_device", claim).start()
    patch.object(ranks, "require_devices").start()
    patch.object(ranks, "__name__", __spec__.name).start()  # the module that it starts as each further rank


if __name__ == "__main__":
    allow_ranks(int(os.environ["VLTRAIN_REPORT_RANKS"]))
    make_weights_on_the_device()
    ranks._follow(Connection(int(sys.argv[1])))
