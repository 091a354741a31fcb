"""How a checkpoint's formats are named, and what was assumed or not understood in its files."""

import re
from collections.abc import Iterator

from tilecast.model.llm import Deployment
from tilecast.model.llm.formats import Format
from tilecast.model.llm.weights import formats_by_part
from tilecast.readable import listed

MOST_NAMES = 6
MINOR_SHARE = 0.02  # of a part's parameters, below which a format goes unnamed

_QUANTISED_NAME = re.compile(
    r"(?<![a-z0-9])((nv|mx)?fp[48]|int[48]|awq|gptq|w[48]a\d+)(?![a-z0-9])", re.IGNORECASE
)
_WARNINGS = {
    "unread": "{model} may be sized wrongly, since these keys look structural and were not read: {names}",
    "unmatched": "{model} may be sized wrongly, since its quantisation names unknown modules: {names}",
    "uneven": "{model} stores the parts of these in different formats, and the widest was counted: {names}",
    "unfetched": "{model}'s {names}, so it is sized as unquantised",
    "unpaired": "the {names} beside {model} was not read; to pair them, rename the config to config.json",
}


def quantisation(deployment: Deployment) -> str:
    """Such as "fp8" or "MXFP4 experts, the rest bf16". Embeddings, routers and norms are never quantised."""
    parts: dict[str, list[str]] = {}
    rest = ""
    for part, counts in formats_by_part(deployment).items():
        major = [stored for stored, values in counts.most_common() if values >= MINOR_SHARE * counts.total()]
        narrow = list(dict.fromkeys(_name(stored) for stored in major if stored.bits < 16))
        wide = next((stored.name for stored in major if stored.bits >= 16), "")
        rest = rest or wide
        if narrow:
            parts.setdefault(" and ".join(narrow), []).append(
                f"part of {part}" if wide and part == "attention" else f"some {part}" if wide else part
            )
    head = deployment.head_format
    if head.bits < 16:
        parts.setdefault(_name(head), []).append("LM head")
    if not parts or (len(parts) == 1 and not rest and head.bits >= 16):
        return next(iter(parts), rest)
    named = [f"{name} {listed(its)}" for name, its in parts.items()]
    return ", ".join(named + [f"the rest {rest}"] * bool(rest))


def weights_fact(deployment: Deployment) -> str:
    """Such as "fp8 weights" or "MXFP4 experts, the rest bf16"."""
    name = quantisation(deployment)
    return name if "," in name else f"{name} weights"


def _name(stored: Format) -> str:
    """With the bits of its activations, where they are not the usual ones for that name."""
    usual = stored.dtype if stored.dtype == "fp8" or stored.name == "NVFP4" else None
    if stored.activations == usual:
        return stored.name
    return f"{stored.name} (W{stored.bits}A{stored.activations[-1] if stored.activations else 16})"


def format_notes(deployment: Deployment) -> Iterator[str]:
    model, gpu = deployment.model, deployment.gpu
    formats = [stored for counts in formats_by_part(deployment).values() for stored in counts]
    widened = (
        one for one in formats if one.activations and deployment.gemm_dtypes(one)[0] == deployment.wide_dtype
    )
    for name, activations in dict.fromkeys((one.name, one.activations) for one in widened):
        yield f"{gpu.name} has no {activations} tensor cores, so {name} is weight-only."
    if model.kv_dtype == deployment.kv_dtype:
        yield f"The KV cache is {model.kv_dtype}, as the checkpoint states."
    for caveat in model.caveats:
        if caveat.kind == "defaulted":
            yield f"The config leaves some keys to its class's defaults: {_some(caveat.names)}."


def checkpoint_warnings(deployment: Deployment) -> Iterator[str]:
    model, engine = deployment.model, deployment.engine
    if engine and not engine.runs_on(deployment.gpu):
        yield f"{engine.title} does not run on {deployment.gpu.name}, so the GPU's usual kernels stand in."
    for kind, names in model.caveats:
        if kind in _WARNINGS:
            yield _WARNINGS[kind].format(model=model.name, names=_some(names))
        elif kind == "unsized" and deployment.engine and not deployment.weight_bytes:
            yield f"{model.name}'s {_some(names)} could not be sized, so the cache has less space than shown"
    unquantised = not (any(kind.formats for kind in model.kinds) or model.weight_dtype or model.expert_dtype)
    if unquantised and not deployment.given_weight_dtype and (word := _QUANTISED_NAME.search(model.name)):
        yield (
            f"{model.name} is named {word[0]} but states no quantisation; "
            "put its hf_quant_config.json beside its config.json, or give `weight_dtype`"
        )


def _some(names: tuple[str, ...]) -> str:
    """They come from a user's file, so they are cut short and kept to what prints."""
    shown = ["".join(filter(str.isprintable, name[:120])).replace("`", "'") for name in names[:MOST_NAMES]]
    return listed(shown + [f"{len(names) - MOST_NAMES:,} more"] * (len(names) > MOST_NAMES))
