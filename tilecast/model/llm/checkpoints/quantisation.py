"""Read each tool's quantisation settings into one form: rules that give modules their formats."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, NamedTuple

from tilecast.errors import InputError
from tilecast.model.llm.checkpoints.config_keys import Keys, whole
from tilecast.model.llm.formats import PLAIN, Format

NVFP4 = Format("fp4", 4, "fp4", group=16, group_bytes=1)
MXFP8 = Format("fp8", 8, "fp8", group=32, group_bytes=1)
CHANNEL_FP8 = PLAIN["fp8"]._replace(per_channel=True)
BLOCK_FP8 = Format("fp8", 8, "fp8", group=128, group_bytes=4, rows=128)

_MODELOPT = {
    "FP8": PLAIN["fp8"],
    "FP8_PER_CHANNEL_PER_TOKEN": CHANNEL_FP8,
    "FP8_PB_WO": BLOCK_FP8,  # which engines run with fp8 activations, despite its name
    "MXFP8": MXFP8,
    "NVFP4": NVFP4,
    "NVFP4_AWQ": NVFP4,
    "W4A16_NVFP4": NVFP4._replace(activations=None),
    "W4A8_NVFP4_FP8": NVFP4._replace(activations="fp8"),
    "MXFP4": PLAIN["fp4"]._replace(activations="fp4"),
    "W4A8_MXFP4_FP8": PLAIN["fp4"]._replace(activations="fp8"),
    "W4A16_AWQ": Format("int4", 4, None, 128, 2),
    "W4A8_AWQ": Format("int4", 4, "fp8", 128, 2),
    "W8A8_SQ_PER_CHANNEL": Format("int8", 8, "int8"),
}
_EXCLUSIONS = (
    "modules_to_not_convert",
    "ignored_layers",
    "ignore",
    "exclude_modules",
    "exclude",
    "llm_int8_skip_modules",
)
# Settings that change a checkpoint's size in a way that is not modelled.
_UNREAD = ("sparsity_config", "layer_type_quant_config")


class Rule(NamedTuple):
    """The format of the modules that `patterns` name: whole names, wildcards, or `re:` and an expression."""

    patterns: tuple[str, ...]
    format: Format | None


class Quantisation(NamedTuple):
    """The first rule that names a module decides, and the rest take `default`."""

    default: Format | None = None
    rules: tuple[Rule, ...] = ()
    experts: Format | None = None  # the routed experts' default, where it differs
    names: Literal["whole", "part"] = "part"  # whether a plain name also covers the modules inside it
    kv_dtype: str | None = None
    unread: tuple[str, ...] = ()


def read_quantisation(settings: Mapping[str, Any], fp4_experts: bool = False) -> Quantisation:
    if not settings:
        return Quantisation()
    keys = Keys(settings)
    if "quantization" in keys:  # hf_quant_config.json
        keys = keys.part("quantization")
    method = keys.text("quant_method").lower().replace("_", "-")
    if method.startswith("modelopt") or (not method and ("quant_algo" in keys or "quantization" in settings)):
        method = "modelopt"
    elif not method and ("load_in_4bit" in keys or "load_in_8bit" in keys):
        method = "bitsandbytes"
    if method not in _READERS:
        raise _unknown(method)
    found = _READERS[method](keys)
    spared = Rule(tuple(str(name) for key in _EXCLUSIONS for name in keys.items(key)), None)
    kv_dtype, unread_cache = _cache_type(keys)
    return found._replace(
        rules=tuple(rule for rule in (spared, *found.rules) if rule.patterns),
        experts=found.experts or (PLAIN["fp4"] if fp4_experts and found.default != NVFP4 else None),
        kv_dtype=kv_dtype,
        unread=(*(key for key in _UNREAD if settings.get(key)), *unread_cache),
    )


def _unknown(name: str) -> InputError:
    return InputError(
        f"tilecast does not know this {name[:40]!r} quantisation; "
        "remove quantization_config or hf_quant_config.json, and give the nearest `weight_dtype`"
    )


def _cache_type(keys: Keys) -> tuple[str | None, tuple[str, ...]]:
    """The cache's type, or else the key that states one which is not modelled."""
    for key in ("kv_cache_scheme", "kv_cache_quant_algo"):
        if keys.holds(key, dict):
            scheme = keys.part(key)
            stated = f"{scheme.text('type')}{scheme.size('num_bits', 0)}"
        else:
            stated = keys.text(key).lower()
        if stated not in ("", "0", "none"):
            return ("fp8", ()) if stated in ("fp8", "float8") else (None, (key,))
    return ("fp8" if keys.table("kv_cache_quant_config") else None), ()


def _integer(bits: int, group: float, zeros: bool, activations: str | None = None) -> Format:
    """A 16-bit scale for each group, and perhaps a zero as wide as a value."""
    if bits not in (2, 3, 4, 5, 6, 8):
        raise _unknown(f"{bits}-bit")
    size = max(0, int(group))  # -1 is a scale per row
    return Format(
        "int8" if bits > 4 else "int4", bits, activations, size, 2 + zeros * bits / 8 if size else 0
    )


def _floating(bits: int, group: int, activations: str | None, block: Iterable[Any] = ()) -> Format:
    if bits not in (4, 8):
        raise _unknown(f"{bits}-bit float")
    if sides := [whole("a block's side", side, 1) for side in block]:
        return Format(f"fp{bits}", bits, activations, sides[-1], 1 if sides == [1, 32] else 4, sides[0])
    return Format(f"fp{bits}", bits, activations, group, (1 if group <= 32 else 2) if group else 0)


def _fp8(keys: Keys) -> Quantisation:
    experts = keys.text("moe_quant_algo") or keys.text("store_dtype")
    known = {"": None, "fp8": None, "nvfp4": NVFP4, "mxfp4": PLAIN["fp4"]}
    if experts.lower() not in known:
        raise _unknown(experts)
    return Quantisation(
        _floating(8, 0, "fp8", keys.items("weight_block_size")), experts=known[experts.lower()]
    )


def _awq_or_gptq(keys: Keys) -> Quantisation:
    """Also AutoRound, which writes the same files. Each may override the bits and group by module."""
    bits, group = (
        keys.size("bits", keys.size("w_bit", 4)),
        keys.number("group_size", keys.number("q_group_size", 128)),
    )
    kind = keys.text("data_type") or "int"

    def stored(own: Keys) -> Format | None:
        if (own_bits := own.size("bits", bits)) >= 16:
            return None
        if (own_kind := own.text("data_type") or kind) != "int":
            raise _unknown(own_kind)
        return _integer(own_bits, own.number("group_size", group), keys.flag("zero_point", True))

    rules = [
        Rule(
            ("re:" + pattern.removeprefix("-:").removeprefix("+:"),),
            None if pattern[:2] == "-:" else stored(own),
        )
        for pattern, own in keys.parts("dynamic").items()
    ]
    extra = keys.parts("extra_config")
    rules += _by_format(
        (f"re:.*{name}" if ".*" in name or "\\" in name else name, stored(own)) for name, own in extra.items()
    )
    default = stored(Keys({}))
    rules.append(Rule(("lm_head",) * keys.flag("lm_head"), default))
    if groups := keys.items("modules_in_block_to_quantize"):
        names = (str(name) for group in groups for name in (group if isinstance(group, list) else [group]))
        return Quantisation(None, (*rules, Rule(tuple(names), default)))
    return Quantisation(default, tuple(rules))


def _bitsandbytes(keys: Keys) -> Quantisation:
    if not keys.flag("load_in_4bit", keys.flag("_load_in_4bit")):
        return Quantisation(PLAIN["int8"])
    # An fp32 scale for 64 values, or an 8-bit one that itself has an fp32 scale for 256.
    return Quantisation(
        Format("int4", 4, None, 64, 1 + 4 / 256 if keys.flag("bnb_4bit_use_double_quant") else 4)
    )


def _compressed_tensors(keys: Keys) -> Quantisation:
    if not (keys.table("config_groups") or "kv_cache_scheme" in keys or "sparsity_config" in keys):
        raise InputError("its quantisation has no config_groups")
    default, rules = None, []
    for group in keys.parts("config_groups").values():
        stored = (
            _scheme(group.part("weights"), group.part("input_activations")) if "weights" in group else None
        )
        targets = list(map(str, group.items("targets"))) or ["Linear"]
        default = stored if "Linear" in targets else default
        rules.append(Rule(tuple(target for target in targets if target != "Linear"), stored))
    return Quantisation(default, tuple(rules), names="whole")


def _scheme(weights: Keys, inputs: Keys) -> Format | None:
    narrow = inputs.size("num_bits", 16) <= 8
    activations = (
        f"{'fp' if inputs.text('type') == 'float' else 'int'}{inputs.size('num_bits')}" if narrow else None
    )
    bits, group = weights.size("num_bits"), max(0, int(weights.number("group_size")))
    if bits >= 16:
        return None
    if weights.text("type") == "float":
        stored = _floating(bits, group, activations, weights.items("block_structure"))
        return stored._replace(per_channel=weights.text("strategy").endswith("channel"))
    return _integer(bits, group, not weights.flag("symmetric", True), activations)


def _modelopt(keys: Keys) -> Quantisation:
    def stored(own: Keys) -> Format:
        if not (found := _MODELOPT.get(algorithm := own.text("quant_algo").upper())):
            raise _unknown(algorithm)
        return found._replace(group=own.size("group_size", found.group)) if found.bits == 4 else found

    if layers := keys.parts("quantized_layers"):
        return Quantisation(None, _by_format((name, stored(own)) for name, own in layers.items()))
    if keys.text("quant_algo").upper() in ("", "MIXED_PRECISION") and "config_groups" in keys:
        return _compressed_tensors(keys)._replace(names="part")
    return Quantisation(stored(keys) if "quant_algo" in keys else None)  # else the cache alone is quantised


def _quark(keys: Keys) -> Quantisation:
    def scheme(spec: Keys) -> Keys:
        """In compressed-tensors' terms."""
        dtype = spec.text("dtype") or "bfloat16"
        known = {
            "fp8_e4m3": 8,
            "fp8_e5m2": 8,
            "fp4": 4,
            "int8": 8,
            "int4": 4,
            "uint4": 4,
            "bfloat16": 16,
            "float16": 16,
        }
        if dtype not in known:
            raise _unknown(f"quark {dtype}")
        return Keys(
            {
                "num_bits": known[dtype],
                "type": "int" if "int" in dtype else "float",
                "group_size": spec.number("group_size"),
                "symmetric": spec.flag("symmetric", True),
                "strategy": spec.text("qscheme"),
                "block_structure": spec.items("block_size"),
            }
        )

    def stored(own: Keys) -> Format | None:
        if own.holds("weight", list) or own.holds("input_tensors", list):
            raise _unknown("quark two-stage")
        return _scheme(scheme(own.part("weight")), scheme(own.part("input_tensors")))

    rules = tuple(Rule((name,), stored(own)) for name, own in keys.parts("layer_quant_config").items())
    return Quantisation(stored(keys.part("global_quant_config")), rules)


def _by_format(formats: Iterable[tuple[str, Format | None]]) -> tuple[Rule, ...]:
    names = defaultdict(list)
    for name, stored in formats:
        names[stored].append(name)
    return tuple(Rule(tuple(patterns), stored) for stored, patterns in names.items())


_READERS: dict[str, Callable[[Keys], Quantisation]] = {
    "fp8": _fp8,
    **dict.fromkeys(("fbgemm-fp8", "w8a8-fp8"), lambda _: Quantisation(CHANNEL_FP8)),
    **dict.fromkeys(("awq", "gptq", "auto-round"), _awq_or_gptq),
    "w8a8-int8": lambda _: Quantisation(Format("int8", 8, "int8")),
    "mxfp4": lambda _: Quantisation(experts=PLAIN["fp4"]),  # which engines have for experts alone
    "mxfp8": lambda _: Quantisation(MXFP8),
    "nvfp4": lambda _: Quantisation(NVFP4),
    "bitsandbytes": _bitsandbytes,
    "compressed-tensors": _compressed_tensors,
    "modelopt": _modelopt,
    "quark": _quark,
}
