"""Sends calls through the real runtime, without HTTP, to a simulated provider that accepts every prompt."""

import contextlib
import random
import shelve
import time
from unittest.mock import patch

import click
import msgspec
import numpy as np
import orjson

from tests.bench.datasets import list_json_files
from tests.support.histories import make_user_message
from trimtab.formats.registry import CHAT
from trimtab.plugins.embedders import OnnxEmbedder
from trimtab.prompts.prompt import Call
from trimtab.replay.logs import read_log
from trimtab.replay.player import SIMULATED_UPSTREAM, open_player
from trimtab.replay.provider import SimulatedProvider
from trimtab.runtime.indexer import Indexer
from trimtab.settings import Settings
from trimtab.types import Grant

# The contents of a store that `fill_store` creates.
MODELS = "claude-opus-5-5", "gpt-5", "qwen3"
CALLS_PER_CONVERSATION = 100
PROJECT_COUNT = 10
STORE_AGE_SECONDS = 90 * 86_400

cache_option = click.option(
    "--cache", "cache_path", type=click.Path(), help="A file that keeps embeddings between runs."
)


def load_recordings(directory):
    return [recording for path in list_json_files(directory) for recording in read_log(path).recordings]


class ChatPlayer:
    def __init__(self, player):
        self.runtime = player.runtime
        self._player = player
        self._indexer = Indexer(self.runtime.database, self.runtime.recall.models)
        self.runtime.recall.indexer.close()  # `embed_archive` does its work at defined times

    async def send_chat(self, messages, tools=(), output_limit=512, project=None):
        """Return the `CallHandler` of the call, which has its final state and prompt."""
        body = {"model": "m", "max_tokens": output_limit, "messages": messages} | ({"tools": tools} if tools else {})
        call = Call(CHAT, orjson.dumps(body), SIMULATED_UPSTREAM, Grant(project=project), time=time.time())
        handler = await self._player.play_call(call, SimulatedProvider())
        assert handler.state and handler.prompt.action != "fallback"
        return handler

    async def embed_archive(self):
        """Embed all archived messages, if there is an embedder."""
        if self.runtime.recall.models.embedder:
            await self.runtime.writer.flush()
            sum(self._indexer.process_batches())


@contextlib.contextmanager
def open_chat_player(**settings):
    """Yield a `ChatPlayer` that waits for its embedder, so that a busy machine does not change the results."""
    with (
        patch("trimtab.plugins.semantic_search.EMBED_TIMEOUT_SECONDS", 600),
        open_player(msgspec.convert(settings, Settings)) as player,
    ):
        yield ChatPlayer(player)


@contextlib.contextmanager
def cache_embeddings(path):
    """Keep the vectors of `local` embedders in the file `path`, if it is given, so that a later run reuses them."""
    if path is None:
        yield
        return
    with shelve.open(path) as shelf:
        vectors = dict(shelf)  # a shelf cannot be used from other threads
    embed_texts = OnnxEmbedder.embed_texts

    def embed_with_cache(embedder, texts):
        for text in texts:
            if (key := f"{embedder.name} {text}") not in vectors:
                vectors[key] = embed_texts(embedder, [text])[0]
        return np.array([vectors[f"{embedder.name} {text}"] for text in texts], np.float32)

    with patch.object(OnnxEmbedder, "embed_texts", embed_with_cache):
        yield
    with shelve.open(path) as shelf:
        shelf.update({key: vector for key, vector in vectors.items() if key not in shelf})


async def fill_store(directory, turns, call_count, longest_call_count):
    """Create a store of `call_count` calls: short conversations from `turns`, then one of `longest_call_count`."""
    rng = random.Random(0)
    short_count = (call_count - longest_call_count) // CALLS_PER_CONVERSATION
    starts = [rng.randrange(len(turns) - CALLS_PER_CONVERSATION) for _ in range(short_count)]
    conversations = [*(turns[start : start + CALLS_PER_CONVERSATION] for start in starts), turns[:longest_call_count]]
    settings = Settings(data_dir=str(directory), window=32_768)
    with open_player(settings) as player, click.progressbar(conversations) as progress:
        for index, conversation in enumerate(progress):
            provider = SimulatedProvider()
            model = MODELS[index % len(MODELS)].encode()
            grant = Grant(project=f"p{index % PROJECT_COUNT}")
            start_time = time.time() - (len(conversations) - index) * STORE_AGE_SECONDS / short_count
            history = orjson.dumps(make_user_message(f"Task {index}."))
            for turn_index, turn in enumerate(conversation):
                body = b'{"model":"%b","max_tokens":512,"messages":[%b]}' % (model, history)
                await player.play_call(
                    Call(CHAT, body, SIMULATED_UPSTREAM, grant, time=start_time + turn_index), provider
                )
                history += b"," + turn
        await player.flush()
