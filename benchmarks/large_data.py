"""How long a large dataset and an oversized file hold a user up: `python -m benchmarks.large_data`.

Each start is a fresh process that does all that a run does to its data before step 1, imports included.
"""

import argparse
import json
import multiprocessing
import os
import random
import resource
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from time import perf_counter

_WORDS = "the valve pump is open closed rusty near under what why how many bolts seal gauge reads twelve bar".split()


def write_records(path: Path, count: int) -> None:
    chance = random.Random(0)
    with path.open("w") as file:
        for number in range(count):
            question, answer = (" ".join(chance.choices(_WORDS, k=chance.randint(5, 95))) for _ in range(2))
            messages = [{"role": "user", "content": f"{number}: {question}?"}, {"role": "assistant", "content": answer}]
            print(json.dumps({"messages": messages}), file=file)


def start(model: str, path: Path) -> float:
    """Gives the peak memory in MB."""
    from vltrain import Recipe
    from vltrain.training.preparation import open_model, prepare
    from vltrain.training.run.identity import data_sources

    recipe = Recipe.model_validate({"model": model, "output": "unused", "data": {"train": path}})
    data = prepare(recipe, open_model(recipe)).train
    data_sources(data, None)
    data.item(data.plan(8, 0).records_of(1)[0])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6


def refusals(folder: Path) -> dict[str, float]:
    import av
    from PIL import Image

    from vltrain import UserError
    from vltrain.inputs.media.images import ImageSource
    from vltrain.inputs.media.videos import MAX_FILE_FRAMES, VideoFile

    def write_video(name: str, size: tuple[int, int], frames: int) -> VideoFile:
        with av.open(folder / name, "w") as container:
            stream = container.add_stream("libx264", 30, {"preset": "ultrafast"}, width=size[0], height=size[1])
            frame = av.VideoFrame(*size, "yuv420p")
            for frame.pts in range(frames):
                container.mux(stream.encode(frame))
            container.mux(stream.encode())
        return VideoFile(folder / name)

    Image.new("1", (20000, 20000)).save(folder / "large.png")
    media: dict[str, ImageSource | VideoFile] = {
        "an image of 400 million pixels": ImageSource(folder / "large.png"),
        "a video of 8192 x 8192": write_video("large.mp4", (8192, 8192), 2),
        **{
            f"{MAX_FILE_FRAMES + 1:,} frames in {kind}": write_video(f"long.{kind}", (16, 16), MAX_FILE_FRAMES + 1)
            for kind in ("mp4", "mkv")
        },
    }
    seconds = {}
    for name, source in media.items():
        began = perf_counter()
        with suppress(UserError):
            source.check()
            raise SystemExit(f"{name} was taken")
        seconds[name] = perf_counter() - began
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--records", type=int, nargs="*", default=[100_000, 1_000_000])
    options, fresh = parser.parse_args(), partial(ProcessPoolExecutor, 1, multiprocessing.get_context("spawn"))
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["VLTRAIN_DATA_CACHE"] = scratch
        for count in options.records:
            write_records(path := Path(scratch, "records.jsonl"), count)
            for turn in ("first", "second"):
                began = perf_counter()
                with fresh() as process:
                    peak = process.submit(start, options.model, path).result()
                size = f"{count:,} records of {path.stat().st_size / 1e6:.0f} MB"
                print(f"{size}, {turn} start: {perf_counter() - began:.1f} s, {peak:.0f} MB at peak", flush=True)
        for name, seconds in refusals(Path(scratch)).items():
            print(f"Refusing {name}: {seconds:.3f} s")


if __name__ == "__main__":
    main()
