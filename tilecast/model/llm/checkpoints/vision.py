"""Size a checkpoint's vision tower, to within about a tenth: a ViT and a two-matrix projector."""

from collections.abc import Mapping
from typing import Any

from tilecast.model.llm.checkpoints.config_keys import Keys
from tilecast.model.llm.description import Vision

_TOWERS = ("vision_config", "audio_config", "sound_config", "mm_vision_tower", "img_processor")


def read_vision(config: Mapping[str, Any], text_hidden: int) -> Vision | None:
    keys = Keys(config).part("vision_config")

    def first(*names: str) -> int:
        return next((keys.size(name, 0) for name in names if keys.holds(name, int)), 0)

    layers = first("depth", "num_hidden_layers", "vt_num_hidden_layers") + first("num_global_layers")
    hidden = first("embed_dim", "vt_hidden_size", "hidden_size")
    if not (layers and hidden):
        return None
    width = first("intermediate_size", "vt_intermediate_size") or round(keys.number("mlp_ratio", 4) * hidden)
    gated = keys.text("hidden_act") == "silu" or keys.text("model_type") in ("gemma4_vision", "pixtral")
    merged = hidden * (first("spatial_merge_size") or (2 if "merge_kernel_size" in keys else 1)) ** 2
    projectors = 1 + len(keys.items("deepstack_visual_indexes"))
    blocks = layers * hidden * (4 * hidden + (2 + gated) * width)
    return Vision(layers, hidden, blocks + projectors * merged * (merged + text_hidden))


def unsized_towers(config: Mapping[str, Any], vision: Vision | None) -> tuple[str, ...]:
    """The encoders that the config has, or implies by nesting its text model, and that were not sized."""
    implied = {"vision_config"} if "text_config" in config and "vision_config" not in config else set()
    present = (key for key in _TOWERS if config.get(key) or key in implied)
    return tuple(key for key in present if not (vision and key == "vision_config"))
