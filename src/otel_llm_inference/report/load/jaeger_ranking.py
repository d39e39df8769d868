"""Finds the requests with the worst of any latency in Jaeger, which can search only by duration."""

from typing import Any

from otel_llm_inference.report.load.jaeger import LONGEST_MS, MAX_TRACES, Jaeger, _recorded
from otel_llm_inference.report.model.figures.latency import Kind
from otel_llm_inference.report.model.recorded import Recorded
from otel_llm_inference.report.model.requests import Request
from otel_llm_inference.text import duration

MAX_READ = 20_000  # traces


class RankingJaeger(Jaeger):
    """A client that reads bands of duration, the longest first."""

    def worst(self, count: int, kind: Kind) -> Recorded:
        """No latency exceeds its request's duration, so the search ends at requests shorter than the worst found.

        Jaeger gives only the latest that match, so a band that fills an answer is read again in halves.
        """
        services, read = self._services(), 0
        bands = [(LONGEST_MS, 0), *((LONGEST_MS >> at + 1, LONGEST_MS >> at) for at in range(LONGEST_MS.bit_length()))]
        replies: list[dict[str, Any]] = []
        worst: list[Request] = []
        while bands:
            least, most = bands.pop(0)
            terms = {"duration_min": f"{least}ms"} | ({"duration_max": f"{most}ms"} if most else {})
            band = [*self._search(services, MAX_TRACES, **terms)]
            found = [_recorded([reply]).requests for reply in band]
            traces = [len({each.trace_id for each in requests}) for requests in found]
            read, is_full = read + sum(traces), max(traces, default=0) >= MAX_TRACES
            if is_full and most - least > 1 and read < MAX_READ:
                bands[:0] = (middle := (least + most) // 2, most), (least, middle)
                continue
            replies += band
            if is_full or read >= MAX_READ:
                return _incomplete(_recorded(replies), (most if is_full else least) / 1000, kind)
            distinct = {(each.trace_id, each.id): each for requests in (worst, *found) for each in requests}
            worst = kind.slowest(distinct.values(), count)
            if len(worst) == count and (kind.endured(worst[-1]) or 0) >= least / 1000:
                break
        return _recorded(replies)


def _incomplete(recorded: Recorded, seconds: float, kind: Kind) -> Recorded:
    which = f"requests shorter than {duration(seconds)}" if seconds else "long requests"
    recorded.warnings.append(f"Jaeger has too many {which} to read them all, and one may have a worse {kind.label}.")
    return recorded
