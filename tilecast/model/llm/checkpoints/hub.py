"""Fetch a model's small files from Hugging Face, within a time limit and with the cause of any failure."""

import queue
import threading
from contextlib import suppress
from pathlib import Path

TIMEOUT_S = 10  # for an answer; a download gets as long again

_OWN_COPY = "the path of its config.json"


class HubError(Exception):
    """Its arguments are the cause, and what to give instead."""


def fetch(repository: str, revision: str | None, name: str) -> Path | None:
    """The file, or None if the repository has no such file. The cache answers where the Hub does not."""
    from huggingface_hub import errors, try_to_load_from_cache

    outcomes: queue.SimpleQueue[Path | Exception | None] = queue.SimpleQueue()

    def attempt() -> None:
        try:
            outcomes.put(_download(repository, revision, name))
        except (
            Exception
        ) as error:  # the HTTP library, and so its errors, change with huggingface_hub's version
            outcomes.put(error)

    # The library retries a stalled download for minutes, and has no limit to set.
    threading.Thread(target=attempt, daemon=True).start()
    try:
        outcome = outcomes.get(timeout=2 * TIMEOUT_S)
    except queue.Empty:
        outcome = TimeoutError()
    if not isinstance(outcome, Exception):
        return outcome
    if isinstance(outcome, errors.HFValidationError):
        raise HubError("is no file here and no valid id", "the right id")
    if cached := try_to_load_from_cache(repository, name, revision=revision):
        return Path(cached) if isinstance(cached, str) else None  # the cache also records what is absent
    raise HubError(*_explained(outcome))


def _download(repository: str, revision: str | None, name: str) -> Path | None:
    from huggingface_hub import errors, get_hf_file_metadata, hf_hub_download, hf_hub_url

    # Asking first gives a failure's status at once, where a download would retry and then hide it.
    with suppress(errors.EntryNotFoundError):
        get_hf_file_metadata(hf_hub_url(repository, name, revision=revision), timeout=TIMEOUT_S)
    try:
        return Path(hf_hub_download(repository, name, revision=revision))
    except errors.LocalEntryNotFoundError:
        raise
    except errors.EntryNotFoundError:
        return None


def _explained(error: Exception) -> tuple[str, str]:
    from huggingface_hub import errors

    match error, getattr(getattr(error, "response", None), "status_code", 0):
        case errors.GatedRepoError(), _:
            return "is gated", "a token in HF_TOKEN, once you have accepted its licence"
        case errors.RevisionNotFoundError(), _:
            return "names no revision that the model has", "a branch, a tag or a commit after the @"
        case (errors.RepositoryNotFoundError(), _) | (_, 401 | 404):
            return "is no file here and no public model", "the right id, or a token in HF_TOKEN"
        case errors.OfflineModeIsEnabled(), _:
            return "is not cached, and HF_HUB_OFFLINE puts Hugging Face out of reach", _OWN_COPY
        case _, 403:
            return "is forbidden (HTTP 403)", "a token in HF_TOKEN that has access to it"
        case _, 429:
            return "met Hugging Face's rate limit (HTTP 429)", f"a token in HF_TOKEN, or {_OWN_COPY}"
        case _, status if status >= 400:
            return f"met a failure on Hugging Face's side (HTTP {status})", _OWN_COPY
    if "Timeout" in type(error).__name__:
        return f"timed out: Hugging Face gave no answer in {TIMEOUT_S} s", _OWN_COPY
    return f"is not cached, and Hugging Face is out of reach ({type(error).__name__})", _OWN_COPY
