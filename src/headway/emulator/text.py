"""The emulated model's language: its tokens, its chat template, and the one answer that it knows.

A token is four bytes of UTF-8, and its id is those bytes as a little-endian number. So a prompt is
held as bytes whether it came as text or as ids, and nothing needs a vocabulary.
"""

import struct
from collections.abc import Sequence

from xxhash import xxh64_intdigest

from headway.prefix import Blocks

TOKEN_BYTES = 4
MAX_TOKEN_ID = 2**32 - 1
NATURAL_ANSWER_TOKENS = 256

_OPENING = b"[Emulated: no model wrote this.]"
_OPENING_TOKENS = len(_OPENING) // TOKEN_BYTES
_NUMBERS = [b" %03d" % ((index + 1) % 1000) for index in range(1000)]
_LEAST_KEY_TOKENS = 16  # an engine that caches to the token would otherwise cost a hash for each


def count_tokens(text: bytes) -> int:
    return -(-len(text) // TOKEN_BYTES)


def to_ids(text: bytes) -> tuple[int, ...]:
    count = count_tokens(text)
    return struct.unpack(f"<{count}I", text.ljust(count * TOKEN_BYTES, b"\0"))


def from_ids(ids: Sequence[int]) -> bytes:
    """Only the last token may be short, and it keeps a byte so that the count stays the same."""
    text = struct.pack(f"<{len(ids)}I", *ids)
    return text[: 1 - TOKEN_BYTES] + text[1 - TOKEN_BYTES :].rstrip(b"\0")


def role_token(role: str) -> bytes:
    """All that the chat template adds: one of these before each message, and before the answer."""
    return b"\n%-2.2b:" % role.encode()


def answer_token(index: int) -> bytes:
    """After the opening, each token is its own number, so one that is lost or repeated shows."""
    if index < _OPENING_TOKENS:
        return _OPENING[index * TOKEN_BYTES : (index + 1) * TOKEN_BYTES]
    return _NUMBERS[index % 1000]


def answer_text(start: int, count: int) -> bytes:
    return b"".join(map(answer_token, range(start, start + count)))


def answer_begun(prompt: bytes) -> int:
    """How many of the answer's tokens the prompt ends with. The answer goes on from there."""
    start = prompt.rfind(_OPENING[:TOKEN_BYTES])
    if start < 0:
        return 0
    count = (len(prompt) - start) // TOKEN_BYTES
    is_begun = prompt.endswith(answer_token(count - 1)) and prompt[start:] == answer_text(0, count)
    return count if is_begun else 0


def prompt_blocks(prompt: bytes, block_tokens: int, salt: str) -> Blocks:
    step = -(-_LEAST_KEY_TOKENS // block_tokens) * block_tokens
    size, tokens = step * TOKEN_BYTES, count_tokens(prompt)
    key = xxh64_intdigest(salt.encode())
    starts = range(0, len(prompt), size)
    keys = [key := xxh64_intdigest(prompt[start : start + size], key) for start in starts]
    return Blocks(keys, [*range(step, tokens, step), tokens], tokens)
