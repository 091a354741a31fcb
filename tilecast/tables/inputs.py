"""Every input, defined once: a flag and a column both get their parser and their help from here."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from tilecast.errors import InputError
from tilecast.hw_profiles.engine import ENGINES, load_engine
from tilecast.model.dtypes import ELEMENT_BYTES, parse_dtype
from tilecast.model.schedules import IMPLS
from tilecast.model.schedules.choice import SPLIT_POLICIES, TILE_ORDERS
from tilecast.model.workloads import PHASES, Attention
from tilecast.tables.ranges import capped, items_of, parse_lengths, parse_numbers, refuse_grouping
from tilecast.tables.values import parse_bytes, parse_keyword, parse_number, parse_switch, parse_whole

ANY_GPU = ""
AUTO = "auto"  # in a list or a cell, leaves the input to its default


@dataclass(frozen=True)
class Input:
    name: str  # of the argument and the column; the flag has hyphens
    metavar: str
    parse: Callable[[str], Any]
    help: str
    section: str = ""  # of a command's help
    choices: Collection[str] = ()  # for shell completion; the model does the checking
    listed: bool = True  # false where commas belong to the one value

    @property
    def is_number(self) -> bool:
        return self.parse in (parse_whole, parse_bytes, parse_number)

    @property
    def is_switch(self) -> bool:
        return self.parse is parse_switch

    def parse_list(self, text: str) -> list[Any]:
        """The values that a flag sweeps. None stands for the default."""
        if not self.listed:
            return [self.parse(text)]
        if self.is_number:
            refuse_grouping(text)
        return capped(value for item in items_of(text) for value in self._values(item))

    def _values(self, item: str) -> list[Any]:
        if item.lower() == AUTO:
            return [None]
        return parse_numbers(item, self.parse) if self.is_number else [self.parse(item)]


def parse_prices(text: str) -> dict[str, float]:
    """Dollars an hour by GPU name. A number alone is the price of ANY_GPU."""
    if "=" not in text and "," not in text:
        return {ANY_GPU: parse_number(text.strip().removeprefix("$"))}
    prices = {}
    for item in items_of(text):
        gpu, equals, dollars = item.rpartition("=")
        if not equals:
            raise InputError(f"{item[:80]!r} is not GPU=DOLLARS_AN_HOUR, as in a100=1.5,h100=3")
        prices[gpu.strip()] = parse_number(dollars.strip().removeprefix("$"))
    return prices


def _engine(text: str) -> str:
    return str(load_engine(text.strip()) or "none")


def _whole(name: str, help: str) -> Input:
    return Input(name, "N", parse_whole, help)


def _number(name: str, help: str, metavar: str = "X") -> Input:
    return Input(name, metavar, parse_number, help)


def _bytes(name: str, help: str) -> Input:
    return Input(name, "BYTES", parse_bytes, help)


def _switch(name: str, help: str) -> Input:
    return Input(name, "", parse_switch, help)


def _keyword(name: str, help: str, choices: Collection[str] = ()) -> Input:
    return Input(name, "NAME", parse_keyword, help.format(", ".join(choices)), choices=choices)


def _dtype(name: str, help: str) -> Input:
    return Input(name, "TYPE", partial(parse_dtype, argument=name), help, choices=ELEMENT_BYTES)


def _section(title: str, *inputs: Input) -> dict[str, Input]:
    return {one.name: replace(one, section=title) for one in inputs}


INPUTS = {
    **_section(
        "Shape",
        Input("model", "MODEL", str.strip, "A preset, a config.json, its folder, or a Hugging Face id."),
        _whole("batch", "Sequences at once."),
        _whole("context", "Tokens of each sequence, the new ones included; by default 4,096."),
        _whole("input_len", "Tokens of each prompt; by default 1,024."),
        _whole("output_len", "Tokens generated for each prompt; by default 256."),
        _whole("q_heads", "Query heads."),
        _whole("kv_heads", "Key and value heads; by default as many as query heads."),
        _whole("head_dim", "Width of a query or key head."),
        _whole("v_head_dim", "Width of a value head, if it differs."),
        _whole("latent_dim", "Width of MLA's shared latent."),
        _whole("rope_dim", "Width of the rotary part of MLA's key."),
        _whole("q_len", "New tokens of each sequence; 1, or none given, is decode."),
        _whole("kv_len", "Keys attended, the new tokens included."),
        Input(
            "q_lens",
            "LENGTHS",
            parse_lengths,
            "New tokens of each sequence, such as 31x1,1x2k.",
            listed=False,
        ),
        Input("kv_lens", "LENGTHS", parse_lengths, "One uneven batch, such as 31x512,1x64k.", listed=False),
        _switch("causal", "Hide later keys from each query."),
        _whole("window", "Keys that a query sees, its own included; 0 is no window."),
        _keyword("phase", "{}. By default it follows from the new tokens.", PHASES),
        _whole("m", "Rows of the activation: tokens."),
        _whole("n", "Rows of the weight: outputs."),
        _whole("k", "The inner dimension: inputs."),
        _whole("tokens", "Tokens routed."),
        _whole("hidden", "The model's width."),
        _whole("inter", "An expert's full width."),
        _whole("experts", "Routed experts."),
        _whole("topk", "Experts that each token visits."),
        _keyword("op", "The collective."),
        _whole("gpus", "GPUs that take part."),
        _bytes("bytes", "The whole buffer, as nccl-tests counts it."),
        _keyword("routing", "How tokens spread over experts: uniform, balanced or power_law_1.01."),
    ),
    **_section(
        "Number formats",
        _dtype("dtype", "Of the activations: bf16, fp16, fp8, int8 or fp32."),
        _dtype("weight_dtype", "Of the weights, if they differ: also int4 or fp4."),
        _dtype("kv_dtype", "Of the KV cache, if it differs."),
    ),
    **_section(
        "Parallelism",
        _whole("tp", "Tensor-parallel GPUs."),
        _whole("pp", "Pipeline stages."),
        _whole("ep", "Expert-parallel GPUs."),
        _switch("dp_attention", "Give each GPU its own sequences in attention, instead of its own heads."),
    ),
    **_section(
        "Kernel",
        _keyword("impl", "The kernel library; by default the GPU's usual one.", tuple(IMPLS[Attention])),
        Input(
            "engine",
            "ENGINE",
            _engine,
            f"A serving engine: {', '.join(ENGINES)} or a TOML file.",
            choices=ENGINES,
        ),
        _keyword("cache", "cold, or warm if the same data was just read.", ("cold", "warm")),
        _whole("page_size", "Tokens in a page of the KV cache."),
        _whole("splits", "Pieces that the keys are cut into; by default the library's choice."),
        _keyword("split_policy", "The rule that picks the splits: {}.", SPLIT_POLICIES),
        _whole("block_m", "Query rows of a tile."),
        _whole("block_n", "Keys of a tile."),
        _whole("stages", "K and V tiles kept in shared memory."),
        _whole("warps", "Warps of a block."),
        _keyword("tile_order", "The order of a triton grid, which decides what L2 keeps: {}.", TILE_ORDERS),
        _whole("threads", "Threads of a block."),
        _whole("regs", "Registers of a thread."),
        _bytes("smem_bytes", "Shared memory of a block: 65536 or 64KiB."),
    ),
    **_section(
        "Memory",
        _number("memory_fraction", "The share of each GPU's memory that may be used; by default 0.9."),
        _bytes("weight_bytes", "A GPU's weights as measured, such as 57.75GiB, in place of the count."),
    ),
    **_section(
        "Serving",
        _keyword("mode", "static: one batch, run to its end. serving: always full.", ("static", "serving")),
        _whole("chunk_size", "Prompt tokens prefilled in one step."),
        _number("step_overhead_us", "Host time added to each step.", "US"),
        Input(
            "draft",
            "MODEL",
            str.strip,
            "Speculate with a draft model, ngram, or a cost as a share of a step.",
        ),
        _whole("draft_len", "Tokens drafted in a step; by default the best number."),
        _number("acceptance", "The chance that a drafted token is accepted, from 0 to 1."),
    ),
    **_section(
        "Targets and prices",
        _number("max_ttft_ms", "The longest time to the first token.", "MS"),
        _number("max_tpot_ms", "The longest time for each later token.", "MS"),
        _whole("users", "Requests in flight that the fleet must hold."),
        Input(
            "price",
            "GPU=DOLLARS,...",
            parse_prices,
            "Each GPU's price for an hour, or one for all.",
            listed=False,
        ),
    ),
}
