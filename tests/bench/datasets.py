"""Loads the benchmarks' input: conversations in Chat Completions form, and LoCoMo (Maharana et al., 2024)."""

import itertools
import lzma
import re
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import click
import orjson

UNANSWERABLE_CATEGORY = 5  # of LoCoMo questions

directory_argument = click.argument("directory", type=click.Path(exists=True, file_okay=False, path_type=Path))
locomo_argument = click.argument("locomo", type=click.Path(exists=True, path_type=Path))
probes_option = click.option(
    "--probes",
    "probe_directories",
    nargs=2,
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="A directory of conversations, and one of questions about them.",
)
stride_option = click.option("--every", "stride", default=1, type=click.IntRange(1), help="Use every Nth question.")


class Question(NamedTuple):
    text: str
    evidence: set[str]  # the turns that LoCoMo's annotators marked

    def score_text(self, text):
        return fmean(turn in text for turn in self.evidence)


class Probe(NamedTuple):
    """A question about a coding session."""

    text: str
    alternatives: list[list[str]]  # each is a list of quotations that together answer it

    def score_text(self, text):
        """Return 1 if `text` has all the quotations of an alternative. Only letters and digits are compared."""
        letters = _keep_alphanumerics(text)
        return any(all(_keep_alphanumerics(each) in letters for each in quotes) for quotes in self.alternatives)


class LabelledChat(NamedTuple):
    messages: list[dict]
    questions: list[Question] | list[Probe]
    tools: list[dict] | None = None
    name: str = ""


def list_json_files(directory):
    if not (paths := sorted(directory.glob("*.json*"))):
        raise click.UsageError(f"There is no .json or .json.xz file in {directory}.")
    return paths


def load_json(path):
    data = path.read_bytes()
    return orjson.loads(lzma.decompress(data) if path.suffix == ".xz" else data)


def load_conversations(directory):
    return [load_json(path) for path in list_json_files(directory)]


def load_turns(directory):
    """Return each response in `directory` with the messages that follow it, as comma-separated JSON objects."""
    turns = []
    for conversation in load_conversations(directory):
        messages = conversation["messages"]
        starts = [
            index
            for index, message in enumerate(messages)
            if message["role"] == "assistant" and messages[index - 1]["role"] != "assistant"
        ]
        turns += [orjson.dumps(messages[start:end])[1:-1] for start, end in itertools.pairwise(starts)]
    return turns


def parse_turn(turn):
    return orjson.loads(b"[%b]" % turn)


def vary_turn(turn, variant):
    """Return `turn` with words that are specific to the number `variant`, so that no cache holds it."""
    return turn.replace(b" the ", b" the%d " % variant)


def load_locomo(path, stride=1):
    """Return the chats in the file or directory `path`, each with every `stride`-th question."""
    files = load_conversations(path) if path.is_dir() else [load_json(path)]
    return [_parse_locomo_sample(sample, stride) for samples in files for sample in samples]


def load_probed_sessions(directory, probes_directory, stride=1):
    """Return each conversation in `directory` that has a file in `probes_directory`, up to that file's checkpoint."""
    sessions = []
    for path in list_json_files(probes_directory):
        labels = load_json(path)
        conversation = load_json(next(directory.glob(f"{path.name}*")))
        probes = [Probe(probe["question"], probe["evidence"]) for probe in labels["probes"][::stride]]
        messages = conversation["messages"][: labels["checkpoint"]]
        sessions.append(LabelledChat(messages, probes, conversation.get("tools"), path.stem))
    return sessions


def _keep_alphanumerics(text):
    return re.sub(r"\\[nrt]|[\W_]", "", text).lower()


def _parse_locomo_sample(sample, stride):
    conversation = sample["conversation"]
    turns = [turn for key in conversation if re.fullmatch(r"session_\d+", key) for turn in conversation[key]]
    text_by_id = {turn["dia_id"]: turn["text"].strip() for turn in turns}
    role_by_speaker = {conversation["speaker_a"]: "user", conversation["speaker_b"]: "assistant"}
    messages = [
        {"role": role_by_speaker[turn["speaker"]], "content": f"{turn['speaker']}: {turn['text']}"} for turn in turns
    ]
    questions = []
    for entry in sample["qa"][::stride]:
        evidence = {text_by_id[turn_id] for turn_id in entry["evidence"] if turn_id in text_by_id}
        if evidence and entry["category"] != UNANSWERABLE_CATEGORY:
            questions.append(Question(entry["question"], evidence))
    return LabelledChat(messages, questions)
