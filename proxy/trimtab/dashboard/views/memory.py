"""The pages of a project's memories, topics and graph."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

from trimtab.dashboard.context import DashboardContext, PageData, Parameters, get_page
from trimtab.dashboard.rendering import split_into_buckets
from trimtab.dashboard.views.conversations import add_titles
from trimtab.handles import format_handle
from trimtab.memory.records import DURABLE_KINDS, Memory
from trimtab.memory.selection import rank_memories
from trimtab.plugins.graph import Graph, build_graph
from trimtab.plugins.topics import TopicIndex
from trimtab.runtime.memory_lookup import MIN_SEARCH_OVERLAP, MemoryLookup
from trimtab.store.calls import list_scopes
from trimtab.store.memories import Episode
from trimtab.store.memory_report import load_memory_report, rank_suggestions
from trimtab.types import AccessScope

MEMORIES_PER_PAGE = 50
MAX_LISTED_SUGGESTIONS = 10
MAX_QUERY_LENGTH = 500
MAX_TOPIC_EPISODES = 40
MAX_GRAPH_EPISODES = 160
MAX_GRAPH_MEMORIES = 80
MAX_SUMMARY_TREES = 8

# The graph's layout. Lengths are in SVG user units.
NODE_SPACING = 15
FIRST_NODE_OFFSET = 10
CLUSTER_PADDING = 22
CLUSTER_SPACING_RATIO = 1.25
GRAPH_MARGIN = 30
ASPECT_RATIO = 1.7  # graph.html uses the same value
GOLDEN_ANGLE = 2.39996


def _select_project(context: DashboardContext, parameters: Parameters) -> tuple[list[str], str | None]:
    """Return all scopes, and the one that the parameter `project` names, or else the most recently used project."""
    scopes = context.database.query(list_scopes)
    if parameters["project"] in scopes:
        return scopes, parameters["project"]
    groups = sorted(context.load_groups(), key=lambda group: group["latest"])
    latest_call_ids = {group["scope"]: group["latest"] for group in groups}
    return scopes, max(scopes, key=lambda scope: (not scope.endswith("/"), latest_call_ids.get(scope, 0)), default=None)


def _create_lookup(context: DashboardContext, scope: str | None) -> MemoryLookup:
    return MemoryLookup(context.database, AccessScope(scope) if scope else None)


def _get_search_query(parameters: Parameters) -> str:
    return parameters["q"][:MAX_QUERY_LENGTH].strip()


def load_memories(context: DashboardContext, parameters: Parameters) -> PageData:
    scopes, scope = _select_project(context, parameters)
    page_number = parameters.get_page_number()
    query = _get_search_query(parameters)
    report = context.database.query(lambda connection: load_memory_report(connection, scope or ""))
    matches = rank_memories(report.memories, query, MIN_SEARCH_OVERLAP) if query else report.memories[::-1]
    suggestions = rank_suggestions(matches)
    memories = _create_lookup(context, scope).search_memories(query)
    if parameters["history"]:
        memories += [memory for memory in matches if memory.state in ("superseded", "dismissed")]
    memories.sort(key=lambda memory: memory.kind not in DURABLE_KINDS)
    return {
        "projects": scopes,
        "project": scope,
        "kinds": DURABLE_KINDS,
        "selection": report.describe_selection(),
        "suggestion_count": len(suggestions),
        "suggestions": list(map(_export_memory, suggestions[:MAX_LISTED_SUGGESTIONS])),
        "memories": [
            _export_memory(memory) | {"omission_reason": report.omission_reasons.get(memory.id)}
            for memory in get_page(memories, page_number, MEMORIES_PER_PAGE)
        ],
        "page": page_number,
        "more": len(memories) > page_number * MEMORIES_PER_PAGE,
    }


def _export_memory(memory: Memory) -> PageData:
    return {
        "id": memory.id,
        "kind": memory.kind,
        "text": memory.text,
        "time": memory.time,
        "origin": memory.origin,
        "state": memory.state,
        "status": memory.status,
        "quote": memory.quote,
        "successor": memory.successor,
        "end_user": memory.end_user,
        "sources": [format_handle(source) for source in memory.sources],
    }


def load_topics(context: DashboardContext, parameters: Parameters) -> PageData:
    """List the topics, with the details of the one that the parameter `topic` names, or else of the first."""
    scopes, scope = _select_project(context, parameters)
    is_updating = bool(scope and context.start_topic_update(scope))
    index = TopicIndex.load(context.database, scope or "", should_update=False)
    labels = index.compute_labels()
    topic_ids = list(labels)
    if query := _get_search_query(parameters):
        topic_ids = [topic_id for topic_id in index.search_topics(query) if topic_id in labels]
    topics = {topic_id: _export_topic(index, topic_id, labels[topic_id]) for topic_id in topic_ids}
    selected_topic = None
    if topics:
        selected_id = parameters["topic"] if parameters["topic"] in topics else topic_ids[0]
        selected_topic = topics[selected_id] | _export_topic_details(index, selected_id)
    return {
        "projects": scopes,
        "project": scope,
        "gathering": is_updating,
        "topics": list(topics.values()),
        "topic": selected_topic,
    }


def _export_topic(index: TopicIndex, topic_id: str, label: str) -> PageData:
    episodes = index.list_episodes(topic_id)
    return {
        "id": topic_id,
        "label": label,
        "curated": index.topics[topic_id].curated,
        "episodes": len(episodes),
        "messages": sum(episode.messages for episode in episodes),
        "time": episodes[-1].time,
    }


def _export_topic_details(index: TopicIndex, topic_id: str) -> PageData:
    episodes = index.list_episodes(topic_id)
    message_totals = accumulate(episode.messages for episode in episodes)
    growth = [(episode.time, total) for episode, total in zip(episodes, message_totals, strict=True)]
    return {
        "growth": [bucket[-1] for bucket in split_into_buckets(growth, MAX_TOPIC_EPISODES)],
        "history": index.topics[topic_id].history[::-1],
        "members": [_export_episode(episode) for episode in reversed(episodes[-MAX_TOPIC_EPISODES:])],
    }


def _export_episode(episode: Episode) -> PageData:
    return {
        "conversation": episode.conversation,
        "first": format_handle(episode.first),
        "messages": episode.messages,
        "time": episode.time,
        "summary": episode.summary,
    }


def load_graph(context: DashboardContext, parameters: Parameters) -> PageData:
    """Load the graph of the latest episodes and memories, with each node positioned beside its nearest topic."""
    scopes, scope = _select_project(context, parameters)
    is_updating = bool(scope and context.start_topic_update(scope))
    full_index = TopicIndex.load(context.database, scope or "", should_update=False)
    index = replace(full_index, episodes=full_index.episodes[-MAX_GRAPH_EPISODES:])
    graph = build_graph(index, _create_lookup(context, scope).load_memories()[-MAX_GRAPH_MEMORIES:])
    clusters = _cluster_nodes(graph)
    positions, radius = _compute_layout(list(clusters.values()))
    conversations = list(dict.fromkeys(episode.conversation for episode in reversed(index.episodes)))
    trees = [{"conversation": conversation} for conversation in conversations[:MAX_SUMMARY_TREES]]
    return {
        "projects": scopes,
        "project": scope,
        "gathering": is_updating,
        "older": len(full_index.episodes) - len(index.episodes),
        "radius": radius,
        "nodes": [
            {
                "id": node.id,
                "kind": node.kind,
                "label": node.label,
                "place": positions[node.id],
                "reach": _get_cluster_radius(clusters.get(node.id, ())),
            }
            for node in graph.nodes.values()
        ],
        "edges": [
            {
                "kind": edge.kind,
                "start": edge.start,
                "end": edge.end,
                "weight": edge.weight,
                "places": [positions[edge.start], positions[edge.end]],
            }
            for edge in graph.edges
        ],
        "counts": Counter(edge.kind for edge in graph.edges),
        "refused": graph.rejected_edge_counts,
        "trees": context.database.query(lambda connection: add_titles(connection, trees)),
    }


def _cluster_nodes(graph: Graph) -> dict[str, list[str]]:
    """Group the node ids by the id of their nearest topic. Those with no topic have the empty key."""
    topic_by_node = {node.id: node.id for node in graph.nodes.values() if node.kind == "topic"}
    for kind in ("about", "contains", "cites", "supersedes"):
        for edge in graph.edges:
            if edge.kind == kind and edge.start in topic_by_node:
                topic_by_node.setdefault(edge.end, topic_by_node[edge.start])
            elif edge.kind == kind and edge.end in topic_by_node:
                topic_by_node[edge.start] = topic_by_node[edge.end]
    clusters: dict[str, list[str]] = {}
    for node_id in graph.nodes:
        clusters.setdefault(topic_by_node.get(node_id, ""), []).append(node_id)
    return clusters


class _Layout(NamedTuple):
    positions: dict[str, tuple[float, float]]
    radius: float


def _compute_layout(clusters: Sequence[Sequence[str]]) -> _Layout:
    """Arrange `clusters` in an ellipse, and the nodes of each in a spiral around its first node."""
    radii = [_get_cluster_radius(cluster) for cluster in clusters]
    total_radius, max_radius = sum(radii), max(radii, default=0)
    ring_radius = CLUSTER_SPACING_RATIO * max(total_radius / math.pi, max_radius) if len(clusters) > 1 else 0
    positions = {}
    angle = -math.pi * radii[0] / total_radius if radii else 0
    for cluster, radius in zip(clusters, radii, strict=True):
        half_arc = math.pi * radius / total_radius
        center_x = ASPECT_RATIO * ring_radius * math.cos(angle + half_arc)
        center_y = ring_radius * math.sin(angle + half_arc)
        angle += 2 * half_arc
        for index, node_id in enumerate(cluster):
            distance = FIRST_NODE_OFFSET + NODE_SPACING * math.sqrt(index) if index else 0
            x = center_x + distance * math.cos(index * GOLDEN_ANGLE)
            y = center_y + distance * math.sin(index * GOLDEN_ANGLE)
            positions[node_id] = (round(x, 1), round(y, 1))
    return _Layout(positions, ring_radius + max_radius + GRAPH_MARGIN)


def _get_cluster_radius(cluster: Sequence[str]) -> int:
    return round(CLUSTER_PADDING + NODE_SPACING * math.sqrt(len(cluster)))
