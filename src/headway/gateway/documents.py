"""Decodes a JSON request body within stated limits of nesting and count."""

from itertools import accumulate
from typing import Any, TypeVar

import msgspec

from headway.gateway.problems import Problem

MAX_DEPTH = 128
MAX_CONTAINERS = 200_000  # objects and arrays
MAX_FIELDS = 256  # at the top level
MAX_VALUES = 2_000_000  # room for a prompt of a million token ids

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},'))
_STEP = [1 if byte in b"[{" else -1 if byte in b"]}" else 0 for byte in range(256)]
_SLICE_BYTES = 65_536
_UTF8_MARK = b"\xef\xbb\xbf"
_T = TypeVar("_T")


def decode_object(body: bytes) -> dict[str, Any]:
    _check_structure(body)
    try:
        document = msgspec.json.decode(body)
    except (ValueError, RecursionError) as error:
        cause = "it is not UTF-8" if isinstance(error, UnicodeError) else str(error)
        if body.startswith(_UTF8_MARK):
            cause = "it starts with a byte order mark; save it as plain UTF-8"
        raise Problem(400, "invalid_json", f"The body is not valid JSON: {cause}.") from None
    if not isinstance(document, dict):
        raise Problem(400, "invalid_json", "The body must be a JSON object.")
    if len(document) > MAX_FIELDS:
        message = f"The body has over {MAX_FIELDS} fields at its top level. Send fewer."
        raise Problem(400, "invalid_request", message)
    return document


def convert(document: dict[str, Any], shape: type[_T]) -> _T:
    try:
        return msgspec.convert(document, shape)
    except msgspec.ValidationError as error:
        message, _, place = str(error).partition(" - at `$.")
        param = place.removesuffix("`") or (message.split("`")[1] if "field `" in message else "")
        text = f"{message[:200]}, at {param}." if place else f"{message[:200]}."
        raise Problem(400, "invalid_request", text, param=param[:200] or None) from None


def _check_structure(body: bytes) -> None:
    """Looks at the bytes, so that a body past a limit is refused before anything is built."""
    if len(body) <= MAX_VALUES:
        # `replace` searches ten times as fast as `count` or `translate`, and most bodies end here.
        rest = body.replace(b"[", b"", MAX_DEPTH + 1).replace(b"{", b"", MAX_DEPTH + 1)
        if len(body) - len(rest) <= MAX_DEPTH:
            return
    marks = body.translate(None, _NOT_STRUCTURE)
    if marks.count(b"[") + marks.count(b"{") <= MAX_DEPTH and len(marks) <= MAX_VALUES:
        return
    if b'\\"' in body:
        marks = body.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_STRUCTURE)
    if marks.count(b'"') <= 4 * MAX_VALUES:
        outside = _outside_strings(marks)
        brackets = outside.replace(b",", b"")
        depths = accumulate(map(_STEP.__getitem__, brackets[: 2 * MAX_CONTAINERS]))
        if max(depths, default=0) > MAX_DEPTH:
            message = f"The body is nested more than {MAX_DEPTH} levels deep. Flatten it."
            raise Problem(400, "body_too_deep", message)
        if len(brackets) <= 2 * MAX_CONTAINERS and len(outside) <= MAX_VALUES:
            return
    raise Problem(
        413,
        "body_too_large",
        f"The body has over {MAX_CONTAINERS:,} objects and arrays, or over {MAX_VALUES:,} values. "
        "Split it into several requests.",
    )


def _outside_strings(marks: bytes) -> bytes:
    # Dropping pairs of quotes with nothing between them leaves every mark on its own side.
    marks = marks.replace(b'""', b"")
    kept, is_inside = [], 0
    for start in range(0, len(marks), _SLICE_BYTES):  # in slices, since each piece is an object
        pieces = marks[start : start + _SLICE_BYTES].split(b'"')
        kept.append(b"".join(pieces[is_inside::2]))
        is_inside = (is_inside + len(pieces) - 1) % 2
    return b"".join(kept)
