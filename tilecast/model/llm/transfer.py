"""Handing a request's cache from the replica that prefilled it to the one that decodes it."""

from tilecast.model.llm.cache import cache_of
from tilecast.model.llm.deployment import Deployment
from tilecast.model.predict import predict
from tilecast.model.schedules.choice import LIBRARY_DEFAULTS
from tilecast.model.workloads import Collective


def transfer_us(prefill: Deployment, decode: Deployment, tokens: int) -> float:
    """Each GPU that holds part of the sequence uses its own network link, so the fewer set the pace."""
    held = cache_of(decode)
    received_bytes = held.sequence_bytes(tokens) + held.state_bytes
    receivers, senders = (side.attention_tp * side.pp for side in (decode, prefill))
    size = received_bytes * max(1, receivers / senders)
    work = Collective("send", 2 * decode.gpu.node_gpus, size, decode.network)
    return predict(work, decode.gpu, LIBRARY_DEFAULTS).time_us
