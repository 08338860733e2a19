"""Ties the prefix index's keys to an engine's KV blocks, to tell which keys an eviction ends.

A key stands for a prompt up to some share of its text. Its *anchor* is the engine's block at that
share of the prompt's tokens, recognised by its last tokens when the engine stores it during the
request. So nothing rests on how an engine hashes, or on having heard of a block's parents.

    text    |  key 0  |  key 1  |  key 2  |..|
    tokens  |   | a |   |   | a |   | a |   |.|        a: anchor

Shares are approximate, so a key is gone only once nothing rests on it: no anchor, no deeper key,
and no request in flight. A system prompt thus outlives any one of the conversations behind it.
"""

from array import array
from collections import Counter, OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field

from headway.engines.kv_events import Event
from headway.prefix import Blocks

# As many keys as the index holds for a replica. With their anchors they take about 30 MB.
MAX_KEYS = 32_768
_WINDOW_TOKENS = 16  # by which an anchor is recognised; smaller blocks are joined
_TOKEN_BYTES = array("I").itemsize
_WINDOW_BYTES = _WINDOW_TOKENS * _TOKEN_BYTES
_MAX_KEYS_PER_ANCHOR = 8
_MAX_TAILS = 4096
# Other kinds of layer give up blocks while the prompt is still cached.
_WHOLE_PROMPT_KINDS = (None, "full_attention", "mla_attention", "sink_full_attention")

_Hash = int | bytes
_Place = tuple[int, str | None, int | None]  # rank, medium and group of layers


@dataclass(slots=True, eq=False)
class _Key:
    key: int
    parent: "_Key | None"
    supports: int = 0
    # Only what was seen to go is reported. The rest may have been cached before anyone listened.
    was_evicted: bool = False


@dataclass(slots=True, eq=False)
class _Anchor:
    keys: set[_Key] = field(default_factory=set)
    copies: Counter[_Place] = field(default_factory=Counter)


@dataclass(slots=True, eq=False)
class Prompt:
    """One that the engine is working on."""

    blocks: Blocks
    deepest: _Key
    tokens: bytes = b""  # until the size of the engine's blocks is known
    windows: dict[bytes, _Key] = field(default_factory=dict)


class Ledger:
    def __init__(self, max_keys: int = MAX_KEYS) -> None:
        self._max_keys = max_keys
        self._keys: dict[int, _Key] = {}
        self._anchors: OrderedDict[_Hash, _Anchor] = OrderedDict()  # oldest first
        self._unplaced: set[Prompt] = set()
        self._awaited: dict[bytes, Counter[_Key]] = {}
        self._tails: OrderedDict[_Hash, bytes] = (
            OrderedDict()
        )  # last tokens of chains that may grow
        self._block_tokens = 0
        self._gone: list[int] | None = []

    def begin(self, blocks: Blocks) -> Prompt:
        """`blocks` has at least one key. Every prompt must be given to `end`."""
        keys, known = blocks.keys, len(blocks.keys)
        while known and keys[known - 1] not in self._keys:
            known -= 1
        deepest = self._keys[keys[known - 1]] if known else None
        for key in keys[known:]:
            if deepest:
                deepest.supports += 1
            deepest = self._keys[key] = _Key(key, deepest)
        assert deepest
        deepest.supports += 1
        return Prompt(blocks, deepest)

    def tokenised(self, prompt: Prompt, tokens: Sequence[int]) -> None:
        try:
            prompt.tokens = array("I", tokens).tobytes()
        except OverflowError:
            return
        self._unplaced.add(prompt)

    def end(self, prompt: Prompt) -> None:
        self._unplaced.discard(prompt)
        for window, key in prompt.windows.items():
            waiting = self._awaited[window]
            waiting[key] -= 1
            if not waiting[key]:
                del waiting[key]
            if not waiting:
                del self._awaited[window]
        self._let_go(prompt.deepest)

    def take_gone(self) -> list[int] | None:
        """The keys that have gone since the last call. `None` is all, known here or not."""
        gone, self._gone = self._gone, []
        return gone and [key for key in gone if key not in self._keys]  # unless sent again since

    def hear(self, rank: int, event: Event) -> None:
        place = (rank, event.medium, event.group_idx)
        if event.type == "BlockStored" and event.kv_cache_spec_kind in _WHOLE_PROMPT_KINDS:
            self._recognise(event)
            for block in self._anchors.keys() & event.block_hashes:
                self._anchors[block].copies[place] += 1
            while self._anchors and max(len(self._anchors), len(self._keys)) > self._max_keys:
                for key in self._anchors.popitem(last=False)[1].keys:
                    self._let_go(key)
        elif event.type == "BlockRemoved":
            for block in event.block_hashes:
                if (anchor := self._anchors.get(block)) and place in anchor.copies:
                    anchor.copies -= Counter([place])
                    self._drop_if_lost(block, anchor)
        elif event.type == "AllBlocksCleared":
            for block, anchor in list(self._anchors.items()):
                anchor.copies = Counter({p: n for p, n in anchor.copies.items() if p[0] != rank})
                self._drop_if_lost(block, anchor)
            if not self._anchors:
                self._gone = None

    def _recognise(self, event: Event) -> None:
        size, hashes = event.block_size, event.block_hashes
        if not hashes or size < 1 or len(event.token_ids) != size * len(hashes):
            return  # a copy in another tier may come without its tokens
        self._block_tokens = max(self._block_tokens, size)  # a last block may be short
        while self._unplaced:
            self._place(self._unplaced.pop())
        parent = event.parent_block_hash
        before = b"" if parent is None else self._tails.pop(parent, b"")
        tokens = before + array("I", event.token_ids).tobytes()
        end = len(before)
        for block in hashes:
            end += size * _TOKEN_BYTES
            if keys := self._awaited.get(tokens[max(0, end - _WINDOW_BYTES) : end]):
                self._tie(block, keys)
        if size < _WINDOW_TOKENS:
            self._tails[hashes[-1]] = tokens[-_WINDOW_BYTES:]
            if len(self._tails) > _MAX_TAILS:
                self._tails.popitem(last=False)

    def _place(self, prompt: Prompt) -> None:
        tokens, prompt.tokens = prompt.tokens, b""
        block_bytes = self._block_tokens * _TOKEN_BYTES
        for depth, key in enumerate(prompt.blocks.keys, 1):
            end = int(len(tokens) * prompt.blocks.share(depth)) // block_bytes * block_bytes
            if end >= _WINDOW_BYTES:  # of keys that share an anchor, the deepest holds up the rest
                prompt.windows[tokens[end - _WINDOW_BYTES : end]] = self._keys[key]
        for window, awaiting in prompt.windows.items():
            self._awaited.setdefault(window, Counter())[awaiting] += 1

    def _tie(self, block: _Hash, keys: Counter[_Key]) -> None:
        anchor = self._anchors.setdefault(block, _Anchor())
        for key in keys:
            if len(anchor.keys) >= _MAX_KEYS_PER_ANCHOR:
                return
            if key not in anchor.keys:
                anchor.keys.add(key)
                key.supports += 1
                key.was_evicted = False

    def _drop_if_lost(self, block: _Hash, anchor: _Anchor) -> None:
        if not anchor.copies:
            del self._anchors[block]
            for key in anchor.keys:
                key.was_evicted = True
                self._let_go(key)

    def _let_go(self, key: _Key | None) -> None:
        """A key with no anchor of its own goes with the last that rested on it."""
        was_evicted = False
        while key:
            key.supports -= 1
            if key.supports:
                return
            del self._keys[key.key]
            was_evicted |= key.was_evicted
            if was_evicted and self._gone is not None:
                self._gone.append(key.key)
            key = key.parent

    def check_integrity(self, in_flight: Sequence[Prompt]) -> None:
        """Each key's count equals what rests on it, and nothing else is kept."""
        resting = Counter(prompt.deepest for prompt in in_flight)
        resting.update(key.parent for key in self._keys.values() if key.parent)
        resting.update(key for anchor in self._anchors.values() for key in anchor.keys)
        assert resting == {key: key.supports for key in self._keys.values()}
        assert all(anchor.copies for anchor in self._anchors.values())
        assert self._awaited.keys() == {window for each in in_flight for window in each.windows}
