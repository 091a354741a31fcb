"""A batch as the libraries take it: its sequences' lengths, their offsets, and a table of shuffled pages."""

from itertools import accumulate

from tilecast.model.launch import ceil_div
from tilecast.model.workloads import Attention
from tilecast.validate.measure.stopwatch import Tensor

DEVICE = "cuda"


def int32(values: list[int]) -> Tensor:
    import torch

    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


class Layout:
    def __init__(self, work: Attention, page_size: int = 1) -> None:
        self.q_lens = [run.q_len for run in work.sequences for _ in range(run.batch)]
        self.kv_lens = [run.kv_len for run in work.sequences for _ in range(run.batch)]
        self.page_size, self.page_counts = page_size, [ceil_div(keys, page_size) for keys in self.kv_lens]
        self.keys, self.pages = sum(self.kv_lens), sum(self.page_counts)
        self.lengths = int32(self.kv_lens)
        self.q_starts, self.kv_starts, self.page_starts = (
            int32([0, *accumulate(counts)]) for counts in (self.q_lens, self.kv_lens, self.page_counts)
        )

    def page_list(self) -> Tensor:
        """Every sequence's pages, end to end. They are scattered, as in a server that has run a while."""
        import torch

        order = torch.randperm(self.pages, generator=torch.Generator().manual_seed(0))
        return order.to(DEVICE, torch.int32)

    def page_table(self) -> Tensor:
        """The same pages, with a row for each sequence."""
        from torch.nn.utils.rnn import pad_sequence

        return pad_sequence(list(self.page_list().split(self.page_counts)), batch_first=True)

    def new_slots(self) -> Tensor:
        """The rows of the cache that the new tokens go to."""
        import torch

        table, size = self.page_table().cpu().long(), self.page_size
        pairs = zip(self.q_lens, self.kv_lens, strict=True)
        places = [torch.arange(kv_len - q_len, kv_len) for q_len, kv_len in pairs]
        slots = [row[at // size] * size + at % size for row, at in zip(table, places, strict=True)]
        return torch.cat(slots).to(DEVICE)
