"""Block keys from the ways in which traces say what prompts have in common."""

import re
from collections.abc import Hashable, Iterable, Mapping, Sequence
from itertools import accumulate
from typing import Any

from headway.errors import InputError
from headway.workload.cells import Column, is_missing
from headway.workload.model import Call

MOONCAKE_BLOCK_TOKENS = 512
_BLOCK_SIZES = [1 << power for power in range(15)]
_PIECE_ORDER = ("sys_prompt", "passages_ids", "history", "web_search", "user_input")
_NOT_IDS = "not a list of ids. Correct or remove the row."


class _Chains:
    """Gives one key to each run of ids from a prompt's start, since in some traces an id names
    only its own block, whatever came before."""

    def __init__(self) -> None:
        self._keys: dict[tuple[int, Hashable], int] = {}

    def keys(self, ids: Iterable[Hashable]) -> list[int]:
        known, key = self._keys, -1
        return [key := known.setdefault((key, block), len(known)) for block in ids]


def add_block_keys(
    calls: Sequence[Call], column: Column, block_tokens: int | None, notes: list[str]
) -> int:
    """For an id to each block, as in Mooncake's traces. Returns the size of a block."""
    chains = _Chains()
    for row, (call, ids) in enumerate(zip(calls, column.cells, strict=True)):
        if isinstance(ids, str):
            if "..." in ids or "\u2026" in ids:
                raise column.error(row, "shortened with dots. Save the file with all the ids.")
            # A list, in a cell of a CSV file.
            ids = () if is_missing(ids) else re.findall(r"[\w-]+", ids)
        try:
            call.keys = chains.keys(() if ids is None else ids)
        except TypeError:
            raise column.error(row, _NOT_IDS) from None
    size = block_tokens or _block_size(calls, column.source, notes)
    for row, call in enumerate(calls):
        if call.keys and (len(call.keys) - 1) * size >= call.input_tokens:
            raise column.error(
                row,
                f"too many ids for {call.input_tokens:,} tokens in blocks of {size}. Correct the "
                "row, or give the size of a block with --block-tokens.",
            )
    return size


def _block_size(calls: Sequence[Call], source: str, notes: list[str]) -> int:
    """The size that gives each prompt its number of ids, with or without a short last block."""
    prompts = {(call.input_tokens, len(call.keys)) for call in calls if call.keys}
    fitting = [
        size
        for size in _BLOCK_SIZES
        if all((ids - 1) * size < tokens < (ids + 1) * size for tokens, ids in prompts)
    ]
    if not fitting:
        notes.append(
            "No size of block fits the number of 'hash_ids' in every row, so each is taken to "
            f"stand for {MOONCAKE_BLOCK_TOKENS} tokens. --block-tokens gives another size."
        )
    if not fitting or MOONCAKE_BLOCK_TOKENS in fitting:
        return MOONCAKE_BLOCK_TOKENS
    if len(fitting) > 1:
        raise InputError(
            f"{source}: an id in 'hash_ids' could stand for {fitting[0]} or {fitting[1]} tokens. "
            "Give the size of a block with --block-tokens."
        )
    return fitting[0]


def add_piece_keys(calls: Sequence[Call], column: Column, tokens_of: Mapping[str, int]) -> int:
    """For an id to each piece of content, as in RAGPulse. Pieces of unknown length share what
    the others leave of their prompt. Returns how many prompts have such pieces."""
    chains, guessed = _Chains(), 0
    for row, (call, lists) in enumerate(zip(calls, column.cells, strict=True)):
        try:
            pieces = [piece_name(piece) for kind in _PIECE_ORDER for piece in lists.get(kind) or ()]
        except (TypeError, AttributeError):
            raise column.error(row, "not lists of ids. Correct or remove the row.") from None
        sizes = [tokens_of.get(piece) for piece in pieces]
        spare = max(0, call.input_tokens - sum(filter(None, sizes))) // (sizes.count(None) or 1)
        guessed += None in sizes
        ends = accumulate(spare if size is None else size for size in sizes)
        call.keys, call.ends = chains.keys(pieces), [min(end, call.input_tokens) for end in ends]
    return guessed


def piece_name(piece: Any) -> str:
    return str(piece).removesuffix(".0")
