"""One engine's counters."""

from collections import defaultdict


class Totals:
    """One engine's counters. A key that is absent is not known, which is not the same as zero."""

    def __init__(self) -> None:
        self.tokens: defaultdict[str, int] = defaultdict(int)  # by type
        self.step_tokens: defaultdict[str, int] = defaultdict(int)  # by phase
        self.preemptions: defaultdict[str, int] = defaultdict(int)  # by mode
        self.blocks_moved: defaultdict[str, int] = defaultdict(int)  # by direction
        self.activity_nanoseconds: defaultdict[str, int] = defaultdict(int)
        self.server_nanoseconds: defaultdict[str, int] = defaultdict(int)  # by activity
        self.hits: defaultdict[str, int] = defaultdict(int)  # tokens, by source
        self.misses: defaultdict[str, int] = defaultdict(int)  # by cause
        self.projected_hits: defaultdict[str, int] = defaultdict(int)  # by factor
        self.evictions: defaultdict[str, int] = defaultdict(int)  # under an empty key
        self.expired_leases: defaultdict[str, int] = defaultdict(int)  # likewise
        self.draft_tokens: defaultdict[str, int] = defaultdict(int)  # drafted and accepted
        self.decode_nanoseconds: defaultdict[str, int] = defaultdict(int)  # with speculation on and off
        self.faulty_outputs: defaultdict[str, int] = defaultdict(int)  # requests, by fault
        self.part_nanoseconds: defaultdict[str, int] = defaultdict(int)
        self.waste_nanoseconds: defaultdict[str, int] = defaultdict(int)  # by kind
        self.repeated_tokens: defaultdict[bool, int] = defaultdict(int)  # by whether a cache was asked for
        self.rank_nanoseconds: defaultdict[int, int] = defaultdict(int)

    def restart(self) -> None:
        for counts in vars(self).values():
            counts.update(dict.fromkeys(counts, 0))
