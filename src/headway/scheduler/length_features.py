"""What the two ends of a message say about the length of its answer."""

import math
import re
from itertools import pairwise
from string import punctuation
from typing import NamedTuple

from headway.scheduler.length_cues import CUES, NUMBERS, UNITS

# People ask at the start or the end of a message, and paste in between.
_HEAD_CHARACTERS = 120
_TAIL_CHARACTERS = 80
_ESCAPE_BYTES = len(r"\u0000")
_HEAD_BYTES = _HEAD_CHARACTERS * _ESCAPE_BYTES
_TAIL_BYTES = _TAIL_CHARACTERS * _ESCAPE_BYTES
_MAX_WORDS = 40
_MAX_UNSPACED = 96  # characters of a script with no spaces, which say about as much
_STEM = 5  # letters, which serves in place of a stemmer for each language
_MARKS = (punctuation + "\n\t").encode()
_TO_SPACES = bytes.maketrans(_MARKS, b" " * len(_MARKS))
_FIRST_UNSPACED = "\u0e00"  # Thai, Chinese and Japanese put no spaces between words
_POINTERS = frozenset({"this", "follo", "my", "these", "first", "last", "este", "estas"})


def _stems(phrase: str) -> list[str]:
    return [word[:_STEM] for word in phrase.removeprefix("^").split()]


def _key(phrase: str) -> str | tuple[str, ...]:
    stems = ["^"] * phrase.startswith("^") + _stems(phrase)
    return stems[0] if len(stems) == 1 else tuple(stems)


_PHRASES = {phrase: name for name, cue in CUES.items() for phrase in cue.phrases.split(", ")}
_CUE_OF: dict[object, str] = {_key(phrase): name for phrase, name in _PHRASES.items()}
_CUE_KEYS = frozenset(_CUE_OF)
_UNSPACED = re.compile("|".join(phrase for phrase in _PHRASES if phrase >= _FIRST_UNSPACED))
_UNIT_TOKENS = {stem: n for n, words in UNITS.items() for stem in _stems(words.replace(",", ""))}
_NUMBER_OF = {stem: n for n, words in NUMBERS.items() for stem in _stems(words.replace(",", ""))}
_UNITS = frozenset(_UNIT_TOKENS)
_TEXT_PART = re.compile(r'"text"\s*:\s*"([^"]*)')
_COUNTED_CHARACTERS = re.compile(r"([0-9]{1,5}) ?[个個]?[字文]")


class Features(NamedTuple):
    amounts: dict[str, float]
    stems: set[str]
    asked_tokens: float | None  # where the message names a length


def read_features(message: bytes, prompt_bytes: int, turns: int) -> Features:
    text, characters = _ends(message)
    if len(text) > _MAX_UNSPACED and text.count(" ") < len(text) // 20 and not text.isascii():
        text = f"{text[: _MAX_UNSPACED * 5 // 8]} {text[-_MAX_UNSPACED * 3 // 8 :]}"
    plain = text.lower()
    is_ascii = plain.isascii()
    if not is_ascii:
        plain = plain.replace("¿", " ").replace("¡", " ").replace("\u2019", " ")
    encoded = plain.encode(errors="ignore")
    width = len(encoded) / len(plain) if encoded else 1.0
    words = encoded.translate(_TO_SPACES).decode().split()
    if len(words) > _MAX_WORDS:
        del words[_MAX_WORDS * 5 // 8 : -_MAX_WORDS * 3 // 8]
    ordered = ["^", *[word[:_STEM] for word in words]]
    stems = set(ordered)
    cues = {_CUE_OF[key] for key in _CUE_KEYS.intersection(pairwise(ordered)) | _CUE_KEYS & stems}
    asked_tokens = None if stems.isdisjoint(_UNITS) else _asked_tokens(ordered, stems)
    if not is_ascii and width > 2:
        cues.update(map(_PHRASES.__getitem__, _UNSPACED.findall(plain)))
        if "字" in plain and (counted := _COUNTED_CHARACTERS.search(plain)):
            asked_tokens = 1 + 0.75 * int(counted[1])

    message_bytes = characters * width
    size = math.log(min(max(message_bytes, 4), 4000) / 100)
    # Each cue says less in a long message, where it may belong to what was pasted.
    strength = 1.0 if message_bytes < 150 else max(0.5, (150 / message_bytes) ** 0.4)
    amounts = dict.fromkeys(cues, strength)
    is_question = "?" in plain or "\uff1f" in plain
    amounts["size"] = size
    amounts["smallness"] = min(size + 1, 0.0)
    amounts["width"] = width - 1
    amounts["question"] = is_question
    if "rework" in amounts:
        amounts["rework_size"] = size
    if not is_question and ("thanks" in amounts or "greeting" in amounts) and size < 0:
        amounts["only_courtesy"] = 1.0
    if turns > 1:
        # A model answers at about the length at which it has answered so far.
        turn_bytes = (prompt_bytes - message_bytes) / (turns - 1)
        amounts["follow_up"] = 1.0
        amounts["earlier_size"] = math.log(min(max(turn_bytes, 50), 4000) / 800)
        amounts["follow_up_remark"] = not is_question
    return Features(amounts, stems, asked_tokens)


def _asked_tokens(ordered: list[str], stems: set[str]) -> float | None:
    """The longest of such lengths as "in 50 words" and "two short paragraphs"."""
    most = 0.0
    for unit in stems & _UNITS:
        place = ordered.index(unit)
        for at in range(place - 1, max(place - 3, 0), -1):
            word = ordered[at]
            if word == "000" and ordered[at - 1].isdecimal():
                at, word = at - 1, ordered[at - 1] + word
            if number := int(word) if word.isdecimal() else _NUMBER_OF.get(word):
                if ordered[at - 1] not in _POINTERS:  # "this 900 word essay" is not the answer
                    most = max(most, 2 + number * _UNIT_TOKENS[unit])
                break
    return most or None


def _ends(message: bytes) -> tuple[str, float]:
    """The text at both ends, and about how many characters the whole has."""
    is_whole = len(message) <= _HEAD_BYTES + _TAIL_BYTES
    raw = [message] if is_whole else [message[:_HEAD_BYTES], message[-_TAIL_BYTES:]]
    texts = list(map(_unescaped, raw))
    if message.startswith(b"["):
        texts = [_text_parts(text, is_cut=bool(place)) for place, text in enumerate(texts)]
    text = " ".join(texts).strip('" ')
    # Of a long message that is text at one end only, the rest is taken to be an image.
    scale = 1.0 if is_whole or not all(texts) else len(message) / (_HEAD_BYTES + _TAIL_BYTES)
    characters = len(text) * scale
    if len(text) > _HEAD_CHARACTERS + _TAIL_CHARACTERS:
        text = f"{text[:_HEAD_CHARACTERS]} {text[-_TAIL_CHARACTERS:]}"
    return text.replace("\\n", " ").replace("\\t", " "), characters


def _unescaped(raw: bytes) -> str:
    """Unlike a JSON decoder, this takes a piece that is cut anywhere."""
    is_escaped = raw.isascii() and b"\\u" in raw
    return raw.decode("raw_unicode_escape" if is_escaped else "utf-8", "ignore")


def _text_parts(text: str, is_cut: bool) -> str:
    """What a list of parts, or of prompts, has as text. `is_cut` if its start is missing."""
    text = text.replace('\\"', "'")
    kept = _TEXT_PART.findall(text)
    before, _, rest = text.partition('"')
    if is_cut and (" " in before or not before.isascii()):  # and so is not Base64
        kept.insert(0, before)
    elif before.strip() == "[":
        kept.append(rest.partition('"')[0])
    return " ".join(kept)
