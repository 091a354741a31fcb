import pytest

import tilecast
from tilecast import InputError
from tilecast.model.workloads import COLLECTIVES

MIB = 1 << 20


def exchange(size, gpus=8, op="allreduce", gpu="h100", **options):
    return tilecast.collective(gpu=gpu, op=op, gpus=gpus, bytes=size, **options)


@pytest.mark.parametrize(
    ("op", "sent_mib", "hops"),
    [("allreduce", 2 * 48, 6), ("allgather", 48, 3), ("reducescatter", 48, 3), ("send", 64, 1)],
)
def test_a_ring_of_four_sends_three_quarters_of_the_buffer_at_each_pass(op, sent_mib, hops):
    launch = exchange(64 * MIB, 4, op, "a100").main.launch
    assert (launch.link_bytes, launch.link_hops) == (sent_mib * MIB, hops)


@pytest.mark.parametrize(
    ("size", "gpu", "impl", "algorithm"),
    [
        (4096, "h100", "nccl", "low-latency ring"),
        (512 * MIB, "a100", "nccl", "ring"),
        (512 * MIB, "h100", "nccl", "in the switch"),
        (4096, "h100", "vllm", "one-shot"),
        (MIB, "h100", "vllm", "two-shot"),
        (8 * MIB, "a100", "vllm", "ring"),
        (4096, "l40s", "vllm", "low-latency ring"),  # no links, so no reading of peers' memory
    ],
)
def test_the_algorithm_follows_the_size_and_the_links(size, gpu, impl, algorithm):
    assert exchange(size, gpu=gpu, impl=impl).main.launch.kernel == f"allreduce, {algorithm}"


def test_a_pair_in_a_mesh_has_one_link_of_seven():
    # A pair sends the buffer once over one link; eight send 2 x 7 / 8 of it over seven.
    pair, eight = (exchange(1024 * MIB, gpus, gpu="mi300x").time_us for gpus in (2, 8))
    assert pair / eight == pytest.approx(7 / 1.75, rel=0.05)


def test_a_large_exchange_follows_the_link():
    doubled = tilecast.load_gpu("a100", {"link_bandwidth": "2x"})
    before, after = (exchange(1024 * MIB, gpu=gpu) for gpu in ("a100", doubled))
    assert before.bound == "link"
    assert after.time_us == pytest.approx(before.time_us / 2, rel=0.05)


@pytest.mark.parametrize("gpu", tilecast.gpu_names())
def test_no_exchange_beats_the_ideal(gpu):
    for op in COLLECTIVES:
        for size, gpus in [(1, 2), (MIB, 3), (MIB, 8), (4096 * MIB, 16)]:
            estimate = exchange(size, gpus, op, gpu, impl="vllm")
            assert estimate.ideal_us <= estimate.time_us < float("inf")


def test_names_are_read_as_people_write_them():
    estimate = exchange(MIB, op="All-Reduce", gpu="mi300x", impl="nccl")
    assert (estimate.workload.op, estimate.impl) == ("allreduce", "rccl")


def test_bad_input_names_its_cause():
    with pytest.raises(InputError, match="`gpus` must be at least 2"):
        exchange(MIB, gpus=1)
    with pytest.raises(InputError, match="unknown `op` 'broadcast'"):
        exchange(MIB, op="broadcast")


@pytest.mark.parametrize("gpu", ["h100", "b200", "a100", "mi300x"])
def test_no_all_reduce_beats_its_ideal(gpu):
    large = tilecast.collective(gpu=gpu, op="allreduce", gpus=8, bytes=4 * 2**30)
    assert large.ideal_us < large.low_us
    if gpu == "h100":  # the switch sums it, so each GPU sends 9/8 of the buffer and not 14/8
        assert large.ideal_us == pytest.approx(9 / 8 * 4 * 2**30 / 450e3)


def test_an_all_reduce_on_four_nodes_takes_a_networks_time():
    # Published for 32 B200s at 400 Gb/s: 382 us for 256 KiB, and 43.8 ms for 8 GiB.
    assert exchange(MIB // 4, 32, gpu="b200").time_us == pytest.approx(382, rel=0.2)
    large = exchange(8192 * MIB, 32, gpu="b200")
    assert large.time_us == pytest.approx(43_752, rel=0.1)
    # Each of a node's 8 GPUs reduces an eighth over 4 nodes: 2 x 3/4 x 1 GiB.
    assert large.main.launch.network_bytes == 1536 * MIB
    assert large.ideal_us == pytest.approx(1536 * MIB / 50e3)


@pytest.mark.parametrize(
    "network", [100, "100", "100Gb/s", "100 Gbps", "100G", "100 Gbit/s", "12.5GB/s", "0.1Tb/s"]
)
def test_a_slower_network_slows_only_what_leaves_the_node(network):
    assert exchange(8192 * MIB, 32, network=network).ideal_us == pytest.approx(1536 * MIB / 12.5e3)
    assert exchange(MIB, 8, network=network).time_us == exchange(MIB, 8).time_us


@pytest.mark.parametrize("network", [0, -400, "fast", "400 GHz", 4e11])
def test_a_network_that_is_no_rate_is_refused(network):
    with pytest.raises(InputError, match=r"network.*400Gb/s"):
        exchange(MIB, 32, network=network)


def test_deepep_sends_over_the_network_what_other_nodes_experts_take():
    # Published for 128 tokens of DeepSeek-V3 on 32 GPUs: 263 to 273 us to combine.
    combine = exchange(128 * 8 * 7168 * 2, 32, "alltoall", impl="deepep")
    assert combine.main.launch.network_bytes == 0.75 * combine.workload.bytes
    assert combine.time_us == pytest.approx(268, rel=0.1)
    with pytest.raises(InputError, match="must be alltoall"):
        exchange(MIB, impl="deepep")
