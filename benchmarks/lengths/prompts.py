"""Public prompts with the lengths of their answers, split into those to fit on and the rest.

`dolly_labeled.csv` is share-alike, so it is only ever scored.
"""

import csv
import json
import math
import re
import zlib
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

_MARKER = re.compile(r" ?### (?:Human|Assistant): ?")
_BYTES_PER_TOKEN = 4


class Prompt(NamedTuple):
    messages: tuple[str, ...]  # the user's and the assistant's in turn, ending with the user's
    output_characters: float
    source: str
    language: str | None = None

    @property
    def last_message(self) -> bytes:
        return json.dumps(self.messages[-1]).encode()

    @property
    def prompt_bytes(self) -> int:
        return sum(len(message.encode()) for message in self.messages)

    @property
    def turns(self) -> int:
        return (len(self.messages) + 1) // 2

    @property
    def output_tokens(self) -> int:
        """The data has only characters. An answer is taken to be in its prompt's script."""
        width = self.prompt_bytes / sum(map(len, self.messages))
        return max(1, round(self.output_characters * width / _BYTES_PER_TOKEN))

    def lot(self, lots: int) -> int:
        """The same for every turn of a conversation."""
        return zlib.crc32(_letters(self.messages[0]).encode()) % lots


def held_out(data: Path) -> list[Prompt]:
    """Half the conversations of OASST1's validation split, with GPT-3.5's answers. No weight,
    feature or setting was chosen by them."""
    return [prompt for prompt in _oasst(data, "gpt35") if prompt.lot(2)]


def training(data: Path) -> list[Prompt]:
    unseen = {_letters(message) for prompt in held_out(data) for message in prompt.messages[::2]}
    prompts = [p for by in ("gpt35", "human") for p in _oasst(data, by) if not p.lot(2)]
    prompts += labelled(data, "oasst1") + arena(data, "v0.1") + arena(data, "v2.0")
    return [prompt for prompt in prompts if _letters(prompt.messages[-1]) not in unseen]


def labelled(data: Path, name: str) -> list[Prompt]:
    with (data / "prompts" / f"{name}_labeled.csv").open(encoding="utf-8", newline="") as file:
        return [
            Prompt((row["prompt"],), int(row["actual_output_tokens"]) * _BYTES_PER_TOKEN, name)
            for row in csv.DictReader(file)
        ]


def arena(data: Path, version: str) -> list[Prompt]:
    prompts = []
    for row in _rows(data, f"arena_hard_{version}"):
        mean_log = fmean(math.log(max(1, size)) for size in row["response_chars"].values())
        prompts.append(Prompt((row["prompt"],), math.exp(mean_log), f"arena {version}"))
    return prompts


def _oasst(data: Path, by: str) -> list[Prompt]:
    return [
        Prompt(tuple(messages), row[f"{by}_response_chars"], by, row["lang"])
        for row in _rows(data, "oasst1_val_gpt35")
        for messages in [_MARKER.split(row["prompt"])[1:-1]]
    ]


def _rows(data: Path, name: str) -> list[dict]:
    lines = (data / "prompts" / f"{name}.jsonl").read_bytes().splitlines()
    return list(map(json.loads, lines))


def _letters(text: str) -> str:
    return "".join(filter(str.isalnum, text.lower()))
