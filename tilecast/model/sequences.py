"""A batch's sequences, from the lengths that a user gives."""

from collections import Counter
from collections.abc import Iterable

from tilecast.errors import InputError
from tilecast.model.workloads import Sequences

Lengths = Iterable[int] | None


def read_sequences(
    batch: int | None, q_len: int | None, kv_len: int | None, q_lens: Lengths, kv_lens: Lengths, packed: bool
) -> tuple[Sequences, ...]:
    """With no keys given, a sequence attends to itself. So it does with no new tokens given, if `packed`."""
    queries, keys = _lengths("q_len", q_len, q_lens), _lengths("kv_len", kv_len, kv_lens)
    if not (keys := keys or queries):
        raise InputError("give `kv_len`, or `kv_lens` for an uneven batch")
    queries = queries or (keys if packed else [1])
    if q_lens is None and kv_lens is None:
        return (Sequences(1 if batch is None else batch, queries[0], keys[0]),)

    if q_lens is not None and kv_lens is not None and len(queries) != len(keys):
        raise InputError(
            f"`q_lens` has {len(queries)} lengths and `kv_lens` {len(keys)}; give one per sequence"
        )
    count, name = max(len(queries), len(keys)), "q_lens" if kv_lens is None else "kv_lens"
    if batch not in (None, count):
        raise InputError(f"`batch` is {batch}, but `{name}` holds {count} lengths; leave `batch` out")
    pairs = Counter(zip(queries * (count // len(queries)), keys * (count // len(keys)), strict=True))
    return tuple(Sequences(copies, *pair) for pair, copies in pairs.items())


def _lengths(name: str, shared: int | None, each: Lengths) -> list[int]:
    if each is None:
        return [] if shared is None else [shared]
    if shared is not None:
        raise InputError(f"give `{name}` or `{name}s`, not both")
    if not (lengths := list(each)):
        raise InputError(f"`{name}s` must hold at least one length")
    return lengths
