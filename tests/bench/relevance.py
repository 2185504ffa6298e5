"""Measures the recall and the precision of injection together, on questions that have an answer and on others.

    python -m tests.bench.relevance LOCOMO [--probes DIRECTORY PROBES] [--embedder local] [--tuning]

Each question is sent as the next message of a trimmed conversation: a LoCoMo chat in a window of 8,192, or a coding
session in one of 32,768. The other messages are in relevance.toml. Constants may be chosen only with --tuning, which
uses other conversations and other messages than the held-out default.
"""

import asyncio
import random
import tomllib
from collections import defaultdict
from pathlib import Path
from statistics import fmean

import click

from tests.bench.datasets import (
    Question,
    load_locomo,
    load_probed_sessions,
    locomo_argument,
    probes_option,
    stride_option,
)
from tests.bench.player import cache_embeddings, cache_option, open_chat_player
from tests.bench.reporting import format_table
from tests.support.histories import make_assistant_message, make_user_message
from trimtab.recall.injection import INJECTION_FOOTER
from trimtab.replay.losses import join_item_texts

CHAT_WINDOW = 8192
SESSION_WINDOW = 32_768
FOREIGN_QUESTION_COUNT = 12  # for each conversation, from the others
TUNING_CHAT_INDEXES = (0, 2)
TUNING_SESSION_NAMES = ("cli-review", "recorder", "swarm", "gitsync", "pytest", "gatomia-auto")


def load_message_lists(is_tuning):
    lists = tomllib.loads(Path(__file__).with_suffix(".toml").read_text())
    return {name: text.splitlines()[0 if is_tuning else 1 :: 2] for name, text in lists.items()}


def insert_facts(messages, facts):
    """Return `messages` with each of `facts` as a response, spread over the first half."""
    messages = list(messages)
    turn_starts = [
        index
        for index in range(1, len(messages) // 2)
        if messages[index]["role"] == "assistant" and messages[index - 1]["role"] != "assistant"
    ]
    for fact_index, fact in reversed(list(enumerate(facts))):
        index = turn_starts[fact_index * len(turn_starts) // len(facts)]
        messages[index:index] = [make_assistant_message(fact), make_user_message("OK.")]
    return messages


def list_foreign_questions(chat, chats):
    """Return questions about the other `chats`. Sessions that share a part of their name share a repository."""
    subject = set(chat.name.split("-")[1:2])
    other_chats = [other for other in chats if other is not chat and subject.isdisjoint(other.name.split("-"))]
    questions = [question.text for other in other_chats for question in other.questions]
    return random.Random(0).sample(questions, min(FOREIGN_QUESTION_COUNT, len(questions)))


async def measure_chat(chat, chats, message_lists, outcomes, has_tools, **settings):
    """Append to `outcomes` each question's share of evidence in the prompt, and whether others got an injection."""
    source = "coding" if chat.name else "LoCoMo"
    window = SESSION_WINDOW if chat.name else CHAT_WINDOW
    inserted_questions = {
        kind: [Question(text, {fact}) for fact, text in (line.split(" | ") for line in message_lists[kind])]
        for kind in ("short", "paraphrased")
    }
    facts = [fact for questions in inserted_questions.values() for each in questions for fact in each.evidence]
    messages = insert_facts(chat.messages, facts)
    if messages[-1]["role"] == "assistant":
        messages.append(make_user_message("OK."))
    unanswerable_texts = {"unrelated": message_lists["unrelated"], "foreign": list_foreign_questions(chat, chats)}
    if chat.name:
        unanswerable_texts |= {kind: message_lists[kind] for kind in ("software", "turns")}

    with open_chat_player(window=window, summariser=["off"], **settings) as player:

        async def send_text(text=None):
            new_messages = [make_assistant_message("I see."), make_user_message(text)] if text else []
            handler = await player.send_chat(messages + new_messages, chat.tools if has_tools else None, window // 8)
            return handler.prompt.items

        initial_prompt = join_item_texts(await send_text())
        await player.embed_archive()
        for question in chat.questions:
            outcomes["Evidence before the question", source].append(question.score_text(initial_prompt))
            outcomes["Evidence", source].append(question.score_text(join_item_texts(await send_text(question.text))))
        for kind, questions in inserted_questions.items():
            for question in questions:
                if not question.score_text(initial_prompt):
                    prompt = join_item_texts(await send_text(question.text))
                    outcomes[f"Evidence, {kind}", source].append(question.score_text(prompt))
        for kind, texts in unanswerable_texts.items():
            for text in texts:
                newest_item = (await send_text(text))[-1]
                outcomes[f"No injection, {kind}", source].append(INJECTION_FOOTER not in join_item_texts([newest_item]))


@click.command(help=__doc__)
@locomo_argument
@probes_option
@click.option("--embedder")
@click.option("--helper", "auxiliary_model")
@click.option("--tools", "has_tools", is_flag=True, help="Declare the sessions' tools, which lowers the budget.")
@click.option("--tuning", "is_tuning", is_flag=True)
@cache_option
@stride_option
def main(locomo, probe_directories, embedder, auxiliary_model, has_tools, is_tuning, cache_path, stride):
    chats = load_locomo(locomo, stride)
    sessions = load_probed_sessions(*probe_directories, stride) if probe_directories else []
    groups = (
        [chat for index, chat in enumerate(chats) if (index in TUNING_CHAT_INDEXES) == is_tuning and not has_tools],
        [each for each in sessions if any(name in each.name for name in TUNING_SESSION_NAMES) == is_tuning],
    )
    settings = {"embedder": embedder, "helper": [auxiliary_model] if auxiliary_model else None}
    message_lists = load_message_lists(is_tuning)
    outcomes = defaultdict(list)
    with cache_embeddings(cache_path):
        for group in groups:
            for chat in group:
                asyncio.run(measure_chat(chat, group, message_lists, outcomes, has_tools, **settings))
    rows = [
        (f"{name}: {source}", f"{fmean(values):.1%}", str(len(values))) for (name, source), values in outcomes.items()
    ]
    click.echo(format_table(("", "Share", "Of"), rows))


if __name__ == "__main__":
    main()
