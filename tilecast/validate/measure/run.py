"""The parts of a validation run: what each measures on a card, and saves in the run's folder."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import asdict, dataclass

from tilecast.errors import InputError
from tilecast.hw_profiles import Gpu
from tilecast.validate.claims.findings import claim_trials
from tilecast.validate.measure.checks import awkward_trials, check, verdicts
from tilecast.validate.measure.logbook import Logbook
from tilecast.validate.measure.power import power_trials
from tilecast.validate.measure.product_trials import product_trials
from tilecast.validate.measure.serving.shapes import serving_trials
from tilecast.validate.measure.shapes import library_trials, own_trials
from tilecast.validate.measure.trials import Trial
from tilecast.validate.scores.counters import counter_trials
from tilecast.validate.scores.ranking import sweep_trials

LIBRARY_SHAPES, OWN_SHAPES = 8, 6  # of the least common family
POWER_SHAPES = 5  # of each family, at 1.7 s a shape


@dataclass(frozen=True)
class Run:
    logbook: Logbook
    gpu: Gpu
    seed: int
    progress: Callable[[Sequence[Trial], str], Iterable[Trial]]
    note: Callable[[str], None]
    shapes: Sequence[Trial] = ()  # the user's, in place of the sample

    def measure(self, parts: Collection[str]) -> None:
        """`parts` are among timings, sweep, claims, power and counters."""
        card = self.logbook.card
        if card.is_rocm and set(parts) != {"timings"}:
            raise InputError("`sweep`, `counters`, `claims` and `power` need an NVIDIA GPU; leave them out")
        if not card.has_kernels:
            if {"sweep", "claims"} & set(parts):
                raise InputError(f"`sweep` and `claims` run our kernels, which need {card.kernels_need}")
            self.note(f"Our kernels need {card.kernels_need}, so only the libraries' are measured.")
        elif not self.shapes and set(parts) != {"power"}:
            self.note("Compiling our kernels, which takes a minute or two the first time")
            card.compile_kernels()
        if "timings" in parts:
            self._timings()
        if "sweep" in parts:
            self.logbook.time(self.progress(list(sweep_trials(self.gpu, self.seed)), "sweeping"), "sweep")
        if "claims" in parts:
            self._claims()
        if "power" in parts:  # last of the timings, since it heats the card
            self._power()
        self.logbook.name_kernels()
        if "counters" in parts:
            trials = counter_trials(self.gpu, self.seed, card.has_kernels)
            for trial, counters in zip(trials, card.counters(trials), strict=True):
                self.logbook.add(f"counters-{trial.table}", trial, asdict(counters))
        for trial, reason in self.logbook.skipped.items():
            self.note(f"skipped {trial}: {reason}")

    def _timings(self) -> None:
        card = self.logbook.card
        wanted = self.shapes or [
            *own_trials(self.gpu, self.seed, OWN_SHAPES),
            *library_trials(self.gpu, self.seed, LIBRARY_SHAPES),
            *serving_trials(self.gpu, self.seed, LIBRARY_SHAPES),
            *product_trials(self.gpu, self.seed, LIBRARY_SHAPES),
        ]
        trials = [
            one for one in self.logbook.installed(wanted, self.note) if card.has_kernels or not one.is_own
        ]
        if own := {trial.impl for trial in trials if trial.is_own}:
            awkward = [trial for trial in awkward_trials() if trial.impl in own]
            to_check = [*awkward, *(trial for trial in trials if trial.is_own)]
            checks = [check(card, trial, trial in awkward) for trial in self.progress(to_check, "checking")]
            self.logbook.report("checks", kernels=[asdict(verdict) for verdict in verdicts(checks)])
            wrong = {one.trial.impl for one in checks if not one.passed}
            trials = [trial for trial in trials if trial.impl not in wrong]  # their speed would mean nothing
        self.logbook.time(self.progress(trials, "timing"))

    def _power(self) -> None:
        wanted = self.shapes or power_trials(self.gpu, self.seed, POWER_SHAPES)
        for trial in self.progress(self.logbook.installed(wanted, self.note), "power"):
            try:
                found = self.logbook.card.sustain(trial)
            except InputError as error:
                self.note(f"Power is not measured: {error}")
                return
            except RuntimeError as error:
                self.logbook.skipped[trial] = str(error).partition("\n")[0]
                continue
            figures = {"sustained_us": round(found.sustained_us, 2), "watts": round(found.watts)}
            limit = None if found.limit_w == self.gpu.power_limit else f"power_limit={found.limit_w:g}W"
            self.logbook.add(
                f"power-{trial.table}", trial, figures | {"sm_mhz": round(found.sm_mhz), "set": limit}
            )

    def _claims(self) -> None:
        time_us: dict[str, float] = {}
        hbm_bytes: dict[str, float] = {}
        try:
            for trial, timing in self.logbook.timings(self.progress(claim_trials("time_us"), "claims")):
                time_us[str(trial)] = round(timing.time_us, 2)
            trials = claim_trials("hbm_bytes")
            for trial, counters in zip(trials, self.logbook.card.counters(trials), strict=True):
                hbm_bytes[str(trial)] = counters.hbm_read_bytes + counters.hbm_write_bytes
        except InputError as error:
            self.note(f"The claims about bytes are not measured: {error}")
        finally:
            self.logbook.report("claims", time_us=time_us, hbm_bytes=hbm_bytes)
