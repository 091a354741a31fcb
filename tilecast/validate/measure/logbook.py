"""Time trials into a folder of CSV tables. Each is whole after every row, so Ctrl-C loses nothing."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from tilecast.errors import InputError
from tilecast.files import replacing, write_text
from tilecast.tables.write import write_csv
from tilecast.validate.measure import rocm
from tilecast.validate.measure.card import Card
from tilecast.validate.measure.stopwatch import Timing
from tilecast.validate.measure.trials import Trial

FORMAT_VERSION = 1

# The recorded runs' columns, in their order. Any other that a row fills follows them.
COLUMNS = (
    *("gpu", "impl", "phase", "batch", "q_heads", "kv_heads", "head_dim", "q_len", "kv_len", "causal"),
    *("window", "m", "n", "k", "dtype", "kv_dtype", "time_us", "spread_pct"),
)


class Logbook:
    """`gpu` is what the tables' gpu column says: a built-in name, a profile's path, or with None nothing."""

    def __init__(self, folder: Path, card: Card, gpu: str | None) -> None:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            if any(folder.iterdir()):
                raise InputError(f"{folder} is not empty; name a new folder, so that no run is overwritten")
        except OSError as error:
            raise InputError(f"cannot write to {folder}: {error.strerror}") from None
        self.folder, self.card, self.gpu = folder, card, gpu
        self.versions = card.versions
        self.skipped: dict[Trial, str] = {}  # with the reason
        self._tables: dict[str, dict[Trial, dict[str, Any]]] = defaultdict(dict)

    def installed(self, trials: Sequence[Trial], note: Callable[[str], None]) -> list[Trial]:
        """Those whose library is installed. `note` hears of the other libraries."""
        if self.card.is_rocm:
            note(rocm.LIMITS)
            return list(rocm.translated(trials, self.card.rocm_impls))
        missing = [name for name in dict.fromkeys(one.library for one in trials) if not self.card.has(name)]
        if missing:
            note(f"Not installed, and so not timed: {', '.join(missing)}.")
        return [trial for trial in trials if trial.library not in missing]

    def timings(self, trials: Iterable[Trial]) -> Iterator[tuple[Trial, Timing]]:
        """A trial that this card cannot run, say for lack of memory, is skipped."""
        for trial in trials:
            try:
                yield trial, self.card.time(trial)
            except (RuntimeError, ValueError, ImportError, InputError) as error:
                self.skipped[trial] = str(error).partition("\n")[0]

    def time(self, trials: Iterable[Trial], table: str = "") -> None:
        for trial, timing in self.timings(trials):
            figures = {"time_us": round(timing.time_us, 2), "spread_pct": round(timing.spread_pct, 1)}
            self.add(table or trial.table, trial, figures)

    def report(self, name: str, **contents: Any) -> None:
        """Save what is no table of timings, as JSON."""
        keys = {"format_version": FORMAT_VERSION, "gpu": self.gpu, "versions": self.versions, **contents}
        write_text(self.folder / f"{name}.json", json.dumps(keys, indent=1) + "\n")

    def add(self, table: str, trial: Trial, figures: Mapping[str, Any]) -> None:
        self._tables[table][trial] = {"gpu": self.gpu, **trial.cells, **figures}
        self._save(table)

    def name_kernels(self) -> None:
        """Add what each timed trial launches. This uses the profiler, so nothing may be timed after it."""
        for table, rows in self._tables.items():
            for row, launched in zip(rows.values(), self.card.trace(list(rows)), strict=False):
                row |= asdict(launched)
            self._save(table)

    def _save(self, table: str) -> None:
        rows = [row | {"versions": self.versions} for row in self._tables[table].values()]
        filled = {key: None for row in rows for key, value in row.items() if value is not None}
        keys = [*(key for key in COLUMNS if key in filled), *(key for key in filled if key not in COLUMNS)]
        with (
            replacing(self.folder / f"{table}.csv") as draft,
            draft.open("w", encoding="utf-8", newline="") as file,
        ):
            write_csv(rows, keys, file)
