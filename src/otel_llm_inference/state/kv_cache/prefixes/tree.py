"""Every prefix that is remembered, as a radix tree of digests. A digest stands for its block and all before it."""

from __future__ import annotations

from array import array
from bisect import bisect_left
from collections.abc import Iterator


class Node:
    """Blocks that have always been used together."""

    __slots__ = ("children", "digests", "freed_at", "maker", "order", "parent", "refs", "start", "user", "was_in")

    def __init__(self, parent: Node | None, start: int, digests: array[int], user: str = "") -> None:
        self.parent, self.start, self.digests = parent, start, digests
        self.user = user  # a request that had all of its blocks
        self.children: dict[int, Node] | None = None
        self.refs = 0
        # Blocks are numbered as they are freed, a request's last one first. This is the number of this node's last.
        self.order = self.freed_at = 0
        self.maker: str | None = None  # the live request that computes it
        self.was_in = 0  # a bit for each pool that had it before then

    @property
    def end(self) -> int:
        return self.start + len(self.digests)


class Tree:
    """A radix tree of the digests of the prompts seen."""

    def __init__(self) -> None:
        self.root = Node(None, 0, array("q"))
        self.nodes = self.blocks = 0

    def match(self, below: Node, digests: array[int]) -> list[Node]:
        """The nodes that these go on with. The last is split if they only share its beginning."""
        return [
            each if shared == len(each.digests) else self.split(each, shared) for each, shared in walk(below, digests)
        ]

    def grow(self, parent: Node, digests: array[int], user: str) -> Node:
        node = Node(parent, parent.end, digests, user)
        parent.children = parent.children or {}
        parent.children[digests[0]] = node
        self.nodes, self.blocks = self.nodes + 1, self.blocks + len(digests)
        return node

    def lengthen(self, leaf: Node, digests: array[int], user: str) -> None:
        leaf.digests += digests
        leaf.user = user
        self.blocks += len(digests)

    def split(self, node: Node, count: int) -> Node:
        """Return a new parent, which has its first blocks."""
        upper = Node(node.parent, node.start, node.digests[:count], node.user)
        if node.parent is not None and node.parent.children is not None:
            node.parent.children[node.digests[0]] = upper
        node.parent, node.start, node.digests = upper, node.start + count, node.digests[count:]
        upper.children, upper.refs, upper.maker, upper.was_in = (
            {node.digests[0]: node},
            node.refs,
            node.maker,
            node.was_in,
        )
        upper.order, upper.freed_at = node.order + len(node.digests), node.freed_at
        self.nodes += 1
        return upper

    def remove(self, leaf: Node) -> None:
        if leaf.parent is not None and leaf.parent.children is not None:
            del leaf.parent.children[leaf.digests[0]]
            leaf.parent.children = leaf.parent.children or None
            self.nodes, self.blocks, leaf.parent = self.nodes - 1, self.blocks - len(leaf.digests), None


def walk(below: Node, digests: array[int]) -> Iterator[tuple[Node, int]]:
    """The nodes that these go on with, and how many blocks of each they have."""
    at = 0
    while at < len(digests) and below.children and (node := below.children.get(digests[at])):
        shared = shared_blocks(node.digests, digests, at)
        is_whole = shared == len(node.digests)
        yield node, shared
        if not is_whole:
            return
        below, at = node, at + shared


def shared_blocks(own: array[int], others: array[int], at: int = 0) -> int:
    """With how many of the first digests the others go on, from that one."""
    most = min(len(own), len(others) - at)
    if not most or own[most - 1] == others[at + most - 1]:
        return most
    return bisect_left(range(most), True, key=lambda index: own[index] != others[at + index])
