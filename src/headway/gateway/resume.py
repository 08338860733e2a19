"""Continues a broken stream on another replica, as if nothing had happened.

The text that the client already has becomes the start of the answer in a new request. The new
engine's tokenizer says how many tokens that text is, which fixes the limit and the usage counts.
Where the model wrote other tokens than its text would be cut into, those tokens are sent instead.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import msgspec

from headway.engines import Dialect, EngineError
from headway.engines.dialects.base import COMPLETIONS
from headway.engines.tokens import written_tokens
from headway.gateway.calls import Call, is_only_text
from headway.gateway.problems import AttemptError, Problem
from headway.gateway.streams import ChunkStream
from headway.gateway.upstream import Upstream
from headway.scheduler import Fault, Usage

_LIMIT_FIELDS = ("max_tokens", "max_completion_tokens", "n_predict")
# With any of these the answer has state beyond its text, or reports on the prompt.
_STATEFUL_FIELDS = frozenset(
    {"grammar", "json_schema", "structured_outputs", "regex", "ebnf", "structural_tag"}
    | {"use_beam_search", "echo", "suffix", "audio", "prompt_embeds", "truncate_prompt_tokens"}
    | {"prompt_logprobs", "return_token_ids", "return_prompt_text"}
)
# Templates treat reasoning in an assistant message specially, so it cannot be handed back as text.
_REASONING_MARKS = ("<think", "</think", "[THINK]", "<|channel", "<tool_call", "[TOOL_CALLS]")
# The prompt's last tokens may merge with the first of the text.
_SEAM_TOKENS = 4


def can_resume(call: Call, stream: ChunkStream) -> bool:
    """Whether the request and the answer so far are plain enough: one choice, and only text."""
    if (pieces := stream.pieces) is None:
        return False
    text = "".join(pieces)
    if any(mark in text for mark in _REASONING_MARKS):
        return False
    body = msgspec.json.decode(call.body)
    for name, value in body.items():
        if (name in _STATEFUL_FIELDS or name.startswith("guided_")) and _is_set(value):
            return False
    if any(body.get(name) not in (None, 1) for name in ("n", "best_of", "n_cmpl")):
        return False
    if any(
        body.get(name) not in (None, "auto", "none") for name in ("tool_choice", "function_call")
    ):
        return False
    if body.get("response_format") not in (None, {"type": "text"}):
        return False
    if stream.is_chat:
        last = body["messages"][-1]
        return last["role"] != "assistant" or isinstance(last.get("content"), str)
    # A completion's log-probabilities carry offsets into its text.
    return isinstance(body.get("prompt"), str) and not _is_set(body.get("logprobs"))


def _is_set(value: Any) -> bool:
    return value is not None and value is not False


@dataclass
class Continuation:
    """The rest of a stream. `body` is `None` where the answer has no more tokens to come."""

    body: bytes | None
    envelope: dict[str, Any]
    prompt_tokens: int
    added_tokens: int  # by which the new prompt is longer
    produced_tokens: int
    # White space that the client has, and that a trimming template makes the model write again.
    overlap: str
    # The rest of a chat is asked for as a completion, so its chunks must be reshaped.
    is_by_completion: bool

    def join(self, chunk: dict[str, Any]) -> bool:
        chunk.update(self.envelope)
        if isinstance(usage := chunk.get("usage"), dict):
            self._correct_usage(usage)
        if isinstance(timings := chunk.get("timings"), dict):
            self._correct_timings(timings)
        choices = chunk.get("choices")
        if not isinstance(choices, list) or len(choices) != 1 or not isinstance(choices[0], dict):
            return True
        choice = choices[0]
        if self.is_by_completion:
            text = choice.pop("text", "")
            choice["delta"] = {"content": text} if text else {}
        delta = choice.get("delta")
        holder, name = (delta, "content") if isinstance(delta, dict) else (choice, "text")
        holder.pop("role", None)
        if self.overlap and isinstance(text := holder.get(name), str) and text:
            holder[name] = self._without_overlap(text)
        has_output = any(delta.values()) if isinstance(delta, dict) else choice.get("text")
        return bool(has_output or choice.get("finish_reason"))

    def _without_overlap(self, text: str) -> str:
        while text and self.overlap and text[0] == self.overlap[0]:
            text, self.overlap = text[1:], self.overlap[1:]
        if text:
            self.overlap = ""
        return text

    def _correct_usage(self, usage: dict[str, Any]) -> None:
        prompt, output = usage.get("prompt_tokens"), usage.get("completion_tokens")
        if type(prompt) is int and type(output) is int:
            prompt, output = prompt - self.added_tokens, output + self.produced_tokens
            usage.update(
                prompt_tokens=prompt, completion_tokens=output, total_tokens=prompt + output
            )
            details = usage.get("prompt_tokens_details")
            if isinstance(details, dict) and type(details.get("cached_tokens")) is int:
                details["cached_tokens"] = min(details["cached_tokens"], prompt)

    def _correct_timings(self, timings: dict[str, Any]) -> None:
        """llama-server's counts. Its times stay those of the last engine alone."""
        if all(type(timings.get(name)) is int for name in ("cache_n", "prompt_n", "predicted_n")):
            prompt = timings["cache_n"] + timings["prompt_n"] - self.added_tokens
            timings["cache_n"] = min(timings["cache_n"], prompt)
            timings["prompt_n"] = prompt - timings["cache_n"]
            timings["predicted_n"] += self.produced_tokens

    def close(self, stream: ChunkStream, wants_usage: bool) -> None:
        """Writes the end that the first engine did not live to send."""
        chunks: list[dict[str, Any]] = []
        if not stream.is_finished:
            empty: dict[str, Any] = {"delta": {}} if stream.is_chat else {"text": ""}
            choice = {"index": 0, **empty, "logprobs": None, "finish_reason": "length"}
            chunks.append({"choices": [choice]})
        prompt, output = self.prompt_tokens, self.produced_tokens
        told = stream.usage  # llama-server's timings
        if stream.is_finished and told.input_tokens is not None and told.output_tokens is not None:
            prompt, output = told.input_tokens, told.output_tokens
        if wants_usage:
            counts = {"prompt_tokens": prompt, "completion_tokens": output}
            chunks.append({"choices": [], "usage": {**counts, "total_tokens": prompt + output}})
        stream.usage = Usage(prompt, output)
        stream.close(*chunks)


async def plan_continuation(
    sent: bytes, stream: ChunkStream, dialect: Dialect, upstream: Upstream, connect_s: float
) -> Continuation:
    """`sent` is the request as this replica would have been given it from the start."""
    pieces = stream.pieces or []
    text = "".join(pieces)
    body = msgspec.json.decode(sent)
    if not stream.is_chat:
        body.pop("messages", None)
        if body.get("max_tokens", 0) == 0 and dialect.default_completion_tokens:
            body["max_tokens"] = dialect.default_completion_tokens
    continued = _extended(body, text, stream.is_chat, dialect)
    post = partial(upstream.post, connect_s)
    try:
        before = await dialect.tokenize(post, body)
        after = await dialect.tokenize(post, continued)
        # The template must word a begun answer as it does a new one, white space aside.
        kept = max(0, len(before) - _SEAM_TOKENS)
        old_end = await dialect.detokenize(post, body["model"], before[kept:])
        new_end = await dialect.detokenize(post, body["model"], after[kept:])
        if after[:kept] != before[:kept] or _unspaced(new_end) != _unspaced(old_end + text):
            raise _cannot_resume()
        overlap = text[len(text.rstrip()) :] if stream.is_chat else ""
        route = None
        if len(after) - len(before) != len(pieces) and _has_token_per_chunk(body):
            tokens = await written_tokens(pieces, old_end, dialect, post, body["model"])
            if tokens and (exact := dialect.with_prompt_tokens(continued, before + tokens)):
                (route, continued), after, overlap = exact, before + tokens, ""
        if overlap:
            trimmed = _extended(body, text.rstrip(), stream.is_chat, dialect)
            overlap = overlap if await dialect.tokenize(post, trimmed) == after else ""
    except EngineError as error:
        if error.status is not None and error.status < 500 and error.status != 429:
            raise _cannot_resume() from None
        raise AttemptError.cut(Fault.ERROR) from None

    added = len(after) - len(before)
    # Tokenising again can only merge what came as separate chunks.
    produced = max(added, 0 if overlap else stream.tokens)
    limits = [name for name in _LIMIT_FIELDS if _is_limit(continued.get(name))]
    for name in limits:
        continued[name] = int(continued[name]) - produced
    if _is_limit(continued.get("min_tokens")):
        continued["min_tokens"] = max(0, int(continued["min_tokens"]) - produced)
    is_over = stream.is_finished or any(continued[name] <= 0 for name in limits)
    rest = None if is_over else msgspec.json.encode(continued)
    by_completion = stream.is_chat and route == COMPLETIONS
    return Continuation(rest, stream.envelope, len(before), added, produced, overlap, by_completion)


def _extended(body: dict[str, Any], text: str, is_chat: bool, dialect: Dialect) -> dict[str, Any]:
    if not is_chat:
        return {**body, "prompt": body["prompt"] + text}
    *earlier, last = body["messages"]
    if last["role"] == "assistant" and dialect.continues_last_message(body):
        messages = [*earlier, {**last, "content": last["content"] + text}]
    else:
        messages = [*earlier, last, {"role": "assistant", "content": text}]
    return {**body, **dialect.continuation_fields, "messages": messages}


def _has_token_per_chunk(body: dict[str, Any]) -> bool:
    """Stop strings make an engine hold text back, and media is more than its tokens."""
    return is_only_text(body) and not body.get("stop")


def _unspaced(text: str) -> str:
    return "".join(text.split())


def _is_limit(value: Any) -> bool:
    return type(value) in (int, float) and value > 0


def _cannot_resume() -> Problem:
    return AttemptError.cut().problem
