"""The graph of a project's turns, episode summaries, memories and topics. It is built on request, and not stored."""

from collections import Counter
from collections.abc import Iterator
from typing import Literal, NamedTuple

from trimtab.handles import format_handle
from trimtab.memory.records import Memory
from trimtab.plugins.topics import TopicIndex
from trimtab.store.memories import Episode

type NodeKind = Literal["turn", "summary", "memory", "topic"]

MIN_SIMILARITY = 0.5  # cosine, for a `resembles` edge
ENDPOINT_KINDS: dict[str, tuple[NodeKind, NodeKind]] = {  # by edge kind
    "contains": ("summary", "turn"),
    "follows": ("summary", "summary"),
    "resembles": ("summary", "summary"),
    "about": ("summary", "topic"),
    "cites": ("memory", "turn"),
    "supersedes": ("memory", "memory"),
}


class Node(NamedTuple):
    id: str
    kind: NodeKind
    label: str


class Edge(NamedTuple):
    kind: str
    start: str
    end: str
    weight: float = 1


class Graph(NamedTuple):
    nodes: dict[str, Node]
    edges: list[Edge]
    rejected_edge_counts: Counter[str]  # by reason


def build_graph(topic_index: TopicIndex, memories: list[Memory]) -> Graph:
    """Return the graph of `topic_index` and `memories`. A message is a node only if a memory cites it."""
    memories = [memory for memory in memories if memory.state not in ("forgotten", "suggested", "dismissed")]
    episodes = topic_index.episodes
    edges = [Edge("cites", f"m:{memory.id}", format_handle(source)) for memory in memories for source in memory.sources]
    cited_handles = {edge.end for edge in edges}
    edges += [Edge("supersedes", f"m:{memory.successor}", f"m:{memory.id}") for memory in memories if memory.successor]
    edges += _iter_episode_edges(topic_index, cited_handles)

    nodes = [Node(f"t:{topic_id}", "topic", label) for topic_id, label in topic_index.compute_labels().items()]
    nodes += [Node(_format_episode_id(episode), "summary", episode.line.split(" ", 2)[-1]) for episode in episodes]
    nodes += [Node(handle, "turn", "") for episode in episodes for handle in episode.handles if handle in cited_handles]
    nodes += [Node(f"m:{memory.id}", "memory", memory.text) for memory in memories]
    return validate_graph(nodes, edges)


def validate_graph(nodes: list[Node], edges: list[Edge]) -> Graph:
    """Return a graph with the valid `edges`, and count the others by the reason for their rejection."""
    graph = Graph({node.id: node for node in nodes}, [], Counter())
    edge_keys: set[tuple[str, frozenset[str]]] = set()
    successors: dict[str, str] = {}
    for edge in edges:
        start = graph.nodes.get(edge.start)
        end = graph.nodes.get(edge.end)
        key = (edge.kind, frozenset((edge.start, edge.end)))
        if not (start and end):
            graph.rejected_edge_counts["dangling"] += 1
        elif ENDPOINT_KINDS.get(edge.kind) != (start.kind, end.kind):
            graph.rejected_edge_counts["wrong kind"] += 1
        elif _creates_cycle(edge, successors):
            graph.rejected_edge_counts["circular"] += 1
        elif key in edge_keys:
            graph.rejected_edge_counts["repeated"] += 1
        elif edge.kind == "resembles" and not edge.weight >= MIN_SIMILARITY:  # also rejects NaN
            graph.rejected_edge_counts["weak"] += 1
        else:
            edge_keys.add(key)
            graph.edges.append(edge)
            if edge.kind == "supersedes":
                successors[edge.end] = edge.start
    return graph


def _creates_cycle(edge: Edge, successors: dict[str, str]) -> bool:
    """Return whether `edge` is a self-loop, or makes a memory supersede one of its own `successors`."""
    node_id = edge.start
    if edge.kind == "supersedes":
        while node_id in successors and node_id != edge.end:
            node_id = successors[node_id]
    return node_id == edge.end


def _iter_episode_edges(topic_index: TopicIndex, cited_handles: set[str]) -> Iterator[Edge]:
    episode_ids = list(map(_format_episode_id, topic_index.episodes))
    vectors = topic_index.compute_vectors()
    previous_ids: dict[str, str] = {}  # by conversation
    for index, episode in enumerate(topic_index.episodes):
        episode_id = episode_ids[index]
        yield Edge("about", episode_id, f"t:{episode.topic}")
        for handle in episode.handles:
            if handle in cited_handles:
                yield Edge("contains", episode_id, handle)
        if previous_id := previous_ids.get(episode.conversation):
            yield Edge("follows", episode_id, previous_id)
        previous_ids[episode.conversation] = episode_id
        similarities = vectors[:index] @ vectors[index]
        if index and similarities.max() >= MIN_SIMILARITY:
            nearest_id = episode_ids[int(similarities.argmax())]
            yield Edge("resembles", episode_id, nearest_id, round(float(similarities.max()), 2))


def _format_episode_id(episode: Episode) -> str:
    return f"{format_handle(episode.first)}..{format_handle(episode.last)}"
