"""Builds the stored search index and the embeddings in the background, the newest messages first.

The queue is the store's unindexed rows, so it uses no memory and survives a restart. A search never waits for it.
"""

import asyncio
import concurrent.futures
import contextlib
import contextvars
import logging
import time
from collections.abc import Callable, Iterator
from compression import zstd
from concurrent.futures import Future

import numpy as np
from sqlalchemy import Connection

from trimtab.errors import AuxiliaryModelError, StoreError
from trimtab.executor import DaemonThreadExecutor
from trimtab.formats.items import Item
from trimtab.formats.registry import FORMATS_BY_NAME
from trimtab.history.reader import HistoryParser
from trimtab.plugins.auxiliary_models import INITIAL_COOLDOWN_SECONDS
from trimtab.plugins.embedders import Embedder
from trimtab.plugins.semantic_search import STORED_VECTOR_DTYPE, SearchModels
from trimtab.prompts.analysis import extract_texts
from trimtab.recall.index import build_entry, unpack_passages
from trimtab.sequences import split_into_chunks
from trimtab.store import schema
from trimtab.store.archive import load_message_rows
from trimtab.store.archived_items import MessageRow
from trimtab.store.database import Database, find_stored_keys
from trimtab.store.search_index import (
    list_unembedded_hashes,
    list_unindexed_hashes,
    list_unindexed_ids,
    load_vectors,
    save_entries,
    save_vectors,
)
from trimtab.text.display import format_progress_bar
from trimtab.text.similarity import Vectors

INDEXING_DELAY_SECONDS = 1  # after a call, so that its messages are archived and several calls share one write
CLOSE_TIMEOUT_SECONDS = 1
PROGRESS_INTERVAL_SECONDS = 5
BLOCK_SIZE = 256  # consecutive entry ids that are claimed and written together
BLOCKS_PER_QUERY = 8
MAX_MESSAGES_PER_EMBEDDING = 64
MAX_TEXTS_PER_REQUEST = 32  # the limit of Text Embeddings Inference

CALL_PRIORITY_SECONDS = 0.015  # background work is suspended for this long after a call starts
STARVATION_SECONDS = 2  # of continuous calls, after which background work resumes anyway
TIME_SLICE_SECONDS = 0.0005
STARVED_TIME_SLICE_SECONDS = 0.003
MIN_SLEEP_SECONDS = 0.00005  # long enough for a waiting thread to take the GIL

log = logging.getLogger("trimtab")


class Throttle:
    """Makes background threads release the GIL often, and sleep while a call is being prepared."""

    def __init__(self) -> None:
        self._suspension_start = 0.0
        self._suspension_end = 0.0
        self._slice_start = 0.0

    def notify_call_started(self) -> None:
        now = time.monotonic()
        if now > self._suspension_end:
            self._suspension_start = now
        self._suspension_end = now + CALL_PRIORITY_SECONDS

    def pause(self) -> None:
        """Sleep if the time slice is over. Under continuous load there are still slices, or the backlog would grow."""
        now = time.monotonic()
        if now >= self._suspension_end:
            slice_seconds = TIME_SLICE_SECONDS
        elif self._suspension_end - self._suspension_start >= STARVATION_SECONDS:
            slice_seconds = STARVED_TIME_SLICE_SECONDS
        else:
            slice_seconds = 0
        if now - self._slice_start >= slice_seconds:
            time.sleep(max(self._suspension_end - now, MIN_SLEEP_SECONDS))
            self._slice_start = time.monotonic()


class Indexer:
    """Indexes and embeds archived messages synchronously. Replicas share the work by claiming parts of it."""

    def __init__(
        self,
        database: Database,
        models: SearchModels,
        pause: Callable[[], object] = lambda: None,
        parser: HistoryParser | None = None,
    ) -> None:
        """`pause` is called after each message and each passage.

        With the `parser` of the calls, a message that is still in memory is neither parsed nor indexed twice.
        """
        self._parser = parser or HistoryParser()
        self.embedded_count = 0
        self.has_claim_conflict = False  # the last pass skipped work that another replica had claimed
        self._database = database
        self._models = models
        self._pause = pause
        self._unembedded_hashes: list[bytes] = []  # the oldest first
        self._last_listed_entry = (0, b"")  # its id and prefix hash

    @property
    def unembedded_count(self) -> int:
        return len(self._unembedded_hashes)

    def process_batches(self) -> Iterator[int]:
        """Work until nothing is left or the embedder fails, and yield the message count of each batch."""
        self.has_claim_conflict = False
        while True:
            indexed_count = 0
            for block in self._list_unindexed_blocks():
                if message_count := self._index_block(block):
                    indexed_count += message_count
                    yield message_count
            if indexed_count > 0:
                continue
            message_count = self._embed_batch()
            if message_count == 0:
                return
            yield message_count

    def _list_unindexed_blocks(self) -> list[int]:
        with self._database.read() as connection:
            entry_ids = list_unindexed_ids(connection, BLOCKS_PER_QUERY * BLOCK_SIZE)
        return list(dict.fromkeys(entry_id // BLOCK_SIZE for entry_id in entry_ids))

    def _index_block(self, block: int) -> int:
        with self._database.claim_job(f"index {block}") as is_claimed:
            if not is_claimed:
                self.has_claim_conflict = True
                return 0
            with self._database.read() as connection:
                prefix_hashes = list_unindexed_hashes(connection, range(block * BLOCK_SIZE, (block + 1) * BLOCK_SIZE))
                rows = load_message_rows(connection, prefix_hashes)
            entries = {prefix_hash: build_entry(item, self._pause) for prefix_hash, item in self._iter_items(rows)}
            if entries:
                with self._database.write_concurrently() as connection:
                    if unchanged_hashes := _list_unchanged_hashes(connection, rows):
                        save_entries(
                            connection, {prefix_hash: entries[prefix_hash] for prefix_hash in unchanged_hashes}
                        )
            return len(entries)

    def _embed_batch(self) -> int:
        """Embed the newest messages that have no vectors, and return how many have left the queue."""
        embedder = self._models.embedder
        if not embedder:
            return 0
        with self._database.claim_job("embed") as is_claimed:
            if not is_claimed:
                self.has_claim_conflict = True
                return 0
            return self._refresh_queue(embedder) or self._embed_newest_messages(embedder)

    def _refresh_queue(self, embedder: Embedder) -> int:
        """Enqueue new messages. Remove and count those of the next batch that were deleted or embedded elsewhere."""
        with self._database.read() as connection:
            new_hashes, self._last_listed_entry = list_unembedded_hashes(
                connection, embedder.name, self._last_listed_entry
            )
            self._unembedded_hashes += new_hashes
            batch = self._unembedded_hashes[-MAX_MESSAGES_PER_EMBEDDING:]
            obsolete_hashes = set(batch) - find_stored_keys(connection, schema.links, batch)
            obsolete_hashes.update(load_vectors(connection, embedder.name, batch))
        if obsolete_hashes:
            self._unembedded_hashes = [
                prefix_hash for prefix_hash in self._unembedded_hashes if prefix_hash not in obsolete_hashes
            ]
        return len(obsolete_hashes)

    def _embed_newest_messages(self, embedder: Embedder) -> int:
        passages: list[str] = []
        slices_by_hash: dict[bytes, slice] = {}
        newest_hashes = self._unembedded_hashes[-MAX_MESSAGES_PER_EMBEDDING:][::-1]
        stored_rows = self._database.query(lambda connection: load_message_rows(connection, newest_hashes))
        rows = {prefix_hash: stored_rows[prefix_hash] for prefix_hash in newest_hashes if prefix_hash in stored_rows}
        for prefix_hash, item in self._iter_items(rows):
            first_row = len(passages)
            passages += self._extract_passages(item)
            slices_by_hash[prefix_hash] = slice(first_row, len(passages))
            if len(passages) >= MAX_TEXTS_PER_REQUEST:
                break
        if not slices_by_hash:
            return 0

        def embed_passages(model: Embedder) -> Vectors:
            self._models.embed_reference_questions(model)  # ahead of the first search, whose timeout is short
            return _embed_passages(model, passages)

        vectors = self._models.embedder_chain.try_models(embed_passages)
        if vectors is None:
            return 0
        with self._database.write_concurrently() as connection:
            packed_vectors = {
                prefix_hash: vectors[slices_by_hash[prefix_hash]].astype(STORED_VECTOR_DTYPE).tobytes()
                for prefix_hash in _list_unchanged_hashes(connection, rows)
                if prefix_hash in slices_by_hash
            }
            save_vectors(connection, embedder.name, packed_vectors)
        del self._unembedded_hashes[-len(slices_by_hash) :]
        self.embedded_count += len(slices_by_hash)
        return len(slices_by_hash)

    def _extract_passages(self, item: Item) -> list[str]:
        """Return the text of each passage of `item`. None is blank, because embedders reject empty input."""
        texts = extract_texts(item)
        rows = unpack_passages(build_entry(item, self._pause).passages).tolist()
        return [texts[text_index][start:end].strip() or "." for text_index, start, end, _ in rows]

    def _iter_items(self, rows: dict[bytes, MessageRow]) -> Iterator[tuple[bytes, Item]]:
        for prefix_hash, row in rows.items():
            self._pause()
            yield (
                prefix_hash,
                self._parser.parse_item(FORMATS_BY_NAME[row.dialect], row.scope, zstd.decompress(row.body)),
            )


def _list_unchanged_hashes(connection: Connection, rows: dict[bytes, MessageRow]) -> list[bytes]:
    """Skip the messages that were deleted or masked after `rows` was read, so that erased text is not indexed."""
    current_rows = load_message_rows(connection, list(rows))
    return [prefix_hash for prefix_hash, row in current_rows.items() if row.body == rows[prefix_hash].body]


def _embed_passages(embedder: Embedder, passages: list[str]) -> Vectors:
    if not passages:
        return np.zeros((0, 1), np.float32)
    batches = split_into_chunks(passages, MAX_TEXTS_PER_REQUEST)
    return np.concatenate([_embed_with_bisection(embedder, batch) for batch in batches])


def _embed_with_bisection(embedder: Embedder, texts: list[str]) -> Vectors:
    """Embed `texts`, with a zero vector for each text that the embedder rejects, so that it cannot block the queue."""
    try:
        return embedder.embed_texts(texts)
    except AuxiliaryModelError:
        probe_vector = embedder.embed_texts(["a"])  # this raises if the embedder rejects everything
    if len(texts) == 1:
        return np.zeros_like(probe_vector)
    middle = len(texts) // 2
    return np.concatenate([_embed_with_bisection(embedder, half) for half in (texts[:middle], texts[middle:])])


class _IndexerClosedError(Exception):
    """Interrupts a pass when its `BackgroundIndexer` is closed."""


class BackgroundIndexer:
    """Runs a pass of an `Indexer` shortly after each call to `wake`. Use it from one event loop."""

    def __init__(self, database: Database, models: SearchModels, throttle: Throttle, parser: HistoryParser) -> None:
        self._models = models
        self._throttle = throttle
        self._indexer = Indexer(database, models, self._pause, parser)
        self._has_work = asyncio.Event()
        self._task: asyncio.Task[None] | None = None
        self._current_pass: Future[None] | None = None
        self._is_closed = False
        # An earlier process may have left a backlog. With no running event loop, that waits for the first call.
        with contextlib.suppress(RuntimeError):
            self.wake()

    def wake(self) -> None:
        """Schedule a pass, because messages have been archived."""
        if self._task is None and not self._is_closed:
            loop = asyncio.get_running_loop()
            self._task = loop.create_task(self._run_passes(), name="trimtab-indexer", context=contextvars.Context())
        self._has_work.set()

    def close(self) -> None:
        """Stop indexing, and wait up to `CLOSE_TIMEOUT_SECONDS` for a pass to release the store."""
        self._is_closed = True
        if self._task and not self._task.get_loop().is_closed():
            self._task.get_loop().call_soon_threadsafe(self._task.cancel)
        if self._current_pass:
            concurrent.futures.wait([self._current_pass], CLOSE_TIMEOUT_SECONDS)

    async def _run_passes(self) -> None:
        needs_retry = False
        while True:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._has_work.wait(), INITIAL_COOLDOWN_SECONDS if needs_retry else None)
            self._has_work.clear()
            await asyncio.sleep(INDEXING_DELAY_SECONDS)
            self._current_pass = DaemonThreadExecutor("trimtab-indexer").submit(self._run_pass)
            try:
                await asyncio.wrap_future(self._current_pass)
            except StoreError:
                needs_retry = True
            except Exception:
                log.exception("Background indexing failed. Searches still cover all messages, but are slower.")
                return
            else:
                needs_retry = self._models.embedder_chain.last_error is not None
                if self._indexer.has_claim_conflict:
                    self._has_work.set()

    def _run_pass(self) -> None:
        """Process the whole backlog, and log the progress of a long one, such as after a change of embedder."""
        indexer = self._indexer
        initial_count = indexer.embedded_count
        last_report_time = None
        with contextlib.suppress(_IndexerClosedError):
            self._pause()
            for _ in indexer.process_batches():
                self._pause()
                done_count = indexer.embedded_count - initial_count
                remaining_count = indexer.unembedded_count
                now = time.monotonic()
                is_report_due = last_report_time is None or now - last_report_time > PROGRESS_INTERVAL_SECONDS
                has_finished = last_report_time is not None and remaining_count == 0
                if has_finished or (is_report_due and remaining_count > MAX_MESSAGES_PER_EMBEDDING):
                    last_report_time = None if has_finished else now
                    log.info("Making vectors %s", format_progress_bar(done_count, done_count + remaining_count))

    def _pause(self) -> None:
        if self._is_closed:
            raise _IndexerClosedError
        self._throttle.pause()
