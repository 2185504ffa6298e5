"""The messages that one search may read, with their index. The code that builds a corpus enforces access control."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import numpy as np

from trimtab.formats.items import Item
from trimtab.handles import format_handle, redact_keys
from trimtab.prompts.analysis import ToolAction, extract_actions, extract_texts, format_action, split_by_author
from trimtab.recall.index import Counts, SearchIndex
from trimtab.text.quoting import quote_author

MAX_CALL_DISTANCE = 100  # messages before a tool result that are searched for its call
MAX_ACTION_LENGTH = 80  # characters of a call's description in a label


class TextId(NamedTuple):
    message_index: int
    text_index: int  # in the result of `extract_texts`: the message's parts, followed by its tool calls


class Hit(NamedTuple):
    """A span of one text that matches a query."""

    text_id: TextId
    start: int
    end: int


@dataclass(frozen=True, eq=False)
class Corpus:
    """The messages of one conversation in order, or of several conversations, one after another."""

    prefix_hashes: Sequence[bytes]
    items: Sequence[Item]
    # It covers all of `items`, or only the first ones if the rest are in the prompt.
    index: SearchIndex
    # `EpisodeTree.levels` of the indexed messages. None for several conversations.
    tree_levels: list[list[int]] | None
    # The index of each message's predecessor, or -1. None for one conversation.
    parent_indexes: Sequence[int] | None = None
    # Returns the time and project of a message. None if the reader took part in the conversation.
    format_origin: Callable[[int], str] | None = None
    # Receives the indexes of messages that are about to be read, if `items` loads them on demand.
    prefetch: Callable[[Iterable[int]], None] | None = None
    # For a selection from a larger set of messages: the messages before one, the nearest first, and the set's IDF.
    load_ancestors: Callable[[int], Iterator[Item]] | None = None
    idf_by_term: Mapping[int, float] | None = None

    @property
    def is_conversation(self) -> bool:
        return self.tree_levels is not None

    def list_passage_branches(self) -> Counts:
        """Return a number for each passage, which increases wherever a message does not follow its predecessor."""
        parent_indexes = np.array(self.parent_indexes, np.int64)
        starts_branch = parent_indexes != np.arange(len(parent_indexes)) - 1
        return np.repeat(np.cumsum(starts_branch), np.diff(self.index.passage_offsets))

    def iter_texts(self, message_indexes: Iterable[int]) -> Iterator[tuple[TextId, str]]:
        for message_index in message_indexes:
            for text_index, text in enumerate(extract_texts(self.items[message_index])):
                yield TextId(message_index, text_index), text

    def is_call(self, text_id: TextId) -> bool:
        return text_id.text_index >= len(self.items[text_id.message_index].parts)

    def find_action(self, text_id: TextId) -> ToolAction | None:
        """Return the tool call whose arguments or result are the text `text_id`, or None if there is none."""
        message_index, text_index = text_id
        item = self.items[message_index]
        if self.is_call(text_id):
            return extract_actions(item)[text_index - len(item.parts)]
        call_id = item.parts[text_index].call_id
        if call_id is None:
            return None
        for earlier_item in islice((self.load_ancestors or self._iter_ancestors)(message_index), MAX_CALL_DISTANCE):
            for call_index, call in enumerate(earlier_item.calls):
                if call.id == call_id:
                    return extract_actions(earlier_item)[call_index]
        return None

    def format_label(self, text_id: TextId, quoted_text: str | None = None) -> str:
        """Return a line that names the source of a text. Untrusted text in it cannot end it or imitate the user.

        `quoted_text` is the part of the text that is quoted, if that is not all of it.
        """
        item = self.items[text_id.message_index]
        action = self.find_action(text_id)
        model_name = "Model" if self.format_origin else "You"
        if self.is_call(text_id) and action:
            source = f"{model_name} called {format_action(action, MAX_ACTION_LENGTH)}"
        elif item.parts[text_id.text_index].call_id is not None:
            source = f"Output of {format_action(action, MAX_ACTION_LENGTH)}" if action else "Tool output"
        elif item.role == "assistant":
            source = "Assistant" if item.author else model_name
        else:
            source = _get_author_label(item, text_id.text_index, quoted_text)
        details = [format_handle(self.prefix_hashes[text_id.message_index])]
        if self.format_origin:
            details.append(self.format_origin(text_id.message_index))
        if item.author:
            details.append(quote_author(item.author))
        return redact_keys(f"{source} ({', '.join(details)}):")

    def _iter_ancestors(self, message_index: int) -> Iterator[Item]:
        while (message_index := self.parent_indexes[message_index] if self.parent_indexes else message_index - 1) >= 0:
            yield self.items[message_index]


def iter_hits(corpus: Corpus, passages: Iterable[int]) -> Iterator[Hit]:
    """Yield the location of each of `passages`, which are passage numbers in `corpus.index`."""
    for passage in passages:
        text_index, start, end, _ = corpus.index.passages[passage].tolist()
        yield Hit(TextId(corpus.index.get_message_index(passage), text_index), start, end)


def _get_author_label(item: Item, part_index: int, quoted_text: str | None) -> str:
    """Return the label of a part in the user or system role. Text that includes any of a notice is never "User"."""
    user_text, notice_text = split_by_author(item)[part_index]
    if item.role != "system" and (not notice_text or (quoted_text and quoted_text.strip() in user_text)):
        return "User"
    return "Message with notices from the agent program" if user_text else "Notice"
