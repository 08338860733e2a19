"""The reply to one chat or text completion, streamed or whole, in vLLM's form."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import msgspec

from headway.emulator import text
from headway.emulator.calls import Ask, Generation
from headway.emulator.connection import Connection
from headway.emulator.replica import Choice
from headway.prefix import NO_BLOCKS
from headway.simulator import Job

FINGERPRINT = "headway-emulated"
_PLACE = b"\\u0000"  # where a token goes in an event, after anything that a client wrote


class Answer:
    def __init__(
        self,
        connection: Connection,
        call: Generation,
        asks: list[Ask],
        *,
        is_chat: bool,
        request_id: str,
        served_as: str,
        block_tokens: int,
    ) -> None:
        self.id = f"{'chatcmpl' if is_chat else 'cmpl'}-{request_id}"
        # Gives the reply's `kv_transfer_params`, once the prompt has been computed.
        self.hand_over: Callable[[], dict[str, Any]] | None = None
        self.choices: list[Choice] = []
        self._connection = connection
        self._is_chat = is_chat
        self._is_streamed = bool(call.stream)
        options = call.stream_options
        self._ends_with_usage = bool(options and options.include_usage)
        self._repeats_usage = bool(
            options and options.include_usage and options.continuous_usage_stats
        )
        kind = "chat.completion.chunk" if call.stream else "chat.completion"
        self._envelope = {
            "id": self.id,
            "object": kind if is_chat else "text_completion",
            "created": int(time.time()),
            "model": served_as,
        }
        self._copies = call.n or 1
        self._starts: list[int] = []
        self._molds: list[list[bytes]] = []  # each choice's event, before its token and after
        is_prefilled = bool(call.kv_transfer_params and call.kv_transfer_params.is_prefilled)
        for ask in asks:
            blocks = NO_BLOCKS
            if not is_prefilled:
                blocks = text.prompt_blocks(ask.prompt, block_tokens, call.cache_salt or "")
            for _ in range(self._copies):
                job = Job(ask.input_tokens, ask.output_tokens, blocks, is_prefilled=is_prefilled)
                self._add_choice(job, ask)
        self._unfinished = len(self.choices)

    def _add_choice(self, job: Job, ask: Ask) -> None:
        index = len(self.choices)
        deliver = self._stream_tokens if self._is_streamed else self._note_tokens
        self.choices.append(Choice(job, ask.finish_reason, partial(deliver, index)))
        self._starts.append(ask.start)
        if self._is_streamed:
            self._molds.append(self._event([self._piece(index, "\0")]).rsplit(_PLACE, 1))

    def _note_tokens(self, index: int, _: int) -> None:
        choice = self.choices[index]
        if choice.tokens == choice.job.output_tokens:
            self._finish_choice()

    def _stream_tokens(self, index: int, new: int) -> None:
        """An event for each token, however many are due, since clients count them."""
        choice = self.choices[index]
        end, start = choice.tokens, self._starts[index] - 1
        is_last = end == choice.job.output_tokens
        if new == 1 and end > 1 and not is_last and not self._repeats_usage:
            self._connection.stream(text.answer_token(start + end).join(self._molds[index]))
            return
        events = []
        if new == end and self._is_chat:
            role = self._piece(index, "") | {"delta": {"role": "assistant", "content": ""}}
            events.append(self._event([role], **self._usage_so_far(choice, 0)))
        for count in range(end - new + 1, end + 1):
            token = text.answer_token(start + count)
            if count == choice.job.output_tokens:
                piece = self._piece(index, token.decode(), choice.finish_reason)
                events.append(self._event([piece], **self._closing(choice)))
            elif self._repeats_usage:
                piece = self._piece(index, token.decode())
                events.append(self._event([piece], **self._usage_so_far(choice, count)))
            else:
                events.append(token.join(self._molds[index]))
        self._connection.stream(b"".join(events))
        if is_last:
            self._finish_choice()

    def _finish_choice(self) -> None:
        self._unfinished -= 1
        if self._unfinished:
            return
        ending: dict[str, Any] = {"usage": self._usage(), "system_fingerprint": FINGERPRINT}
        if self._is_streamed:
            usage = self._event([], **ending) if self._ends_with_usage else b""
            self._connection.stream(usage + b"data: [DONE]\n\n")
            self._connection.end_stream()
        else:
            choices = [self._whole(index, choice) for index, choice in enumerate(self.choices)]
            ending["kv_transfer_params"] = self.hand_over() if self.hand_over else None
            self._connection.reply_json(self._envelope | {"choices": choices} | ending)

    def _closing(self, choice: Choice) -> dict[str, Any]:
        fields = self._usage_so_far(choice, choice.tokens) | {"system_fingerprint": FINGERPRINT}
        if self.hand_over and self._unfinished == 1:
            fields["kv_transfer_params"] = self.hand_over()
        return fields

    def _usage_so_far(self, choice: Choice, tokens: int) -> dict[str, Any]:
        return {"usage": _counts(choice.job.input_tokens, tokens)} if self._repeats_usage else {}

    def _usage(self) -> dict[str, Any]:
        """A prompt counts once, however many choices follow it."""
        firsts = self.choices[:: self._copies]
        inputs = sum(choice.job.input_tokens for choice in firsts)
        details = {"cached_tokens": sum(choice.cached_tokens for choice in firsts)}
        outputs = sum(choice.tokens for choice in self.choices)
        return _counts(inputs, outputs) | {"prompt_tokens_details": details}

    def _piece(self, index: int, content: str, reason: str | None = None) -> dict[str, Any]:
        body: dict[str, Any] = {"text": content}
        if self._is_chat and self._is_streamed:
            body = {"delta": {"content": content}}
        elif self._is_chat:
            body = {"message": {"role": "assistant", "content": content}}
        return {"index": index, **body, "logprobs": None, "finish_reason": reason}

    def _whole(self, index: int, choice: Choice) -> dict[str, Any]:
        content = text.answer_text(self._starts[index], choice.tokens).decode()
        return self._piece(index, content, choice.finish_reason)

    def _event(self, choices: list[dict[str, Any]], **fields: Any) -> bytes:
        return b"data: %b\n\n" % msgspec.json.encode(self._envelope | {"choices": choices} | fields)


def _counts(inputs: int, outputs: int) -> dict[str, Any]:
    return {"prompt_tokens": inputs, "completion_tokens": outputs, "total_tokens": inputs + outputs}
