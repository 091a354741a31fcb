"""A replica's front end: an event loop that takes requests in and streams replies out."""

from tilecast.model.launch import ceil_div
from tilecast.model.llm.host import Host
from tilecast.serving.simulation.batch import Batch


class FrontEnd:
    """Where a replica has several, this is the busiest, and they share the work evenly."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self.free_s = 0.0  # when it has sent all that it was given
        self._rounds_s: dict[Batch, float] = {}  # when it starts to send each one's latest replies
        self._given_s = 0.0  # when it was last given a step
        self._crowd = 0.0  # that step's replies, times the share of the time that they keep it busy

    def read(self, requests: int, time_s: float) -> float:
        """When it has taken these in. Any replies that it has yet to send wait for that."""
        work_s = ceil_div(requests, self._host.fronts) * self._host.request_us / 1e6
        if self.free_s > time_s:
            self.free_s += work_s
        return time_s + work_s

    def transit_s(self, streaming: bool) -> float:
        """A request needs several turns of the loop, and in each it waits for the others' replies."""
        return (self._host.transit_us + streaming * self._crowd * self._host.crowding_us) / 1e6

    def send(self, time_s: float, batch: Batch, decodes: int, firsts: int, prompt_tokens: int) -> bool:
        """Stream a step's tokens. If the last are still waiting, the decodes join them and this is false."""
        host, replies = self._host, ceil_div(decodes + firsts, self._host.fronts)
        merged = host.merges(decodes + firsts) and self._rounds_s.get(batch, 0.0) > time_s
        if not merged:
            self._rounds_s[batch] = max(time_s, self.free_s)
        work_us = (ceil_div(firsts, host.fronts) if merged else replies) * host.reply_us
        work_us += prompt_tokens * host.prompt_token_us / min(host.fronts, max(1, firsts))
        self.free_s = max(time_s, self.free_s) + work_us / 1e6
        period_us, busy_us = 1e6 * (time_s - self._given_s), replies * host.reply_us
        self._given_s, self._crowd = time_s, replies * (busy_us / period_us if busy_us < period_us else 1.0)
        return not merged

    def skip(self, time_s: float) -> None:
        """Through like steps that it keeps pace with."""
        self.free_s += time_s
        self._given_s += time_s
