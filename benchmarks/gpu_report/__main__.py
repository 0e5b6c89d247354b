"""What only a GPU can show: `python -m benchmarks.gpu_report --part right|training|serving --output DIR`.

It needs no network. Each case runs in processes of its own, and adds a line to DIR/PART.jsonl and its output to
DIR/PART.log. Without a GPU it rehearses at tiny sizes, and its figures mean nothing.
"""

import argparse
import importlib
import os
import signal
import sys
import tempfile
import time
from pathlib import Path

MINUTES = 8


def main() -> None:
    began = time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--part", required=True, choices=["right", "training", "serving"])
    parser.add_argument("--output", required=True, type=Path)
    parser.add_argument("--only", default="", help="run the cases whose names hold this text, and those they need")
    parser.add_argument("--layers", type=int, help="fewer than published, for a card with less than 80 GB")
    parser.add_argument("--minutes", type=float, default=MINUTES, help="for the part; the time-outs scale with it")
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that the cases under way are ended too

    with tempfile.TemporaryDirectory(prefix="vltrain-report-") as scratch:
        # Asking CUDA itself for a GPU would spoil it for the forked cases.
        os.environ.update(PYTORCH_NVML_BASED_CUDA_CHECK="1", HF_HUB_OFFLINE="1", HF_HUB_DISABLE_PROGRESS_BARS="1")
        os.environ["VLTRAIN_DATA_CACHE"] = str(Path(scratch, "index"))
        from benchmarks.gpu_report.harness.cases import Context
        from benchmarks.gpu_report.harness.runner import Runner

        context = Context(Path(scratch), options.output.absolute(), options.layers)
        runner = Runner(options.part, context, began + 60 * options.minutes, options.minutes / MINUTES)
        with runner.recording_failure():
            part = importlib.import_module(f"{__package__}.{options.part}")  # once, for all cases
            runner.run(part.stages(context), options.only)
    sys.exit(0 if runner.finish() else 1)


if __name__ == "__main__":
    main()
