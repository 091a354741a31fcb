"""Every input, declared once. Its flag, column, keyword, limits, help and docs all come from here."""

from dataclasses import replace
from functools import partial

from tilecast.errors import MAX_SIZE
from tilecast.hw_profiles import gpu_names
from tilecast.hw_profiles.engine import ENGINES
from tilecast.model.dtypes import SCALES
from tilecast.model.inputs import forms
from tilecast.model.inputs.forms import BYTES, DTYPE, LENGTHS, NAME, NUMBER, SOURCE, SWITCH, Input
from tilecast.model.schedules import IMPLS
from tilecast.model.schedules.choice import SPLIT_POLICIES, TILE_ORDERS
from tilecast.model.workloads import COLLECTIVES, PHASES, Attention

_tokens = partial(Input, unit="tokens")
_one_of = partial(Input, form=NAME, closed=True)


def _section(title: str, *inputs: Input) -> dict[str, Input]:
    return {one.name: replace(one, section=title) for one in inputs}


INPUTS = {
    **_section(
        "Shape",
        Input("model", "A preset, a config.json, its folder, or a Hugging Face id.", form=SOURCE),
        Input("batch", "Sequences at once.", 1, aliases="batch_size max_concurrency"),
        _tokens(
            "context", "Tokens per sequence, the new ones included.", 4096, aliases="context_len seq_len"
        ),
        _tokens("input_len", "Tokens per prompt.", 1024, form=forms.LENGTH),
        _tokens(
            "output_len", "Tokens generated per prompt.", 256, form=forms.LENGTH, aliases="output_length osl"
        ),
        Input("q_heads", "Query heads."),
        Input("kv_heads", "KV heads.", auto="`q_heads`", aliases="num_kv_heads num_key_value_heads"),
        Input("head_dim", "Width of a query or key head."),
        Input("v_head_dim", "Width of a value head.", auto="`head_dim`", aliases="head_dim_v"),
        Input("latent_dim", "Width of MLA's shared latent.", 512),
        Input("rope_dim", "Width of the rotary part of MLA's key.", 64, zero=True),
        _tokens("q_len", "New tokens per sequence.", auto="1, or all in a prefill", aliases="seqlen_q"),
        _tokens("kv_len", "Keys attended, the new tokens included.", auto="`q_len`", aliases="seqlen_k"),
        Input("q_lens", "The new tokens of each sequence of one batch, such as 31x1,1x2k.", form=LENGTHS),
        Input("kv_lens", "The keys of each sequence of one batch, such as 31x512,1x64k.", form=LENGTHS),
        Input("causal", "Hide later keys from each query.", False, form=SWITCH, aliases="is_causal"),
        _tokens(
            "window", "Keys that a query sees, its own included.", 0, zero=True, aliases="sliding_window"
        ),
        Input("block_mask", "A boolean .npy file of query blocks by key blocks.", form=forms.MASK),
        _tokens("shared_prefix", "The first keys of `kv_len`, which the whole batch shares.", 0, zero=True),
        _one_of("phase", "One of {}.", auto="decode for one new token, else prefill", choices=PHASES),
        Input("m", "Rows of the activation: tokens."),
        Input("n", "Rows of the weight: outputs."),
        Input("k", "The inner dimension: inputs."),
        Input("tokens", "Tokens routed."),
        Input("hidden", "The model's width."),
        Input("inter", "An expert's full width."),
        Input("experts", "Routed experts."),
        Input("topk", "Experts that each token visits."),
        Input("op", "The collective: {}.", form=NAME, choices=COLLECTIVES),
        Input("gpus", "GPUs that take part."),
        Input("bytes", "The whole buffer, as nccl-tests counts it.", form=BYTES, most=MAX_SIZE),
        Input("routing", "Of tokens to experts: uniform, balanced or power_law_1.01.", "uniform", form=NAME),
    ),
    **_section(
        "Number formats",
        Input("dtype", "Of the activations: bf16, fp16, fp8, int8, fp4 or fp32.", "bf16", form=DTYPE),
        Input(
            "weight_dtype", "Of the weights: also int4, fp4, nvfp4.", auto="as stored, or `dtype`", form=DTYPE
        ),
        _one_of(
            "scales", "How narrow weights are scaled: {}.", auto="tensor, or mxfp4", choices=tuple(SCALES)
        ),
        Input(
            "kv_dtype", "Of the KV cache.", auto="as stored, or `dtype`", form=DTYPE, aliases="kv_cache_dtype"
        ),
    ),
    **_section(
        "Parallelism",
        Input("tp", "Tensor-parallel GPUs.", 1, aliases="tensor_parallel_size tp_size"),
        Input("pp", "Pipeline stages.", 1, aliases="pipeline_parallel_size pp_size"),
        Input("ep", "Expert-parallel GPUs.", 1, aliases="expert_parallel_size ep_size"),
        Input("dp_attention", "Split attention by sequence, not by head.", False, form=SWITCH),
        Input("network", "Each GPU's link between nodes, such as 50GB/s.", auto="400Gb/s", form=forms.GBPS),
    ),
    **_section(
        "Kernel",
        Input("impl", "The kernel library.", auto="the GPU's usual one", form=NAME, choices=IMPLS[Attention]),
        Input("engine", "A serving engine: {} or a TOML file.", form=forms.ENGINE, choices=ENGINES),
        _one_of("cache", "cold, or warm if the same data was just read.", "cold", choices=("cold", "warm")),
        _tokens("page_size", "Tokens per page of the KV cache.", auto="the engine's"),
        Input("splits", "Pieces that the keys are cut into.", auto="the library's", aliases="num_splits"),
        _one_of("split_policy", "The rule that picks the splits: {}.", choices=SPLIT_POLICIES),
        Input("block_m", "Query rows per tile."),
        Input("block_n", "Keys per tile."),
        Input("stages", "Stages of the pipeline that loads K and V.", aliases="num_stages"),
        Input("warps", "Warps per block.", aliases="num_warps"),
        _one_of("tile_order", "A Triton grid's order, which decides what L2 keeps: {}.", choices=TILE_ORDERS),
        Input("threads", "Threads per block."),
        Input("regs", "Registers per thread.", zero=True),
        Input("smem_bytes", "Shared memory per block: 65536 or 64KiB.", form=BYTES, unit="B", zero=True),
    ),
    **_section(
        "Memory",
        Input("memory_fraction", "The share that may be used.", 0.9, "the engine's, or 0.9", NUMBER, most=1),
        Input("weight_bytes", "One GPU's weights as measured, such as 57.75GiB.", form=BYTES, unit="bytes"),
    ),
    **_section(
        "Serving",
        _one_of("mode", "static: one batch. serving: always full.", "static", choices=("static", "serving")),
        _tokens("chunk_size", "Prompt tokens prefilled per step.", aliases="max_num_batched_tokens"),
        Input("step_overhead_us", "Host time added to each step.", 0.0, form=NUMBER, unit="us", zero=True),
        Input("draft", "Speculate with a draft model, ngram, or a cost as a share of a step.", form=SOURCE),
        Input("draft_len", "Tokens drafted per step.", auto="the best number, or 3 in a simulation"),
        Input("acceptance", "The chance that a drafted token is accepted.", form=NUMBER, zero=True, most=1),
    ),
    **_section(
        "Traffic",
        Input("trace", "A file of requests: our table, or an Azure or Mooncake trace.", form=forms.FILE),
        Input(
            "rate", "Requests per second, at random; or a trace's, rescaled.", form=NUMBER, unit="requests/s"
        ),
        Input("concurrency", "Clients that each send their next request when their last one ends."),
        Input("requests", "Requests to simulate.", auto="all of a trace, or 1,000, or 4 per client"),
        Input("seed", "Of the random lengths, arrivals and accepted drafts.", 0, zero=True),
        _tokens("prefix_len", "The first tokens of each prompt, which are a shared prefix.", 0, zero=True),
        Input("prefixes", "Different prefixes, of which each request takes one at random.", 1),
    ),
    **_section(
        "Fleet",
        Input("max_seqs", "Sequences that a replica runs at once.", auto="the engine's"),
        Input("replicas", "Copies of the server, behind a balancer.", 1),
        Input("prefill_replicas", "Workers that only prefill. The replicas then only decode.", 0, zero=True),
        Input("prefill_tp", "Tensor-parallel GPUs of a prefill worker.", auto="the replicas' layout"),
    ),
    **_section(
        "Targets and prices",
        Input("max_ttft_ms", "The longest time to first token (TTFT).", form=NUMBER, unit="ms"),
        Input("max_tpot_ms", "The longest time per output token (TPOT).", form=NUMBER, unit="ms"),
        Input("max_itl_ms", "The longest inter-token latency (ITL).", form=NUMBER, unit="ms"),
        Input("percentile", "At which the targets hold under traffic.", 99, form=NUMBER, most=100),
        Input("users", "Requests in flight that the fleet must hold."),
        Input("price", "Dollars per GPU-hour: a100=1.5,h100=3, or one price for all.", form=forms.PRICES),
    ),
}
DEFAULTS = {name: one.default for name, one in INPUTS.items()}
# The GPU is an argument too, but sweeps and tables keep it apart, with the overrides of its figures.
_GPU = Input("gpu", "A name from 'tilecast gpus', or a TOML file.", form=forms.GPU, choices=gpu_names())
ARGUMENTS = INPUTS | _section("GPU", _GPU)
