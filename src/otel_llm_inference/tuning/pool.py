"""A pool of KV blocks with a prefix cache. It keeps runs of blocks, so a prompt's length costs nothing."""

from collections.abc import Sequence
from heapq import heappop, heappush
from sys import maxsize

from otel_llm_inference.tuning.inputs import Job

# What a job's blocks contain, in stretches: the job that first had each stretch, and the block at which it ends.
Content = list[tuple[int, int]]


def contents_of(jobs: Sequence[Job], block_size: int) -> list[Content]:
    contents: list[Content] = []
    for index, job in enumerate(jobs):
        content: Content = []
        if 0 <= job.shares_with < index:
            other = jobs[job.shares_with]
            shared = min(job.shared_tokens, job.prompt_tokens, other.prompt_tokens + other.output_tokens) // block_size
            for author, end in contents[job.shares_with] if shared else ():
                content.append((author, min(end, shared)))
                if end >= shared:
                    break
        contents.append([*content, (index, maxsize)])
    return contents


class Run:
    """Full blocks that follow one another in one author's stretch, and that the same tables hold."""

    __slots__ = ("author", "end", "freed", "holders", "start")

    def __init__(self, author: int, start: int, end: int, holders: set["Table"], freed: int = 0) -> None:
        self.author, self.start, self.end, self.holders = author, start, end, holders
        self.freed = freed  # its place in the order of eviction, while nothing holds it


class Table:
    """One sequence's blocks."""

    __slots__ = ("cached", "content", "runs")

    def __init__(self, content: Content) -> None:
        self.content = content
        self.runs: list[Run] = []
        self.cached = 0  # the blocks in those runs, which are its first


class Pool:
    """Empty blocks are taken first. Then those freed longest ago are evicted, a sequence's last ones first."""

    def __init__(self, blocks: int, jobs: int) -> None:
        self.free = self._empty = blocks  # the free ones include those that are only cached
        self._runs: list[list[Run]] = [[] for _ in range(jobs)]  # by author, in the order in which they were cached
        self._evictable: list[tuple[int, int, Run]] = []  # a heap, which keeps runs that have been hit since
        self._frees = 0

    def find(self, table: Table, most: int) -> tuple[list[Run], int, int]:
        """The runs that hold the table's first blocks, their blocks, and how many of those are free."""
        found: list[Run] = []
        at = free = 0
        for author, end in table.content:
            runs, end = self._runs[author], min(end, most)
            while at < end:
                # A block that was computed twice is cached twice, and the older copy is the one that is found.
                stop = end
                for run in runs:
                    if run.start > at:
                        stop = min(stop, run.start)
                    elif at < run.end:
                        break
                else:
                    return found, at, free
                if run.start < at:
                    run = self._split(run, at)
                if run.end > stop:
                    self._split(run, stop)
                found.append(run)
                if not run.holders:
                    free += run.end - at
                at = run.end
        return found, at, free

    def hold(self, table: Table, found: list[Run], blocks: int, free: int) -> None:
        """Begin a table with what `find` gave."""
        table.runs, table.cached = found, blocks
        self.free -= free
        for run in found:
            run.holders.add(table)
            run.freed = 0

    def take(self, blocks: int) -> None:
        self.free -= blocks
        self._empty -= blocks
        while self._empty < 0:
            freed, _, run = self._evictable[0]
            if run.freed == freed:
                evicted = min(-self._empty, run.end - run.start)
                run.end -= evicted
                self._empty += evicted
                if run.end > run.start:
                    return
                self._runs[run.author].remove(run)
            heappop(self._evictable)

    def cache(self, table: Table, blocks: int) -> None:
        """The table's first blocks are full, so others can find them."""
        at = table.cached
        for author, end in table.content if at < blocks else ():
            if end > at:
                runs, end = self._runs[author], min(end, blocks)
                if runs and (last := runs[-1]).end == at and len(last.holders) == 1 and table in last.holders:
                    last.end = end
                else:
                    runs.append(run := Run(author, at, end, {table}))
                    table.runs.append(run)
                at = table.cached = end
                if end == blocks:
                    return

    def release(self, table: Table, blocks: int) -> None:
        """Free a table that has so many blocks in all."""
        self._frees += 1
        self._empty += blocks - table.cached
        self.free += blocks - table.cached
        for run in table.runs:
            run.holders.remove(table)
            if not run.holders:
                run.freed = self._frees
                self.free += run.end - run.start
                heappush(self._evictable, (run.freed, -run.start, run))
        table.runs, table.cached = [], 0

    def _split(self, run: Run, at: int) -> Run:
        """Return the later part."""
        later, runs = Run(run.author, at, run.end, set(run.holders), run.freed), self._runs[run.author]
        run.end = at
        runs.insert(runs.index(run) + 1, later)
        for table in run.holders:
            table.runs.append(later)
        if not run.holders:
            heappush(self._evictable, (run.freed, -at, later))
        return later
