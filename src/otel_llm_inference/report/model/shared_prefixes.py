"""For each request, the earlier one with which its prompt shares the most tokens.

A span names a request that was admitted before its own. That one may have arrived later, or have no span.
"""

from collections.abc import Sequence

from otel_llm_inference.report.model.requests import Request

NO_ONE = -1


def of(requests: Sequence[Request]) -> list[tuple[int, int]]:
    """The earlier request's index and the tokens. With `NO_ONE`, they are those that it found in the cache.

    Requests are joined into groups, by the longest prefix first, so all in a group have the prefix that joined it last.
    When two groups are joined, the later of their first requests has found its longest match among earlier ones.
    """
    links, nodes = _links(requests)
    found = [(NO_ONE, each.cached_tokens or 0) for each in requests]
    for _, at, named in links:
        if named < len(requests):  # what it found in the cache came from there
            found[at] = NO_ONE, 0
    firsts = list(range(nodes))
    for tokens, at, named in sorted(links, reverse=True):
        earlier, later = sorted((_first_of_group(firsts, at), _first_of_group(firsts, named)))
        firsts[later] = earlier
        if earlier < later < len(requests):
            source = requests[earlier]
            found[later] = earlier, min(tokens, (source.input_tokens or 0) + (source.output_tokens or 0))
    return [
        (at, max(0, min(tokens, each.input_tokens or 0))) for (at, tokens), each in zip(found, requests, strict=True)
    ]


def _links(requests: Sequence[Request]) -> tuple[list[tuple[int, int, int]], int]:
    """Each span's tokens, its index and that of the request that it names; and how many indexes there are.

    A request with no span gets an index beyond the others. An id that is used again means its latest user.
    """
    links, nodes = [], len(requests)
    indexes: dict[str, int] = {}
    for at, request in sorted(enumerate(requests), key=lambda each: each[1].admitted_at or 0):
        if request.prefix_id and request.prefix_tokens:
            if request.prefix_id not in indexes:
                indexes[request.prefix_id], nodes = nodes, nodes + 1
            # SGLang hits single tokens, and so a few more than whole blocks of digests.
            links.append((max(request.prefix_tokens, request.cached_tokens or 0), at, indexes[request.prefix_id]))
        indexes[request.id] = at
    return links, nodes


def _first_of_group(firsts: list[int], at: int) -> int:
    while firsts[at] != at:
        firsts[at] = firsts[firsts[at]]
        at = firsts[at]
    return at
