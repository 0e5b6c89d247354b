"""Time and memory at ten times the usual size: `python -m benchmarks.growth`.

The model is a Qwen2.5-VL with two narrow layers, so that what grows faster than the work can't hide behind its matmuls.
Each case runs in a fresh process. Memory is how far it raised the resident size above that of a warm start.
"""

import argparse
import io
import json
import multiprocessing
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch
from PIL import Image

from benchmarks.support.ceilings import seconds_of
from vltrain import Engine, Recipe
from vltrain.training.profiling import peak_memory

RECORD_TOKENS = 256
Work = Callable[[int], Any]  # of a size


def _recipe(folder: Path, records: int, **train: int) -> Recipe:
    path = Path(tempfile.mkdtemp(dir=folder))
    with (path / "train.jsonl").open("w") as file:
        for number in range(records):
            turns = {"user": f"{number:x>{RECORD_TOKENS - 37}}", "assistant": "y" * 16}  # a token for each byte
            print(
                json.dumps({"messages": [{"role": role, "content": text} for role, text in turns.items()]}), file=file
            )
    sections = {"data": {"train": path / "train.jsonl"}, "train": {"steps": 1, **train}}
    return Recipe.model_validate({"model": folder / "model", "output": path / "run", **sections})


def _fit(recipe: Recipe) -> None:
    from vltrain.training.job import open_job

    with open_job(recipe) as job:
        job.fit()


def records_in_a_dataset(folder: Path) -> Work:
    """From reading the file to the end of the first step."""
    return lambda count: _fit(_recipe(folder, count))


def tokens_in_a_pack(folder: Path) -> Work:
    """One step, in one micro-batch."""
    return lambda count: _fit(
        _recipe(folder, count // RECORD_TOKENS + 1, batch_size=count, micro_batch_tokens=2 * count)
    )


def images_in_a_prompt(folder: Path) -> Work:
    """New ones of 224 px. The prompt's attention does grow with the square of its length."""
    engine, chance = Engine(folder / "model", kv_cache_tokens=16384), np.random.default_rng(0)

    def part() -> dict[str, Any]:
        Image.fromarray(chance.integers(0, 256, (224, 224, 3), dtype=np.uint8)).save(file := io.BytesIO(), "JPEG")
        return {"type": "image", "image": file.getvalue()}

    return lambda count: engine.chat([[{"role": "user", "content": [part() for _ in range(count)]}]], max_tokens=1)


def queued_requests(folder: Path) -> Work:
    """All arrive at once. Every third one is given up while it waits, the newest first."""
    from vltrain.engine.options import EngineOptions
    from vltrain.engine.service import Service
    from vltrain.inputs.conversation import Turn

    service = Service(folder / "model", EngineOptions(kv_cache_tokens=16384))
    served = service.catalog.base
    sampling = served.sampling({"max_tokens": 8, "temperature": 0, "ignore_eos": True})

    def drain(count: int) -> None:
        prompts = (served.prompt([Turn("user", (f"Question {number}",))], sampling) for number in range(count))
        requests = [each for prompt in prompts for each in served.requests(prompt, sampling, [lambda _: None])]
        service.engine.submit(requests)
        service.engine.abort(requests[::-3])
        while service.engine.busy:
            service.engine.step()

    return lambda count: service.loop.call(lambda: drain(count))


USUAL = {records_in_a_dataset: 2000, tokens_in_a_pack: 4096, images_in_a_prompt: 8, queued_requests: 1000}


def measured(case: Callable[[Path], Work], folder: Path, size: int) -> tuple[float, float]:
    """Seconds and MB."""
    work = case(folder)
    work(2)
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    before = peak_memory(cpu := torch.device("cpu"))
    seconds = median(seconds_of(lambda: work(size)) for _ in range(3))
    return seconds, (peak_memory(cpu) - before) / 1e6


def main() -> None:
    from benchmarks.support.random_models import narrow_vision_model

    argparse.ArgumentParser(description=__doc__).parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for part in narrow_vision_model():
            part.save_pretrained(Path(scratch, "model"))
        for case, usual in USUAL.items():
            figures = []
            for size in (usual, 10 * usual):
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                    seconds, megabytes = process.submit(measured, case, Path(scratch), size).result()
                figures.append(f"{size:,} in {seconds:.2f} s and {megabytes:.0f} MB")
            print(f"{case.__name__.replace('_', ' ')}: {'; '.join(figures)}", flush=True)


if __name__ == "__main__":
    main()
