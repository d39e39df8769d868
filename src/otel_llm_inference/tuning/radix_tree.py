"""A pool of KV pages whose prefix cache is a radix tree, as SGLang's is. It evicts whole leaves, the stalest first."""

from heapq import heappop, heappush

from otel_llm_inference.tuning.pool import Content


class Node:
    """The pages from its parent's end to its own, of the content that made it."""

    __slots__ = ("children", "content", "end", "key", "locks", "parent", "start", "used")

    def __init__(self, parent: "Node | None", key: int, content: Content, end: int, used: int) -> None:
        self.parent, self.content, self.used = parent, content, used
        self.start: int = parent.end if parent else 0
        self.end: int = end
        self.key, self.locks = key, 0  # the key is the author of its first page
        self.children: dict[int, Node] = {}
        if parent:
            parent.children[key] = self


class RadixTree:
    """Pages that no sequence locks count as free."""

    def __init__(self, pages: int) -> None:
        self.free = self._empty = pages
        self.root = Node(None, -1, [], 0, 0)
        self._leaves: list[tuple[int, int, Node]] = []  # a heap, which keeps nodes that have been used since
        self._clock = 0

    def match(self, content: Content, most: int) -> Node:
        """The node at which the content's longest cached prefix ends."""
        node, ends, at = self.root, dict(content), 0
        self._clock += 2
        while node.end < most:
            while content[at][1] <= node.end:
                at += 1
            if (child := node.children.get(content[at][0])) is None:
                break
            common = next(min(end, ends[author]) for author, end in reversed(child.content) if author in ends)
            node = child if (common := min(common, most)) >= child.end else self._split(child, common)
            node.used = self._clock
        return node

    def insert(self, content: Content, pages: int, held: Node) -> Node:
        """Cache a sequence's first pages and move its lock to their end. Its copies of cached pages are freed."""
        node = self.match(content, pages)
        self.release(node.end - held.end)
        if node.end < pages:
            node = Node(node, _author_at(content, node.end), content, pages, self._clock)
            self.free += pages - node.start
        self.lock(node)
        self.unlock(held)
        return node

    def lock(self, node: Node) -> None:
        """A node's locks are those of the sequences that end in it, and one for each child that has any."""
        while node.parent:
            node.locks += 1
            if node.locks > 1:
                return
            self.free -= node.end - node.start
            node = node.parent

    def unlock(self, node: Node) -> None:
        while node.parent:
            node.locks -= 1
            if node.locks:
                return
            self.free += node.end - node.start
            self._offer(node)
            node = node.parent

    def take(self, pages: int) -> None:
        if pages > self._empty:
            self.make_room(pages)
        self.release(-pages)

    def release(self, pages: int) -> None:
        self.free += pages
        self._empty += pages

    def make_room(self, pages: int) -> None:
        """Evict until so many pages are empty, or nothing more can be."""
        while self._empty < pages and self._leaves:
            used, _, node = heappop(self._leaves)
            if node.locks or not node.parent or node.children:
                continue
            if node.used > used:
                self._offer(node)
                continue
            parent, node.parent = node.parent, None
            del parent.children[node.key]
            self._empty += node.end - node.start
            self._offer(parent)

    def _offer(self, node: Node) -> None:
        if not (node.locks or node.children):
            self._clock += 1
            heappush(self._leaves, (node.used, self._clock, node))

    def _split(self, node: Node, at: int) -> Node:
        """Return the earlier part. The later one counts as just used."""
        earlier = Node(node.parent, node.key, node.content, at, self._clock)
        earlier.locks = min(1, node.locks)
        node.parent, node.start, node.key, node.used = earlier, at, _author_at(node.content, at), self._clock - 1
        earlier.children[node.key] = node
        return earlier


def _author_at(content: Content, page: int) -> int:
    return next(author for author, end in content if end > page)
