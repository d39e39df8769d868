"""The prefix caches of a launch's live engines, among which a request could have been routed otherwise."""

from otel_llm_inference.journal import events
from otel_llm_inference.state.kv_cache.prefixes.cache import PrefixCache
from otel_llm_inference.state.kv_cache.prefixes.sessions import Sessions
from otel_llm_inference.state.requests.request import Request


class Peers:
    """It tells each cache what the others of its model have, and follows sessions from one engine to another."""

    def __init__(self) -> None:
        self._caches: dict[str, tuple[str, PrefixCache]] = {}  # by engine, each with its model
        self._sessions = Sessions()

    def admit(
        self,
        seen: events.EngineSeen,
        cache: PrefixCache,
        request: Request,
        event: events.RequestAdmitted,
        batch_size: int,
        time: int,
    ) -> None:
        self._caches[seen.engine] = seen.model, cache
        digests, is_first = cache.digests_of(request.id), request.first_step is None
        others = [each for model, each in self._caches.values() if model == seen.model and each.could_replace(cache)]
        elsewhere = max((each.cached_blocks(digests) for each in others), default=0) if is_first else 0
        cache.admitted(request, event, batch_size, elsewhere, time)
        if is_first and request.session:
            self._sessions.admitted(request, request.session, digests, time)

    def remove(self, engine: str) -> None:
        self._caches.pop(engine, None)
