"""How long a large dataset and an oversized file hold a user up: `python -m benchmarks.large_data`.

Each start is a fresh process that does all that a run does to its data before step 1, imports included. With
`--against FOLDER`, the first start of another checkout is timed on the same files.
"""

import argparse
import io
import json
import os
import random
import resource
import subprocess
import sys
import tempfile
from contextlib import suppress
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


def write_image_records(path: Path, count: int) -> None:
    """Each has a JPEG file of its own, of about 20 kB."""
    from PIL import Image

    chance, contents = random.Random(0), []
    for _ in range(200):
        size = chance.randint(320, 640), chance.randint(240, 480)
        Image.frombytes("RGB", (24, 24), chance.randbytes(24 * 24 * 3)).resize(size).save(jpeg := io.BytesIO(), "JPEG")
        contents.append(jpeg.getvalue())
    with path.open("w") as file:
        for number in range(count):
            (image := path.parent / f"images/{number // 1000}/{number}.jpg").parent.mkdir(parents=True, exist_ok=True)
            image.write_bytes(chance.choice(contents))
            question, answer = (" ".join(chance.choices(_WORDS, k=chance.randint(5, 30))) for _ in range(2))
            messages = [{"role": "user", "content": f"<image>{question}?"}, {"role": "assistant", "content": answer}]
            print(json.dumps({"messages": messages, "images": [str(image.relative_to(path.parent))]}), file=file)


def start(model: str, path: str) -> None:
    """Prints the seconds that the imports took, and this process's peak memory in MB."""
    began = perf_counter()
    from vltrain import Recipe
    from vltrain.training.run.identity import data_sources
    from vltrain.training.starting.preparation import open_model, prepare

    imports = perf_counter() - began
    recipe = Recipe.model_validate({"model": model, "output": "unused", "data": {"train": path}})
    data = prepare(recipe, open_model(recipe)).train
    data_sources(data, None)
    data.item(data.plan(8, 0).records_of(1)[0])
    print(imports, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6, flush=True)


def time_start(name: str, model: str, path: Path, code: Path = Path(__file__).parents[1]) -> None:
    """`code` is the checkout whose vltrain is used."""
    variables = {**os.environ, "PYTHONPATH": str(code.resolve()), "VLTRAIN_DATA_CACHE": str(path.parent / "cache")}
    began, command = perf_counter(), [sys.executable, __file__, "--start", model, str(path)]
    with subprocess.Popen(command, env=variables, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout
        line, seconds = process.stdout.readline(), perf_counter() - began  # a run would now go on, and not exit
    if process.returncode:
        raise SystemExit(f"{name} has failed")
    imports, peak = map(float, line.split())
    print(f"{name}: {seconds:.1f} s, with {imports:.1f} s of imports; {peak:.0f} MB at peak", flush=True)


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
    parser.add_argument("--records", type=int, nargs="*", default=[100_000, 1_000_000], help="counts of text records")
    parser.add_argument("--image-model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--image-records", type=int, nargs="*", default=[100_000])
    parser.add_argument("--against", type=Path, help="another checkout, whose first start is timed too")
    parser.add_argument("--start", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.start:
        return start(*options.start)
    kinds = [("text", options.model, write_records, count) for count in options.records]
    kinds += [("image", options.image_model, write_image_records, count) for count in options.image_records]
    for kind, name, write, count in kinds:
        from vltrain.checkpoint.folder import ModelFolder

        model, what = str(ModelFolder(name).path), f"{count:,} {kind} records"  # so that no start waits for the hub
        with tempfile.TemporaryDirectory() as scratch:
            write(path := Path(scratch, "records.jsonl"), count)
            os.sync()
            if options.against:
                time_start(f"{what}, first start of {options.against}", model, path, options.against)
            for turn in ("first", "second"):
                time_start(f"{what}, {turn} start", model, path)
            if kind == "image":
                image = Path(scratch, f"images/{(count - 1) // 1000}/{count - 1}.jpg")  # the last to be looked at
                image.write_bytes(Path(scratch, "images/0/0.jpg").read_bytes())
                time_start(f"{what}, after one image has changed", model, path)
            path.write_text(path.read_text().split("\n", 1)[1])
            time_start(f"{what}, after one line is removed", model, path)
    with tempfile.TemporaryDirectory() as scratch:
        for name, seconds in refusals(Path(scratch)).items():
            print(f"Refusing {name}: {seconds:.3f} s")
    return None


if __name__ == "__main__":
    main()
