"""Find a model by a preset's name, a config.json, a folder that holds one, or a Hugging Face id."""

import difflib
import json
import os
import re
from dataclasses import replace
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

from tilecast.errors import InputError
from tilecast.files import read_text
from tilecast.model.llm.checkpoints.config import read_config
from tilecast.model.llm.checkpoints.hub import HubError, fetch
from tilecast.model.llm.checkpoints.presets import preset, presets
from tilecast.model.llm.description import Caveat, Model

ModelLike = str | os.PathLike[str] | Model

CONFIG, QUANT_CONFIG = "config.json", "hf_quant_config.json"
MAX_CONFIG_BYTES = 16 * 2**20  # some list every expert of every layer
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*(@\w[\w./-]*)?", re.ASCII)


def model_names() -> list[str]:
    """The presets."""
    return list(presets())


def load_model(model: ModelLike) -> Model:
    if isinstance(model, Model):
        return model
    text = os.fspath(model).strip()
    if isinstance(model, str) and text.lower() in presets():
        return preset(text.lower())
    path = Path(os.path.expanduser(text))  # noqa: PTH111, since Path's own raises for an unknown user
    if text and os.path.isdir(path):  # noqa: PTH112, since Path's own raises for too long a name
        return _from_file(path / CONFIG)
    if text and (os.path.lexists(path) or path.suffix.lower() == ".json" or not isinstance(model, str)):
        return _from_file(path)
    if _HUB_ID.fullmatch(text):
        return _from_hub(text)
    raise InputError(f"unknown model {text[:80]!r}; {_way_out(text, 'a config.json or a Hugging Face id')}")


def _from_file(path: Path) -> Model:
    """config.json pairs with hf_quant_config.json, and NAME_config.json with NAME_hf_quant_config.json."""
    if path.name.endswith(QUANT_CONFIG):
        raise InputError(f"{path} holds only the quantisation; give the {CONFIG} beside it, or their folder")
    name = path.absolute().parent.name if path.name == CONFIG else path.stem
    text, beside = _text(path), path.with_name(path.name.removesuffix(CONFIG) + QUANT_CONFIG)
    if os.path.lexists(beside):
        return _read(text, name, str(path), _text(beside), str(beside))
    model = _read(text, name, str(path))
    unpaired = os.path.lexists(path.with_name(QUANT_CONFIG)) and not _is_quantised(model)
    return _doubting(model, Caveat("unpaired", (QUANT_CONFIG,))) if unpaired else model


@cache
def _from_hub(hub_id: str) -> Model:
    repository, _, revision = hub_id.partition("@")
    try:
        if not (path := fetch(repository, revision or None, CONFIG)):
            raise HubError(f"has no {CONFIG}", "the id of the model that it was made from")
    except HubError as error:
        cause, remedy = error.args
        raise InputError(f"{hub_id} {cause}; {_way_out(repository.partition('/')[2], remedy)}") from None
    if _is_quantised(model := _read(text := _text(path), hub_id, hub_id)):
        return model
    try:
        beside = fetch(repository, revision or None, QUANT_CONFIG)
    except HubError as error:
        return _doubting(model, Caveat("unfetched", (f"{QUANT_CONFIG} {error.args[0]}",)))
    return _read(text, hub_id, hub_id, _text(beside), f"{hub_id}'s {QUANT_CONFIG}") if beside else model


def _text(path: Path) -> str:
    return read_text(path, MAX_CONFIG_BYTES)


@lru_cache(maxsize=8)  # a sweep asks for one file many times
def _read(text: str, name: str, source: str, quant_text: str | None = None, quant_source: str = "") -> Model:
    config = _parsed(text, source)
    quant_config = None if quant_text is None else _parsed(quant_text, quant_source)
    try:
        return read_config(config, name, source, quant_config)
    except InputError as error:
        raise InputError(f"{source}{f', with {quant_source}' * bool(quant_source)}: {error}") from None


def _parsed(text: str, source: str) -> dict[str, Any]:
    try:
        config = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{source} is not valid JSON: {error}") from None
    if not isinstance(config, dict):
        raise InputError(f"{source} is not a model's config: it holds no JSON object")
    return config


def _is_quantised(model: Model) -> bool:
    return any(kind.formats for kind in model.kinds)


def _doubting(model: Model, caveat: Caveat) -> Model:
    return replace(model, caveats=(*model.caveats, caveat))


def _way_out(name: str, remedy: str) -> str:
    nearest = difflib.get_close_matches(name.lower()[:80], presets(), n=1, cutoff=0.5)
    if nearest:
        return f"did you mean the preset {nearest[0]}? Otherwise give {remedy}"
    return f"give {remedy}, or a preset that 'tilecast models' lists"
