"""How long a user waits for `vltrain --help`, and for a warm server's first answer: `python -m benchmarks.start_up`."""

import argparse
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from statistics import median

import httpx

from benchmarks.serving import our_server


def until_help() -> float:
    began = time.perf_counter()
    subprocess.run([sys.executable, "-m", "vltrain.cli", "--help"], check=True, capture_output=True)
    return time.perf_counter() - began


def until_first_answer(model: str) -> float:
    began = time.perf_counter()
    with our_server(model, ()) as url:
        body = {"model": model, "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 2}
        httpx.post(f"{url}/chat/completions", json=body, timeout=None, trust_env=False).raise_for_status()
        return time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    waits: dict[str, Callable[[], float]] = {
        "vltrain --help": until_help,
        "vltrain serve": partial(until_first_answer, parser.parse_args().model),
    }
    for name, wait in waits.items():
        wait()  # fills the caches of files and kernels
        print(f"{name}: {median(wait() for _ in range(3)):.2f} s")


if __name__ == "__main__":
    main()
