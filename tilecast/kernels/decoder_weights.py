"""A decoder's weights as its kernels take them, from a transformers state dict or at random."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from tilecast.errors import InputError
from tilecast.kernels.driver import Tensor
from tilecast.model.llm import Model
from tilecast.model.llm.own_decoder import own_layer

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
RANDOM_DEVIATION = 0.02


class LayerWeights(NamedTuple):
    attention_gain: Tensor
    qkv: Tensor
    qkv_bias: Tensor | None
    qk_gains: Tensor | None
    output: Tensor
    mlp_gain: Tensor
    gate_up: Tensor
    down: Tensor


class Weights(NamedTuple):
    embedding: Tensor
    layers: list[LayerWeights]
    last_gain: Tensor
    head: Tensor


def load_weights(model: Model, state: Mapping[str, Tensor] | None, device: Any) -> Weights:
    """Copies in fp16 if the state dict is, and otherwise in bf16."""
    import torch

    shapes = weight_shapes(model)
    if state is not None:
        _require_match(model, state, shapes)
    dtype = torch.float16 if state and state[EMBEDDING].dtype == torch.float16 else torch.bfloat16
    generator = torch.Generator(device).manual_seed(0)

    def join(*names: str, width: int = 0) -> Tensor:
        """The named tensors one after another, as a matrix. None if the model has none such."""
        if names[0] not in shapes:
            return None
        rows = [shapes[name][0] for name in names]
        joined = torch.empty((sum(rows), *shapes[names[0]][1:]), dtype=dtype, device=device)
        for name, part in zip(names, joined.split(rows), strict=True):
            if state is None:
                part.normal_(float("norm" in name), RANDOM_DEVIATION, generator=generator)
            else:
                part.copy_(state[name].detach())
        return joined.view(-1, width or joined.shape[-1])

    def layer(at: str) -> LayerWeights:
        head_dim = own_layer(model)[0].head_dim
        return LayerWeights(
            join(f"{at}.input_layernorm.weight"),
            join(*(f"{at}.self_attn.{x}_proj.weight" for x in "qkv")),
            join(*(f"{at}.self_attn.{x}_proj.bias" for x in "qkv"), width=head_dim),
            join(*(f"{at}.self_attn.{x}_norm.weight" for x in "qk"), width=head_dim),
            join(f"{at}.self_attn.o_proj.weight"),
            join(f"{at}.post_attention_layernorm.weight"),
            join(f"{at}.mlp.gate_proj.weight", f"{at}.mlp.up_proj.weight"),
            join(f"{at}.mlp.down_proj.weight"),
        )

    embedding, layers = join(EMBEDDING), [layer(f"model.layers.{i}") for i in range(model.layers)]
    return Weights(embedding, layers, join("model.norm.weight"), embedding if model.tied_head else join(HEAD))


def weight_shapes(model: Model) -> dict[str, tuple[int, ...]]:
    """By transformers' names."""
    (attention, mlp), hidden = own_layer(model), model.hidden
    queries, keys = attention.q_heads * attention.head_dim, attention.kv_heads * attention.head_dim
    projected = {"q": queries, "k": keys, "v": keys}
    layer: dict[str, tuple[int, ...]] = {
        "input_layernorm.weight": (hidden,),
        **{f"self_attn.{x}_proj.weight": (rows, hidden) for x, rows in projected.items()},
        **{f"self_attn.{x}_proj.bias": (rows,) for x, rows in projected.items() if attention.qkv_bias},
        **{f"self_attn.{x}_norm.weight": (attention.head_dim,) for x in "qk" if attention.qk_norm},
        "self_attn.o_proj.weight": (hidden, queries),
        "post_attention_layernorm.weight": (hidden,),
        "mlp.gate_proj.weight": (mlp.width, hidden),
        "mlp.up_proj.weight": (mlp.width, hidden),
        "mlp.down_proj.weight": (hidden, mlp.width),
    }
    return {
        **dict.fromkeys([EMBEDDING] if model.tied_head else [EMBEDDING, HEAD], (model.vocab, hidden)),
        **{f"model.layers.{i}.{name}": shape for i in range(model.layers) for name, shape in layer.items()},
        "model.norm.weight": (hidden,),
    }


def _require_match(model: Model, state: Any, shapes: Mapping[str, tuple[int, ...]]) -> None:
    import torch

    if not isinstance(state, Mapping):
        raise InputError(f"`weights` must be a model's state_dict(), not a {type(state).__name__}")
    for name, shape in shapes.items():
        if not torch.is_tensor(state.get(name)):
            raise InputError(f"`weights` has no tensor {name}, which {model.name} needs")
        if tuple((x := state[name]).shape) != shape:
            raise InputError(
                f"in `weights`, {name} must be {list(shape)} for {model.name}, not {list(x.shape)}"
            )
        if not x.is_floating_point() or x.itemsize < 2 or x.is_meta:
            raise InputError(
                f"in `weights`, {name} must hold 16- or 32-bit floats, not {x.dtype} on {x.device}"
            )
    for name in state.keys() - shapes.keys():
        # A tied head is listed again, and older checkpoints keep RoPE's frequencies.
        if not (state[name].equal(state[EMBEDDING]) if name == HEAD else str(name).endswith(".inv_freq")):
            raise InputError(f"`weights` has {name}, which {model.name} has no place for")
