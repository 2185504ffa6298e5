"""Memories and topics as search results, for the recall tool, the command line and MCP."""

import re
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from trimtab.errors import TrimtabError
from trimtab.memory.records import Memory, find_memory
from trimtab.memory.selection import format_date, rank_memories
from trimtab.plugins.branches import Branch
from trimtab.projects import get_project
from trimtab.recall.answers import Listing
from trimtab.recall.tool import RecallRequest
from trimtab.store.database import Database
from trimtab.store.memories import load_readable_memories
from trimtab.text.quoting import format_code_span
from trimtab.types import AccessScope

if TYPE_CHECKING:
    from trimtab.plugins.topics import TopicIndex

MAX_MEMORIES_WITH_PASSAGES = 3
MIN_SEARCH_OVERLAP = 0.05

_REFERENCE = re.compile(r"\W*(?P<kind>[mt]):(?P<id>[0-9a-f]{4,12})\W*")


@dataclass(frozen=True)
class MemoryLookup:
    database: Database
    access_scope: AccessScope | None  # None for a call with no project key
    branch: Branch | None = None

    def find_listing(self, request: RecallRequest) -> Listing | None:
        reference = _REFERENCE.fullmatch(request.query.lower())
        if request.mode == "topics" or (reference and reference["kind"] == "t"):
            return Listing(self._describe_topic(reference["id"]) if reference else self._list_topics(request.query))
        if reference:
            return self._describe_memory(reference["id"])
        if request.mode == "memory":
            return Listing(list(map(self.format_memory, self.search_memories(request.query))))
        if request.mode == "search" and request.query and request.page == 1 and not request.address:
            memories = [each for each in self.load_memories() if each.state == "current" and each.kind != "summary"]
            best_memories = rank_memories(memories, request.query)[:MAX_MEMORIES_WITH_PASSAGES]
            return Listing(list(map(self.format_memory, best_memories)), is_exclusive=False)
        return None

    def load_memories(self) -> list[Memory]:
        """Return the readable memories of the project, followed by the auxiliary models' notes on the branch."""
        memories = []
        if access_scope := self.access_scope:
            memories += self.database.query(lambda connection: load_readable_memories(connection, access_scope))
        if self.branch:
            memories += [note for note in self.branch.load_notes(self.database) if note.kind != "mark"]
        return [memory for memory in dict.fromkeys(memories) if memory.state != "forgotten"]

    def search_memories(self, query: str) -> list[Memory]:
        """Return the matches, or all memories if `query` is empty. A model's retired notes are included."""
        memories = [
            memory
            for memory in self.load_memories()
            if memory.state == "current" or (memory.state == "retired" and memory.origin == "model")
        ]
        return rank_memories(memories, query, MIN_SEARCH_OVERLAP) if query else memories[::-1]

    def format_memory(self, memory: Memory) -> str:
        labels = [memory.kind, format_date(memory)]
        if self.access_scope and memory.scope != self.access_scope.scope and (project := get_project(memory.scope)):
            labels.append(f"in {format_code_span(project)}")
        if memory.state != "current":
            labels.append(f"superseded by m:{memory.successor}" if memory.successor else memory.state)
        return f"- m:{memory.id} ({', '.join(labels)}): {format_code_span(memory.text)}"

    def _describe_memory(self, id_prefix: str) -> Listing:
        memories = self.load_memories()
        memory = find_memory(memories, id_prefix)
        predecessors = [other for other in memories if other.successor == memory.id]
        return Listing(list(dict.fromkeys(map(self.format_memory, [memory, *predecessors]))), memory.sources)

    def _load_topic_index(self) -> TopicIndex:
        from trimtab.plugins.topics import TopicIndex  # an optional feature

        access_scope = self.access_scope
        if not (access_scope and access_scope.scope):
            raise TrimtabError("Topics belong to one project, and this search has none.")
        index = TopicIndex.load(self.database, access_scope.scope)
        readable_episodes = [
            episode
            for episode in index.episodes
            if access_scope.allows_upstream(episode.upstream) and access_scope.allows_end_user(episode.end_user)
        ]
        return replace(index, episodes=readable_episodes)

    def _list_topics(self, query: str) -> list[str]:
        index = self._load_topic_index()
        labels = index.compute_labels()
        return [
            f"- t:{topic_id} {format_code_span(labels[topic_id])}, {len(index.list_episodes(topic_id))} episodes"
            for topic_id in index.search_topics(query)
        ]

    def _describe_topic(self, name: str) -> list[str]:
        index = self._load_topic_index()
        topic = index.find_topic(name)
        heading = f"t:{topic.id} {format_code_span(index.compute_labels()[topic.id])}, newest first:"
        return [heading, *(episode.line for episode in reversed(index.list_episodes(topic.id)))]
