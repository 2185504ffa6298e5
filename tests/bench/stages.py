"""Measures what each ranking stage adds: the share of the labelled evidence on the first page of a search.

    python -m tests.bench.stages LOCOMO [--probes DIRECTORY PROBES] [--embedder local] [--helper URL]

LOCOMO is the data of Maharana et al. (2024). Neither it nor the probes are part of this repository.
"""

import asyncio
import dataclasses
import time
from collections import defaultdict
from statistics import fmean
from typing import NamedTuple

import click

from tests.bench.datasets import load_locomo, load_probed_sessions, locomo_argument, probes_option, stride_option
from tests.bench.player import cache_embeddings, cache_option, open_chat_player
from trimtab.recall.corpus import iter_hits
from trimtab.recall.quoting import Quoter
from trimtab.recall.ranking import Ranker, RankingOptions
from trimtab.runtime.corpus_loader import CorpusLoader
from trimtab.text.terms import extract_terms, split_words
from trimtab.tokens.sizes import load_encoding

PAGE_TOKENS = 2000
DEFAULT_VARIANT = {"default": RankingOptions()}
ALL_VARIANTS = DEFAULT_VARIANT | {
    f"{name}={not is_enabled}": RankingOptions(**{name: not is_enabled})
    for name, is_enabled in dataclasses.asdict(RankingOptions()).items()
}


class Sample(NamedTuple):
    evidence_share: float
    seconds: float
    cached_seconds: float  # for the same query again


def select_keywords(question, index):
    """Return the two rarest words of `question`, as a terse query."""

    def get_document_frequency(word):
        frequency = int(index.count_document_frequencies(extract_terms(word)[:1])[0])
        return frequency or len(index)  # a word that matches nothing is the least useful

    words = [word for word in split_words(question) if len(extract_terms(word))]
    return " ".join(sorted(words, key=get_document_frequency)[:2])


def measure_query(ranker, corpus, query, question):
    start_time = time.perf_counter()
    ranking = ranker.rank_passages(corpus, query)
    repeat_time = time.perf_counter()
    ranker.rank_passages(corpus, query)
    end_time = time.perf_counter()
    quoter = Quoter(corpus, lambda text: len(load_encoding().encode_ordinary(text)))
    page = next(quoter.iter_pages(iter_hits(corpus, ranking.passages.tolist()), PAGE_TOKENS), None)
    evidence_share = question.score_text(page.text) if page else 0
    return Sample(evidence_share, repeat_time - start_time, end_time - repeat_time)


async def measure_chat(chat, variants, samples, **settings):
    """Append a `Sample` for each question of `chat` to `samples`, by query kind and variant name."""
    with open_chat_player(**settings) as player:
        history = (await player.send_chat(chat.messages)).state.history
        await player.embed_archive()
        corpus = CorpusLoader(player.runtime.database).load_request_corpus(
            history.items, history.prefix_hashes, len(history.items), has_project_key=False
        )
        for question in chat.questions:
            queries = {"question": question.text, "two words": select_keywords(question.text, corpus.index)}
            if chat.name:  # the rarest words of a probe seldom identify it
                queries = {"probe": question.text}
            for query_kind, query in queries.items():
                for name, options in variants.items():
                    ranker = Ranker(player.runtime.recall.models, options)
                    samples[query_kind, name].append(measure_query(ranker, corpus, query, question))


@click.command(help=__doc__)
@locomo_argument
@click.option("--embedder")
@click.option("--helper", "auxiliary_model")
@probes_option
@cache_option
@stride_option
def main(locomo, embedder, auxiliary_model, probe_directories, cache_path, stride):
    samples = defaultdict(list)
    variants = DEFAULT_VARIANT if auxiliary_model or embedder else ALL_VARIANTS
    settings = {"embedder": embedder, "helper": [auxiliary_model] if auxiliary_model else None}
    sessions = load_probed_sessions(*probe_directories, stride) if probe_directories else []
    with cache_embeddings(cache_path):
        for chat in load_locomo(locomo, stride) + sessions:
            asyncio.run(measure_chat(chat, variants, samples, **settings))
    for (query_kind, name), rows in samples.items():
        mean = Sample(*map(fmean, zip(*rows, strict=True)))
        click.echo(
            f"{query_kind:<10} {name:<30}{mean.evidence_share:7.1%} of {len(rows)}  "
            f"{1000 * mean.seconds:.2f} ms, {1000 * mean.cached_seconds:.3f} ms cached"
        )


if __name__ == "__main__":
    main()
