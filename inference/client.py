"""An example client: `python inference/client.py "What is this?" --image photo.jpg`."""

import argparse
import base64
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from openai import OpenAI


def ask(client: OpenAI, question: str, images: Sequence[Path], max_tokens: int) -> Iterator[str]:
    """The greedy answer, in pieces as they arrive."""
    urls = [f"data:application/octet-stream;base64,{base64.b64encode(path.read_bytes()).decode()}" for path in images]
    content: list[Any] = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    chunks = client.chat.completions.create(
        model=client.models.list().data[0].id,
        messages=[{"role": "user", "content": [*content, {"type": "text", "text": question}]}],
        temperature=0,
        max_tokens=max_tokens,
        stream=True,
    )
    return (chunk.choices[0].delta.content or "" for chunk in chunks)


def main() -> None:
    parser = argparse.ArgumentParser(description="Ask a running server one question.")
    parser.add_argument("question")
    parser.add_argument("--image", type=Path, action="append", default=[], help="may be repeated")
    parser.add_argument("--url", default="http://127.0.0.1:8000/v1")
    parser.add_argument("--max-tokens", type=int, default=256)
    options = parser.parse_args()
    key = os.environ.get("VLTRAIN_API_KEY") or os.environ.get("VLLM_API_KEY") or "none"
    client = OpenAI(base_url=options.url, api_key=key.strip())
    for piece in ask(client, options.question, options.image, options.max_tokens):
        print(piece, end="", flush=True)
    print()


if __name__ == "__main__":
    main()
