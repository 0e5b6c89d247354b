"""Continuous batching: which requests run in a step, how many of their tokens, and in which blocks."""

from collections import deque

import numpy as np

from vltrain.engine.request import Request

BLOCK_TOKENS = 16


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


def slots_of(request: Request, tokens: int) -> np.ndarray:
    """The pool rows of the request's first `tokens` tokens."""
    return (np.array(request.blocks)[:, None] * BLOCK_TOKENS + np.arange(BLOCK_TOKENS)).ravel()[:tokens]


class Scheduler:
    """First come, first served. Every request must fit the pool alone, so the oldest always advances."""

    def __init__(self, blocks: int, max_requests: int, max_tokens: int) -> None:
        self.max_requests, self.max_tokens = max_requests, max_tokens
        self.free = list(reversed(range(blocks)))  # a stack: reusing blocks leaves the rest of a host pool untouched
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []
        self.preemptions = 0

    @property
    def busy(self) -> bool:
        return bool(self.running or self.waiting)

    def add(self, request: Request) -> None:
        self.waiting.append(request)

    def remove(self, request: Request) -> None:
        """Whether finished or abandoned; removing it twice is harmless."""
        for queue in (self.running, self.waiting):
            if request in queue:
                queue.remove(request)
        self.free += reversed(request.blocks)
        request.blocks, request.cached = [], 0

    def schedule(self) -> list[tuple[Request, int]]:
        """Requests, each with the number of its tokens to run now."""
        step: list[tuple[Request, int]] = []
        budget = self.max_tokens
        while budget and (len(step) < len(self.running) or self._admit()):
            request = self.running[len(step)]
            if not self._reserve(request):
                self._preempt(self.running[-1])
                continue
            count = min(request.length - request.cached, budget)
            step.append((request, count))
            budget -= count
        return step

    def _admit(self) -> bool:
        if not self.waiting or len(self.running) >= self.max_requests or not self._reserve(self.waiting[0]):
            return False
        self.running.append(self.waiting.popleft())
        return True

    def _reserve(self, request: Request) -> bool:
        """Blocks for all its tokens so far, so that a prefill never runs out of room halfway."""
        needed = blocks_for(request.length) - len(request.blocks)
        if needed > len(self.free):
            return False
        request.blocks += [self.free.pop() for _ in range(needed)]
        return True

    def _preempt(self, request: Request) -> None:
        """It will compute its tokens again when there is room."""
        self.remove(request)
        self.waiting.appendleft(request)
        self.preemptions += 1
