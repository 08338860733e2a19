"""Reads a request's body as vLLM does, and says what it asks of the engine."""

from typing import Annotated, Any, NamedTuple, TypeVar

import msgspec
from msgspec import Meta, Struct

from headway.emulator import text
from headway.emulator.connection import RefusalError

MAX_CHOICES = 1024
_DEFAULT_COMPLETION_TOKENS = 16  # vLLM's

_T = TypeVar("_T", bound="ForModel")
_TokenIds = list[Annotated[int, Meta(ge=0, le=text.MAX_TOKEN_ID)]]


class ForModel(Struct, kw_only=True):
    model: str | None = None


class _Part(Struct):
    type: str = "text"
    text: str = ""


class _Message(Struct):
    role: str
    content: str | list[_Part | str] | None = None
    tool_calls: list[Any] | None = None

    def rendered(self) -> bytes:
        parts = self.content if isinstance(self.content, list) else [self.content or ""]
        if any(isinstance(part, _Part) and part.type != "text" for part in parts):
            raise RefusalError(400, "An emulated model is not multimodal. Send only text.")
        content = "\n".join(part if isinstance(part, str) else part.text for part in parts)
        calls = msgspec.json.encode(self.tool_calls) if self.tool_calls else b""
        return text.role_token(self.role) + content.encode() + calls


class Prompted(ForModel, kw_only=True):
    """The fields that shape a prompt."""

    prompt: str | list[Any] | None = None
    messages: list[_Message] | None = None
    tools: list[Any] | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False

    def chat_prompt(self) -> bytes:
        if not self.messages:
            raise RefusalError(400, "`messages` must hold at least one message.", "messages")
        if self.continue_final_message and self.add_generation_prompt:
            message = (
                "Cannot set both `continue_final_message` and `add_generation_prompt` to True."
            )
            raise RefusalError(400, message)
        tools = msgspec.json.encode(self.tools) if self.tools else b""
        opening = text.role_token("assistant") if self.add_generation_prompt else b""
        return b"".join((tools, *(message.rendered() for message in self.messages), opening))

    def text_prompts(self) -> list[bytes]:
        """`prompt` is a text or a list of ids, or a list of either."""
        given = self.prompt
        listed = given if isinstance(given, list) and given and type(given[0]) is not int else None
        try:
            prompts = msgspec.convert(listed or [given], list[str | _TokenIds])
        except msgspec.ValidationError:
            message = "`prompt` must be a text, token ids from 0 to 2^32 - 1, or a list of either."
            raise RefusalError(400, message, "prompt") from None
        return [each.encode() if isinstance(each, str) else text.from_ids(each) for each in prompts]


class Tokens(ForModel, kw_only=True):
    tokens: _TokenIds


class _StreamOptions(Struct):
    include_usage: bool | None = False
    continuous_usage_stats: bool | None = False


class TransferParams(Struct, omit_defaults=True):
    """What is read of `kv_transfer_params`."""

    do_remote_decode: bool | None = False
    do_remote_prefill: bool | None = False
    remote_engine_id: str | None = None
    remote_block_ids: list[Any] | None = None
    emulated_transfer_s: Annotated[float, Meta(ge=0, le=86400)] = 0.0

    @property
    def is_prefilled(self) -> bool:
        """Without a place to fetch it from, vLLM computes the prompt itself."""
        return bool(self.do_remote_prefill and self.remote_engine_id and self.remote_block_ids)


class Generation(Prompted, kw_only=True):
    stream: bool | None = False
    stream_options: _StreamOptions | None = None
    max_tokens: int | msgspec.UnsetType | None = msgspec.UNSET
    max_completion_tokens: int | None = None
    min_tokens: Annotated[int, Meta(ge=0)] | None = 0
    ignore_eos: bool | None = False
    n: Annotated[int, Meta(ge=1, le=MAX_CHOICES)] | None = 1
    cache_salt: str | None = None
    kv_transfer_params: TransferParams | None = None


class Ask(NamedTuple):
    """One prompt, and the part of the answer that follows it."""

    prompt: bytes
    input_tokens: int
    start: int
    output_tokens: int
    finish_reason: str


def read_body(body: bytes, shape: type[_T], served_as: str) -> _T:
    try:
        read = msgspec.json.decode(body, type=shape, strict=False)
    except msgspec.ValidationError as error:
        raise RefusalError(400, f"The request is not valid: {str(error)[:300]}.") from None
    except (ValueError, RecursionError):
        raise RefusalError(400, "The body is not JSON. Send one object, in UTF-8.") from None
    if read.model and read.model != served_as:
        message = f"The model `{read.model[:200]}` does not exist. Valid aliases: {served_as}."
        raise RefusalError(404, message, "model")
    return read


def asks_of(call: Generation, is_chat: bool, context_tokens: int) -> list[Ask]:
    if call.stream_options and not call.stream:
        message = "Stream options can only be defined when `stream=True`."
        raise RefusalError(400, message, "stream_options")
    limit = _token_limit(call, is_chat, context_tokens)
    prompts = [call.chat_prompt()] if is_chat else call.text_prompts()
    if len(prompts) * (call.n or 1) > MAX_CHOICES:
        message = f"A request may have {MAX_CHOICES} choices. Lower `n`, or send fewer prompts."
        raise RefusalError(400, message, "n")
    return [_ask(call, prompt, limit, context_tokens) for prompt in prompts]


def _token_limit(call: Generation, is_chat: bool, context_tokens: int) -> int | None:
    name, limit = "max_tokens", call.max_tokens
    if is_chat and call.max_completion_tokens is not None:
        name, limit = "max_completion_tokens", call.max_completion_tokens
    if limit is msgspec.UNSET:
        limit = None if is_chat else _DEFAULT_COMPLETION_TOKENS
    if limit is not None and limit < 1:
        raise RefusalError(400, f"max_tokens must be at least 1, got {limit}.", "max_tokens")
    if limit is not None and limit > context_tokens:
        raise RefusalError(
            400,
            f"{name}={limit} cannot be greater than max_model_len={context_tokens}. "
            "Please request fewer output tokens.",
            name,
        )
    return limit


def _ask(call: Generation, prompt: bytes, limit: int | None, context_tokens: int) -> Ask:
    if not (tokens := text.count_tokens(prompt)):
        raise RefusalError(400, "The decoder prompt cannot be empty", "prompt")
    if (room := context_tokens - tokens) < 1:
        raise RefusalError(
            400,
            f"This model's maximum context length is {context_tokens} tokens. However, your "
            f"prompt contains {tokens} input tokens, which exceeds this limit even without any "
            "output tokens. Please reduce the length of the input prompt.",
            "input_tokens",
        )
    most, least = min(room, limit or room), call.min_tokens or 0
    if least > most:
        message = f"min_tokens must be less than or equal to max_tokens={most}, got {least}."
        raise RefusalError(400, message)
    start = text.answer_begun(prompt)
    natural = max(text.NATURAL_ANSWER_TOKENS - start, least, 1)
    if limit is None and not call.ignore_eos and natural < most:
        return Ask(prompt, tokens, start, natural, "stop")
    return Ask(prompt, tokens, start, most, "length")
