"""Find a model by a preset's name, a config.json, a folder that holds one, or a Hugging Face id."""

import difflib
import json
import os
import re
from functools import cache
from pathlib import Path
from typing import Any

from tilecast.errors import InputError
from tilecast.files import read_text
from tilecast.model.llm import layers
from tilecast.model.llm.checkpoints.config import read_config
from tilecast.model.llm.checkpoints.config_keys import read_tables
from tilecast.model.llm.description import Model

ModelLike = str | os.PathLike[str] | Model

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_KINDS = {
    "grouped": layers.GroupedAttention,
    "latent": layers.LatentAttention,
    "compressed": layers.CompressedAttention,
    "linear": layers.LinearAttention,
    "mlp": layers.Mlp,
    "moe": layers.Moe,
}


def model_names() -> list[str]:
    """The presets."""
    return list(_presets())


def load_model(model: ModelLike) -> Model:
    if isinstance(model, Model):
        return model
    text = os.fspath(model).strip()
    if isinstance(model, str) and text.lower() in _presets():
        return _preset(text.lower())
    path = Path(os.path.expanduser(text))  # noqa: PTH111, since Path's own raises for an unknown user
    if text and os.path.isdir(path):  # noqa: PTH112, since Path's own raises for too long a name
        return _from_file(path / "config.json")
    if text and (os.path.lexists(path) or path.suffix.lower() == ".json" or not isinstance(model, str)):
        return _from_file(path)
    if _HUB_ID.fullmatch(text):
        return _from_hub(text)
    raise InputError(f"unknown model {text[:80]!r}; {_way_out(text, 'a config.json or a Hugging Face id')}")


@cache
def _presets() -> dict[str, dict[str, Any]]:
    return read_tables(Path(__file__).with_name("presets.toml"))


@cache
def _preset(name: str) -> Model:
    table = dict(_presets()[name])
    for part in ("attention", "feed_forward"):
        table[part] = tuple(_layer(**layer) for layer in table[part])
    return Model(name=name, **table)


def _layer(kind: str, **dimensions: Any) -> layers.Layer:
    layer: layers.Layer = _KINDS[kind](**dimensions)
    return layer


def _from_file(path: Path, hub_id: str = "") -> Model:
    text, source = read_text(path), hub_id or str(path)
    name = hub_id or (path.absolute().parent.name if path.name == "config.json" else path.stem)
    try:
        config = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{source} is not valid JSON: {error}") from None
    if not isinstance(config, dict):
        raise InputError(f"{source} is not a model's config.json: it holds no JSON object")
    try:
        return read_config(config, name, source)
    except InputError as error:
        raise InputError(f"{source}: {error}") from None


@cache
def _from_hub(hub_id: str) -> Model:
    from huggingface_hub import errors, hf_hub_download

    try:
        path = hf_hub_download(hub_id, "config.json")
    except errors.GatedRepoError:
        cause, remedy = "is gated", "a token in HF_TOKEN, once you have accepted its licence"
    except errors.LocalEntryNotFoundError:
        cause, remedy = "is not cached, and Hugging Face is out of reach", "the path of its config.json"
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        cause, remedy = "is no file here and no public model", "the right id, or a token in HF_TOKEN"
    except errors.EntryNotFoundError:
        cause, remedy = "has no config.json", "the id of the model that it was made from"
    except Exception as error:  # the HTTP library, and so its errors, change with huggingface_hub's version
        cause, remedy = f"could not be fetched ({type(error).__name__})", "the path of its config.json"
    else:
        return _from_file(Path(path), hub_id)
    raise InputError(f"{hub_id} {cause}; {_way_out(hub_id.partition('/')[2], remedy)}")


def _way_out(name: str, remedy: str) -> str:
    nearest = difflib.get_close_matches(name.lower()[:80], _presets(), n=1, cutoff=0.5)
    if nearest:
        return f"did you mean the preset {nearest[0]}? Otherwise give {remedy}"
    return f"give {remedy}, or a preset that 'tilecast models' lists"
