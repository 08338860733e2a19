"""Finds the shape of MODEL: a file, a folder, a built-in name or a Hub id, in that order.

The readers of files are imported where they are used, since a built-in name needs none of them.
"""

import functools
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec

from headway.catalog import names
from headway.catalog.formats import MXFP4
from headway.catalog.settings import Settings, ShapeError, read_settings
from headway.catalog.shape import ModelShape
from headway.config.overrides import refuse_fleet_file
from headway.errors import InputError, quote, sentence, suggest

BUILT_IN_FILE = Path(__file__).with_name("models.json")
_QUANTIZATION_FILE = "hf_quant_config.json"
_HUB_ID = re.compile(r"[A-Za-z0-9][\w.-]{0,95}/[A-Za-z0-9][\w.-]{0,95}", re.ASCII)


@dataclass(frozen=True)
class ModelFile:
    version: int
    source: str
    models: dict[str, ModelShape]


class _NoAccessError(InputError):
    """The Hub may well have the model, but cannot be asked for it."""


@functools.cache
def built_in_models() -> Mapping[str, ModelShape]:
    return msgspec.json.decode(BUILT_IN_FILE.read_bytes(), type=ModelFile).models


def find_model(model: str) -> ModelShape:
    """Only a Hub id that is neither built in nor in the Hub's local cache uses the network."""
    model = model.strip()
    refuse_fleet_file(model)
    if file := _gguf_file(model):
        from headway.catalog.gguf import read_gguf

        try:
            return read_gguf(file, built_in_models().items())
        except ShapeError as error:
            raise _refusal(file.name, error) from None
    if names.is_gguf(model):
        return _gguf_model(model)
    if model.lower().endswith(".safetensors"):
        raise InputError(f"{quote(model)} holds weights. Name its folder or config.json instead.")
    if path := _local_config(model):
        return read_model(path, path.parent.name if path.name == "config.json" else path.stem)
    if shape := find_built_in(model):
        return shape
    if model.lower().endswith(".json") or model.startswith((".", "/", "~")):
        raise InputError(f"There is no file or folder {quote(model)}. Check the path.")
    if not _HUB_ID.fullmatch(model):
        if shape := _by_name(model):
            return shape
        raise InputError(
            f"{quote(model)} is not a built-in model, a path or a Hub id. {_near(model)}"
        )
    try:
        path = _fetch_config(model)
    except _NoAccessError:
        if shape := _by_name(model):
            return shape
        raise
    return read_model(path, model)


def read_model(path: Path, name: str) -> ModelShape:
    from headway.catalog.architectures import read_shape

    config = read_settings(path)
    beside = path.with_name(_QUANTIZATION_FILE)
    try:
        if not config.get("quantization_config") and beside.is_file():
            quantization = read_settings(beside).get("quantization")
            config = Settings({**config.values, "quantization_config": quantization})
        shape = read_shape(config)
    except ShapeError as error:
        raise _refusal(name, error) from None
    if shape.quantization is None and (named := names.quantization_in(name)):
        precision = named.format.precision
        caveat = (
            f"The name says {precision} and the config does not, so {precision} is assumed. "
            "Set --precision if that is wrong."
        )
        return replace(shape, quantization=named, caveats=(*shape.caveats, caveat))
    return shape


def _refusal(name: str, error: ShapeError) -> InputError:
    return InputError(sentence(f"Cannot estimate {quote(name)}: {error}"))


def _by_name(model: str) -> ModelShape | None:
    """A checkpoint whose config is out of reach, as a form of the built-in model that it names."""
    original = names.original(model)
    if not (shape := find_built_in(original)):
        return None
    stored = names.quantization_in(model)
    if not stored or (shape.quantization and shape.quantization.format == MXFP4):
        stored = shape.quantization  # copies of an MXFP4 model keep its experts as they are
    form = f", at {stored.format.bits:.2g} bits a weight" if stored else ""
    caveat = f"No config was read. By its name alone, this is taken to be {original}{form}."
    return replace(shape, quantization=stored, caveats=(caveat,))


def _gguf_file(model: str) -> Path | None:
    path = _expanded(model)
    try:
        if not path.is_file():
            return None
    except OSError:  # too long for a path
        return None
    from headway.catalog.gguf_header import starts_as_gguf

    return path if model.lower().endswith(".gguf") or starts_as_gguf(path) else None


def _expanded(model: str) -> Path:
    return Path(os.path.expanduser(model))  # noqa: PTH111 - pathlib raises on `~nobody`


def _gguf_model(model: str) -> ModelShape:
    if shape := _by_name(model):
        return replace(shape, gguf=True)
    raise InputError(
        f"{quote(model)} is GGUF, but is neither a file here nor named after a built-in model. "
        "Give the file's path, or name the original model with --engine llamacpp and --precision "
        "int4 or int8."
    )


def _local_config(model: str) -> Path | None:
    try:
        path = _expanded(model).absolute()
        if not model or not path.exists():
            return None
        if path.is_dir() and not (path / "config.json").exists():
            if find_built_in(model):
                return None
            raise InputError(
                f"The folder {quote(model)} has no config.json. Name the model's folder."
            )
    except (OSError, ValueError):  # too long for a path, or not one at all
        return None
    return path / "config.json" if path.is_dir() else path


def find_built_in(model: str) -> ModelShape | None:
    """By id, with or without its owner, or as another tuning of the same owner's shape."""
    owner, _, name = model.lower().rpartition("/")
    candidates = {
        known.lower().partition("/")[2]: shape
        for known, shape in built_in_models().items()
        if owner in ("", known.lower().partition("/")[0])
    }
    stem = names.untuned(name)
    if not (siblings := [known for known in candidates if names.untuned(known) == stem]):
        return None
    shape = candidates[min(siblings, key=lambda known: names.words_apart(name, known))]
    return replace(shape, quantization=None) if names.says_unquantized(name) else shape


def _near(model: str) -> str:
    known = [name.partition("/")[2] for name in built_in_models()]
    advice = suggest(model.rpartition("/")[2], known)
    listing = "`headway models` lists the built-in ones."
    return f"{advice} {listing}" if advice.endswith("?") else listing


def _fetch_config(model: str) -> Path:
    # Slow to import, and most estimates never need it.
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    failure: type[InputError] = _NoAccessError
    try:
        if isinstance(cached := try_to_load_from_cache(model, "config.json"), str):
            return Path(cached)
        path = Path(hf_hub_download(model, "config.json"))
    except errors.GatedRepoError:
        problem = "it is gated; accept its terms and run `hf auth login`"
    except errors.RepositoryNotFoundError:
        failure, problem = InputError, "there is no such model, or it is private"
    except errors.LocalEntryNotFoundError:
        problem = "the Hub cannot be reached, or refused"
    except errors.EntryNotFoundError:
        failure, problem = InputError, "it has no config.json; name the original model"
    except Exception as error:  # the client passes on its HTTP library's errors, which vary
        problem = f"the request failed ({type(error).__name__})"
    else:
        if names.quantization_in(model):
            try:
                hf_hub_download(model, _QUANTIZATION_FILE)  # lands beside the config
            except Exception:  # only NVIDIA's checkpoints have one
                return path
        return path
    raise failure(
        f"Cannot fetch the config of {model} from Hugging Face: {problem}. "
        f"Check the id, or pass the path of its config.json. {_near(model)}"
    )
