"""What `tilecast.kernels.Decoder` can run, and so what an `impl` of own can predict."""

from tilecast.errors import InputError
from tilecast.model.llm.description import Model
from tilecast.model.llm.layers import GroupedAttention, Mlp
from tilecast.model.schedules.own.layer_ops import WIDEST_NORM
from tilecast.model.schedules.own.linear import ROW_GRANULE
from tilecast.model.schedules.own.options import require_16_bits
from tilecast.model.schedules.own.tiles import HEAD_DIMS

MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3")


def require_own_setup(model: Model, gpus: int, has_engine: bool, dtype: str, **stored: str) -> None:
    own_layer(model)
    require_16_bits("own", dtype=dtype)
    if gpus > 1 or has_engine:
        raise InputError("`impl` own runs on one GPU with no engine; leave out `tp`, `pp` and `engine`")
    for name, its in stored.items():
        if its != dtype:
            raise InputError(f"`impl` own keeps everything in {dtype}, so `{name}` cannot be {its}")


def own_layer(model: Model) -> tuple[GroupedAttention, Mlp]:
    """The one kind of layer in a model that the decoder can run."""
    attention, mlp = model.attention[0], model.feed_forward[-1]
    if not isinstance(attention, GroupedAttention):
        raise cannot_run(model.name, "attention other than MHA or GQA")
    if not isinstance(mlp, Mlp):
        raise cannot_run(model.name, "experts")
    lacking = {
        "layers of several kinds": len(model.attention) > 1 or len(model.feed_forward) > 1,
        "quantised weights": model.weight_dtype or model.head_format or attention.formats or mlp.formats,
        "a vision tower": model.vision,
        f"a head dim of {attention.head_dim}": attention.head_dim not in HEAD_DIMS,
        "attention chunks, gates or sinks": attention.chunk or attention.gated or attention.sinks,
        "an MLP without a gate": not mlp.gated,
        "a bias outside the QKV projection": attention.out_bias or mlp.bias or model.norm_bias,
        "learned positions": model.positions,
        "norms other than one before each sublayer": model.norms != 2 or model.streams > 1,
        f"a width that is no multiple of {ROW_GRANULE}": model.hidden % ROW_GRANULE
        or mlp.width % ROW_GRANULE,
        f"a hidden size above {WIDEST_NORM:,}": model.hidden > WIDEST_NORM,
    }
    if features := [feature for feature, found in lacking.items() if found]:
        raise cannot_run(model.name, " and ".join(features))
    if model.model_type not in (*MODEL_TYPES, ""):  # a `Model` made by hand may have none
        raise cannot_run(model.name, f"the model_type {model.model_type!r}")
    return attention, mlp


def cannot_run(name: str, feature: str) -> InputError:
    return InputError(
        f"tilecast's own decoder cannot run {name}, which has {feature}; "
        "it runs dense Llama, Mistral and Qwen models in 16 bits"
    )
