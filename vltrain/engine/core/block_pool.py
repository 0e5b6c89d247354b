"""The KV pool's blocks: who holds each, and which prefix it stands for."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence

BLOCK_TOKENS = 16


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


class BlockPool:
    """A full block has a key, which covers all that comes before it too. Let go, it stays until its room is needed."""

    def __init__(self, count: int) -> None:
        self.count = count
        self._free = list(reversed(range(count)))  # a stack: reusing blocks leaves the rest of a host pool untouched
        self._idle: OrderedDict[int, None] = OrderedDict()  # with a key but no holder; the first goes first
        self._holders: dict[int, int] = {}
        self._by_key: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}

    @property
    def held(self) -> int:
        return len(self._holders)

    def find(self, keys: Iterable[bytes]) -> list[int]:
        """The blocks of the longest known prefix."""
        found = []
        for key in keys:
            if key not in self._by_key:
                break
            found.append(self._by_key[key])
        return found

    def take(self, new: int, found: Sequence[int] = ()) -> list[int] | None:
        """The `found` blocks and `new` more, or nothing if there isn't room."""
        if self.held + sum(block in self._idle for block in found) + new > self.count:
            return None
        for block in found:
            self._idle.pop(block, None)
        blocks = [*found, *(self._free.pop() if self._free else self._evict() for _ in range(new))]
        for block in blocks:
            self._holders[block] = self._holders.get(block, 0) + 1
        return blocks

    def _evict(self) -> int:
        block, _ = self._idle.popitem(last=False)
        del self._by_key[self._keys.pop(block)]
        return block

    def publish(self, block: int, key: bytes) -> None:
        if key not in self._by_key:
            self._by_key[key], self._keys[block] = block, key

    def unpublish(self, keys: Iterable[bytes]) -> None:
        """Their holders keep the blocks, but nobody else finds them."""
        for block in [self._by_key.pop(key) for key in keys if key in self._by_key]:
            del self._keys[block]
            if block in self._idle:
                del self._idle[block]
                self._free.append(block)

    def release(self, blocks: Sequence[int]) -> None:
        for block in reversed(blocks):  # a prefix's end is evicted before its beginning
            self._holders[block] -= 1
            if not self._holders[block]:
                del self._holders[block]
                if block in self._keys:
                    self._idle[block] = None
                else:
                    self._free.append(block)

    def forget(self) -> None:
        self._free += self._idle
        for table in (self._idle, self._by_key, self._keys):
            table.clear()
