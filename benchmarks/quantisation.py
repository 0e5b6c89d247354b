"""What quantisation costs in perplexity, and gains in speed and memory: `python -m benchmarks.quantisation MODEL`."""

import argparse
import json
import math
import multiprocessing
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from itertools import islice
from pathlib import Path
from statistics import fmean, median
from typing import Any

import numpy as np
import psutil
import torch
import torch.nn.functional as F

from benchmarks.support.ratios import ratio_of
from vltrain import Engine
from vltrain.checkpoint.folder import ModelFolder
from vltrain.checkpoint.loading import Weights
from vltrain.data.packing import Segment
from vltrain.engine.core.block_pool import blocks_for
from vltrain.engine.worker.runner import ModelInput
from vltrain.platform.device import claim_device

RECORDS = Path("../shared/data/hh-helpful/validation.jsonl")
_DECODED, _WINDOW = 64, 512


def read_pairs(path: Path, count: int) -> list[dict[str, Any]]:
    with path.open(encoding="utf-8") as lines:
        return list(map(json.loads, islice(lines, count)))


def windows_of(engine: Engine, pairs: list[dict[str, Any]], count: int) -> np.ndarray:
    """Of the preferred replies as running text. A chat model predicts its template's own words very badly."""
    text = "\n\n".join(" ".join(each["chosen"][0]["content"].split()) for each in pairs)
    tokens = engine._service.catalog.base.pipeline.format.tokenizer.encode(text).ids
    return tokens[: count * _WINDOW].reshape(count, _WINDOW)


def perplexity(engine: Engine, windows: np.ndarray) -> float:
    runner, places, losses = engine._service.ranks.first.runner, np.arange(_WINDOW), []
    for tokens in windows:
        logits = runner.run(
            ModelInput([Segment(tokens, np.tile(places, (3, 1)), places[:-1])], [range(blocks_for(_WINDOW))])
        )
        losses.append(F.cross_entropy(logits.cpu(), torch.tensor(tokens[1:])).item())
    return math.exp(fmean(losses))


def decoding_rate(engine: Engine, messages: list[dict[str, Any]]) -> float:
    """Tokens per second, from the first token on."""
    times = [
        time.perf_counter() for _ in engine.stream(messages, max_tokens=_DECODED + 1, temperature=0, ignore_eos=True)
    ]
    return (len(times) - 1) / (times[-1] - times[0])


def loading(model: str, scheme: str | None) -> tuple[int, int, float]:
    """In a fresh process: the weights' bytes, the most that loading added to the host's, and its seconds."""
    weights = Weights(ModelFolder(model), quantisation=scheme)
    before, began = psutil.Process().memory_info().rss, time.perf_counter()
    loaded = weights.load(torch.bfloat16, claim_device())
    held = loaded.quantised_bytes + sum(each.nbytes for each in loaded.parameters())
    return held, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before, time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--schemes", nargs="*", default=["int8", "fp8", "int4", "nf4"])
    parser.add_argument("--records", type=Path, default=RECORDS, help="Pairs with prompt and chosen.")
    parser.add_argument("--windows", type=int, default=8, help="Of 512 tokens, for the perplexity.")
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    pairs, schemes, loads = read_pairs(options.records, 250), [None, *options.schemes], {}
    for scheme in schemes:  # first, since a child's peak starts at its parent's
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            loads[scheme] = process.submit(loading, options.model, scheme).result()
    with Engine(options.model, dtype="float32", kv_cache_tokens=4096) as engine:
        exact = perplexity(engine, windows := windows_of(engine, pairs, options.windows))
    print(f"float32: perplexity {exact:.3f}, over {windows.size:,} tokens", flush=True)
    with ExitStack() as stack:
        settings = {"dtype": "bfloat16", "kv_cache_tokens": 4096, "enable_prefix_caching": False}
        engines = {each: stack.enter_context(Engine(options.model, quantization=each, **settings)) for each in schemes}
        rounds = [
            {scheme: decoding_rate(engine, pair["prompt"][:1]) for scheme, engine in engines.items()}
            for pair in pairs[: options.rounds + 1]
        ][1:]  # the first warms up
        for scheme, engine in engines.items():
            (held, peak, seconds), rates = loads[scheme], [each[scheme] for each in rounds]
            found = perplexity(engine, windows)
            print(
                f"{scheme or 'bfloat16'}: perplexity {found:.3f} ({found / exact - 1:+.1%}); {median(rates):.1f} "
                f"tokens/s, {ratio_of(rates, [each[None] for each in rounds])}; weights {held / 1e6:.0f} MB "
                f"({held / loads[None][0]:.1%}); loading peaks at {peak / 1e6:.0f} MB, in {seconds:.1f} s",
                flush=True,
            )


if __name__ == "__main__":
    main()
