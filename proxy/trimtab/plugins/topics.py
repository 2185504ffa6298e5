"""A project's topics: k-means clusters of its episodes, labeled by TF-IDF.

The episodes are the lowest level of each conversation's `EpisodeTree`. A topic that the user has renamed, merged or
split is curated, and keeps its episodes in a rebuild.
"""

import contextlib
import math
import re
import secrets
import time
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterator
from copy import deepcopy
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import pairwise

import numpy as np

from trimtab.errors import TrimtabError
from trimtab.handles import format_handle
from trimtab.memory.records import sanitize_text
from trimtab.prompts.episodes import EpisodeTree, extract_gist
from trimtab.store.archived_items import ArchivedItems, load_branch_hashes
from trimtab.store.database import Database
from trimtab.store.memories import (
    Episode,
    Topic,
    find_common_upstream,
    get_end_user,
    list_conversation_heads,
    load_episodes,
    load_forgotten_sources,
    load_topics,
    replace_topics,
    save_episodes,
)
from trimtab.text.display import format_date
from trimtab.text.redaction import redact_secrets
from trimtab.text.similarity import Vectors, normalize_vectors
from trimtab.text.terms import extract_terms, split_words
from trimtab.types import AccessScope

MAX_MESSAGES_PER_UPDATE = 6000  # about two seconds of work, which a command or a tool call waits for
MAX_KEYWORD_COUNT = 40  # per episode
KEYWORD_BYTE_LENGTHS = range(3, 40)
KEYWORD_LETTER_FRACTION = 0.7
LABEL_WORD_COUNT = 5
MAX_NAME_LENGTH = 100

DIMENSION_COUNT = 1024
MAX_TOPIC_COUNT = 15
MAX_SAMPLE_SIZE = 600  # episodes from which the number of clusters and the centroids are computed
MIN_EPISODES_PER_CLUSTER = 3
MIN_SILHOUETTE_GAIN = 1.05  # the factor by which more clusters must improve the score
MIN_TOPIC_SIMILARITY = 0.15  # cosine; a new episode below this for every topic is an outlier
# Topics are rebuilt if more than either fraction of all episodes is new, or new and an outlier.
MAX_NEW_FRACTION = 0.5
MAX_OUTLIER_FRACTION = 0.3

_ID_DECORATION = re.compile(r"^\W*(?:t:)?|\W+$")


class _ConcurrentUpdateError(TrimtabError):
    """Another process changed the topics after they were loaded."""


@dataclass
class TopicIndex:
    database: Database
    scope: str
    episodes: list[Episode]  # oldest first
    topics: dict[str, Topic]
    _stored_topics: dict[str, Topic] = field(default_factory=dict)  # a snapshot, to detect concurrent updates
    pending_conversation_count: int = 0  # the older conversations that the update has left for a later one

    @classmethod
    def load(cls, database: Database, scope: str, should_update: bool = True, reads_all: bool = False) -> TopicIndex:
        """Load the topics of `scope`. With `should_update`, first add the messages archived since the last update.

        Unless `reads_all` is set, the update stops after about `MAX_MESSAGES_PER_UPDATE` of the newest messages.
        """
        with database.read() as connection:
            episodes = load_episodes(connection, AccessScope(scope))
            topics = load_topics(connection, scope)
            forgotten_handles = set(map(format_handle, load_forgotten_sources(connection, scope)))
        index = cls(database, scope, episodes, topics, deepcopy(topics))
        if should_update:
            max_message_count = math.inf if reads_all else MAX_MESSAGES_PER_UPDATE
            with contextlib.suppress(_ConcurrentUpdateError):  # the next load stores the episodes
                index._read_new_messages(max_message_count)
        for episode in index.episodes:
            if not forgotten_handles.isdisjoint(episode.handles):  # hide the source of a forgotten memory
                episode.clear_text()
        return index

    def list_episodes(self, topic_id: str) -> list[Episode]:
        return [episode for episode in self.episodes if episode.topic == topic_id]

    def compute_labels(self) -> dict[str, str]:
        """Return the label of each topic that has an episode, by id, largest topic first."""
        word_counts: defaultdict[str, Counter[str]] = defaultdict(Counter)
        episode_counts: Counter[str] = Counter()
        for episode in self.episodes:
            if episode.topic is not None and episode.topic in self.topics:
                word_counts[episode.topic].update(episode.words.keys())
                episode_counts[episode.topic] += 1
        idf = self._compute_idf()
        labels = {}
        for topic_id in sorted(episode_counts, key=lambda topic_id: (-episode_counts[topic_id], topic_id)):
            ranked = sorted((-count * idf[word], word) for word, count in word_counts[topic_id].items())
            labels[topic_id] = self.topics[topic_id].name or ", ".join(word for _, word in ranked[:LABEL_WORD_COUNT])
        return labels

    def search_topics(self, query: str) -> list[str]:
        """Return the ids of the topics that match `query`, best first. An empty query matches all."""
        labels = self.compute_labels()
        if not query:
            return list(labels)
        query_terms = set(extract_terms(query).tolist())

        def count_matches(text: str) -> int:
            return len(query_terms.intersection(extract_terms(text).tolist()))

        scores: Counter[str] = Counter()
        for topic_id, label in labels.items():
            match_counts = [count_matches(" ".join(episode.words)) for episode in self.list_episodes(topic_id)]
            scores[topic_id] = round(100 * (sum(match_counts) / len(match_counts) + count_matches(label)))
        return [topic_id for topic_id, score in scores.most_common() if score]

    def count_messages_by_day(self, topic_id: str) -> list[tuple[str, int]]:
        """Return the topic's cumulative message count at the end of each day on which it grew."""
        message_count = 0
        counts_by_day = {}
        for episode in self.list_episodes(topic_id):
            message_count += episode.messages
            counts_by_day[format_date(episode.time)] = message_count
        return list(counts_by_day.items())

    def find_topic(self, reference: str) -> Topic:
        """Return the topic with the id `reference`, which may have the prefix `t:`."""
        topic = self.topics.get(_ID_DECORATION.sub("", reference.lower()))
        if not topic or not self.list_episodes(topic.id):
            raise TrimtabError(f"There is no topic {reference[:40]}.")
        return topic

    def compute_vectors(self, episodes: list[Episode] | None = None) -> Vectors:
        """Return a hashed TF-IDF unit vector for each of `episodes`, or for every episode."""
        if episodes is None:
            episodes = self.episodes
        idf = self._compute_idf()
        vectors = np.zeros((len(episodes), DIMENSION_COUNT), np.float32)
        for vector, episode in zip(vectors, episodes, strict=True):
            for word, count in episode.words.items():
                vector[zlib.crc32(word.encode()) % DIMENSION_COUNT] += (1 + math.log(count)) * idf[word]
        return normalize_vectors(vectors)

    def rename_topic(self, reference: str, name: str) -> None:
        name = sanitize_text(name)
        if not 0 < len(name) <= MAX_NAME_LENGTH:
            raise TrimtabError(f"A topic's name must have 1 to {MAX_NAME_LENGTH} characters, got {len(name)}.")
        topic = self.find_topic(reference)
        topic.name = name
        self._curate_topic(topic, f"renamed to {name}", [])

    def merge_topics(self, target_reference: str, source_references: list[str]) -> None:
        """Move the episodes and the history of the source topics into the target topic."""
        target = self.find_topic(target_reference)
        sources = {topic.id: topic for topic in map(self.find_topic, source_references) if topic is not target}
        if not sources:
            raise TrimtabError(f"A merge requires at least one topic other than t:{target.id}.")
        moved_episodes = []
        for source in sources.values():
            moved_episodes += self.list_episodes(source.id)
            target.history += source.history
        source_names = " and ".join(f"t:{topic_id}" for topic_id in sources)
        self._curate_topic(target, f"took in {source_names}", moved_episodes)

    def split_topic(self, reference: str) -> Topic:
        """Split a topic into two clusters, and return the new topic, which has the smaller one."""
        topic = self.find_topic(reference)
        clusters = self._cluster_episodes(self.list_episodes(topic.id), max_cluster_count=2)
        if len(clusters) < 2:
            raise TrimtabError(f"The episodes of t:{topic.id} are too few or too similar to be split.")
        new_topic = self._create_topic()
        topic.curated = True
        topic.history.append((time.time(), f"gave up t:{new_topic.id}"))
        self._curate_topic(new_topic, f"split from t:{topic.id}", clusters[-1])
        return new_topic

    def rebuild_topics(self) -> None:
        """Cluster the episodes outside curated topics. A cluster takes the commonest unused id of its episodes."""
        available_ids = {topic.id for topic in self.topics.values() if not topic.curated}
        curated_ids = self.topics.keys() - available_ids
        episodes = [episode for episode in self.episodes if episode.topic not in curated_ids]
        for cluster in self._cluster_episodes(episodes, MAX_TOPIC_COUNT):
            previous_ids = Counter(episode.topic for episode in cluster if episode.topic in available_ids)
            topic_id = previous_ids.most_common(1)[0][0] if previous_ids else self._create_topic().id
            available_ids.discard(topic_id)
            for episode in cluster:
                episode.topic = topic_id
        self._save_changes(self.episodes)

    def _read_new_messages(self, max_message_count: float) -> None:
        """Read conversations, the newest first, each from the start of its last episode, which may have grown."""
        episodes_by_end = {episode.last: episode for episode in self.episodes}
        all_heads = self.database.query(lambda connection: list_conversation_heads(connection, self.scope))
        heads = [(conversation, head_hash) for conversation, head_hash in all_heads if head_hash not in episodes_by_end]
        new_episodes: list[Episode] = []
        message_count = 0
        while heads and message_count < max_message_count:
            conversation, head_hash = heads.pop()
            prefix_hashes = load_branch_hashes(self.database, head_hash)
            if last_episode := next(filter(None, map(episodes_by_end.get, reversed(prefix_hashes))), None):
                prefix_hashes = prefix_hashes[prefix_hashes.index(last_episode.first) :]
            if prefix_hashes:
                new_episodes[:0] = _split_into_episodes(self.database, self.scope, conversation, prefix_hashes)
            message_count += len(prefix_hashes)
        self.pending_conversation_count = len(heads)
        if new_episodes:
            self._add_episodes(new_episodes)

    def _add_episodes(self, new_episodes: list[Episode]) -> None:
        """Assign each of `new_episodes` to its nearest topic, or rebuild the topics if they fit poorly."""
        episodes_by_start = {episode.first: episode for episode in self.episodes}
        for episode in new_episodes:
            if shorter_version := episodes_by_start.get(episode.first):
                episode.topic = shorter_version.topic
            episodes_by_start[episode.first] = episode
        self.episodes = sorted(episodes_by_start.values(), key=lambda episode: episode.time)

        unassigned = [episode for episode in self.episodes if episode.topic not in self.topics]
        outliers = self._assign_nearest_topics(unassigned)
        needs_rebuild = (
            any(topic is None or topic.curated for _, topic in outliers)
            or len(outliers) > MAX_OUTLIER_FRACTION * len(self.episodes)
            or len(unassigned) > MAX_NEW_FRACTION * len(self.episodes)
        )
        if needs_rebuild:
            self.rebuild_topics()
            return
        for episode, topic in outliers:
            episode.topic = topic.id if topic else None
        self._save_changes([*new_episodes, *unassigned])

    def _assign_nearest_topics(self, episodes: list[Episode]) -> list[tuple[Episode, Topic | None]]:
        """Assign the `episodes` that are similar to a topic. Return each outlier with its nearest topic, if any."""
        topic_ids = list(self.compute_labels())
        if not (topic_ids and episodes):
            return [(episode, None) for episode in episodes]
        vector_sums = [self.compute_vectors(self.list_episodes(topic_id)).sum(axis=0) for topic_id in topic_ids]
        centroids = normalize_vectors(np.array(vector_sums))
        outliers: list[tuple[Episode, Topic | None]] = []
        for episode, similarities in zip(episodes, self.compute_vectors(episodes) @ centroids.T, strict=True):
            nearest_id = topic_ids[int(similarities.argmax())]
            if similarities.max() >= MIN_TOPIC_SIMILARITY:
                episode.topic = nearest_id
            else:
                outliers.append((episode, self.topics[nearest_id]))
        return outliers

    def _cluster_episodes(self, episodes: list[Episode], max_cluster_count: int) -> list[list[Episode]]:
        """Return the clusters of `episodes`, largest first."""
        clusters = defaultdict(list)
        assignments = _cluster_vectors(self.compute_vectors(episodes), max_cluster_count)
        for episode, cluster_index in zip(episodes, assignments, strict=True):
            clusters[cluster_index].append(episode)
        return sorted(clusters.values(), key=len, reverse=True)

    def _compute_idf(self) -> dict[str, float]:
        document_frequencies = Counter(word for episode in self.episodes for word in episode.words)
        return {word: math.log((len(self.episodes) + 1) / count) for word, count in document_frequencies.items()}

    def _create_topic(self) -> Topic:
        topic = Topic(secrets.token_hex(4), self.scope, history=[(time.time(), "found")])
        return self.topics.setdefault(topic.id, topic)

    def _curate_topic(self, topic: Topic, event: str, added_episodes: list[Episode]) -> None:
        topic.curated = True
        topic.history = sorted([*topic.history, (time.time(), event)])
        for episode in added_episodes:
            episode.topic = topic.id
        self._save_changes(added_episodes)

    def _save_changes(self, changed_episodes: list[Episode]) -> None:
        """Store `changed_episodes` and every topic that still has an episode."""
        used_ids = {episode.topic for episode in self.episodes}
        self.topics = {topic_id: topic for topic_id, topic in self.topics.items() if topic_id in used_ids}
        with self.database.write() as connection:
            if load_topics(connection, self.scope) != self._stored_topics:
                raise _ConcurrentUpdateError("Another process changed the topics. Try again.")
            save_episodes(connection, changed_episodes)
            replace_topics(connection, self.scope, self.topics.values())
        self._stored_topics = deepcopy(self.topics)


def _split_into_episodes(
    database: Database, scope: str, conversation: str, prefix_hashes: list[bytes]
) -> Iterator[Episode]:
    items = ArchivedItems(database, prefix_hashes, is_full_scan=True)
    tree = EpisodeTree(items, prefix_hashes)
    start_indexes = tree.levels[0] if tree.levels else [0]
    for start, end in pairwise([*start_indexes, len(prefix_hashes)]):
        episode_hashes = prefix_hashes[start:end]
        with database.read() as connection:
            upstream = find_common_upstream(connection, episode_hashes)
            end_user = get_end_user(connection, episode_hashes)
        yield Episode(
            first=episode_hashes[0],
            last=episode_hashes[-1],
            scope=scope,
            upstream=upstream,
            conversation=conversation,
            messages=end - start,
            time=items.get_archive_time(end - 1),
            line=redact_secrets(tree.format_node(start, end)),
            words=_count_keywords("\n".join(map(extract_gist, items[start:end]))),
            handles=list(map(format_handle, episode_hashes)),
            end_user=end_user,
        )


def _count_keywords(text: str) -> dict[str, int]:
    """Return the most frequent words of `text` that can label a topic. A path counts as its last component."""
    words = (word.replace("\\", "/").rpartition("/")[2].lower() for word in split_words(redact_secrets(text)))
    return dict(Counter(filter(_is_keyword, words)).most_common(MAX_KEYWORD_COUNT))


@lru_cache(maxsize=20_000)
def _is_keyword(word: str) -> bool:
    """Return whether `word` has a moderate length, consists mostly of letters and is not a stop word."""
    return (
        len(word.encode()) in KEYWORD_BYTE_LENGTHS
        and sum(map(str.isalpha, word)) > len(word) * KEYWORD_LETTER_FRACTION
        and len(extract_terms(word)) > 0
    )


def _cluster_vectors(vectors: Vectors, max_cluster_count: int) -> list[int]:
    """Return each vector's cluster index, for the cluster count with the best centroid-based silhouette score."""
    from scipy.cluster.vq import kmeans  # slow to import

    best_score = 0.0
    assignments = np.zeros(len(vectors), int)
    sample = vectors[:: len(vectors) // MAX_SAMPLE_SIZE + 1]
    for cluster_count in range(2, max_cluster_count + 1):
        min_sample_size = 2 if cluster_count == 2 else MIN_EPISODES_PER_CLUSTER * cluster_count
        if len(sample) < min_sample_size:
            break
        centroids, _ = kmeans(sample, cluster_count, iter=6, rng=0)
        if len(centroids) < 2:
            continue
        squared_distances = 1 + (centroids**2).sum(axis=1) - 2 * vectors @ centroids.T  # the vectors have length 1
        nearest, second_nearest = np.sqrt(np.maximum(np.sort(squared_distances)[:, :2], 1e-12)).T
        score = float((1 - nearest / second_nearest).mean())
        if score > best_score * MIN_SILHOUETTE_GAIN:
            best_score = score
            assignments = squared_distances.argmin(axis=1)
    return [int(cluster_index) for cluster_index in assignments]
