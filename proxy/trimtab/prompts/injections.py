"""Injections: what a prompt contains and its history does not.

They are memories, recalled text, tool rounds, and the compressed forms of tool results.

Each injection is bound to an index in the history. It is stored in the checkpoint and applied identically on every
later call, so that the provider's prompt cache stays valid.
"""

import hashlib
from functools import cached_property, lru_cache
from typing import TypeGuard

import msgspec
from msgspec.structs import replace

from trimtab.formats.base import ApiFormat
from trimtab.formats.items import Item, cache_per_item, copy_visibility
from trimtab.sequences import find_last_index
from trimtab.tokens.sizes import SizeVector, measure_items

INJECTION_ID_BYTES = 16
MAX_PROBED_BYTES = 500_000
MAX_CACHED_VARIANTS = 64  # for each item; one that many conversations share, such as "continue", is never freed


class _BaseInjection(msgspec.Struct, frozen=True, dict=True):
    """This is a stored format, and `id` depends on the tag and the field names."""

    index: int

    @cached_property
    def id(self) -> bytes:
        return hashlib.sha256(msgspec.msgpack.encode(self)).digest()[:INJECTION_ID_BYTES]


class TextInjection(_BaseInjection, frozen=True, tag="Injection"):
    """Text that is prepended to the message at `index`."""

    text: str


class MemoryInjection(TextInjection, frozen=True, tag="Remembered", rename={"memory_ids": "ids"}):
    """Memories. At index 0 they are prepended to the first user message, and survive every trim."""

    memory_ids: tuple[str, ...]


class CacheSalt(TextInjection, frozen=True, tag="Salt"):
    """A random line before the first user message, so that nothing cached after it can match."""


class InternalToolRound(_BaseInjection, frozen=True, tag="Hidden", rename={"response_fingerprint": "echo"}):
    """A response as the model produced it, including its calls to Trimtab's tool and their results.

    The client never saw those calls. When it sends back the part that it saw (the echo), this replaces the echo.
    """

    elements: tuple[bytes, ...]  # empty if the round was discarded, so that the echo only has to be made valid
    response_fingerprint: bytes | None = None  # of the echo; None while the response is in progress
    upstream: str = ""  # the upstream that received the results


class CompressedResults(_BaseInjection, frozen=True, tag="CompressedResults"):
    """The texts that replace tool results in the message at `index`, from its arrival until the next trim."""

    texts: tuple[tuple[int, str], ...]  # each after the index of its part
    source_indexes: tuple[int, ...] = ()  # of the messages whose lines the texts refer to


type Injection = TextInjection | InternalToolRound | CompressedResults
type Injections = tuple[Injection, ...]

# Among injections at one index, the one with the highest priority comes first in the message.
_PRIORITIES: dict[type, int] = {CompressedResults: -1, MemoryInjection: 1, CacheSalt: 2}


def is_persistent(injection: Injection) -> TypeGuard[TextInjection]:
    """Return whether `injection` belongs to the first user message and survives every trim. Recalled text does not."""
    return isinstance(injection, TextInjection) and type(injection) is not TextInjection and injection.index == 0


def is_in_progress(injection: Injection) -> TypeGuard[InternalToolRound]:
    """Return whether `injection` is a tool round of a response that has not ended yet."""
    return isinstance(injection, InternalToolRound) and not injection.response_fingerprint


def is_awaiting_echo(injection: Injection, items: list[Item]) -> bool:
    """Return whether `injection` is an earlier response to this same request, which the client may still echo."""
    if not isinstance(injection, InternalToolRound):
        return False
    return bool(injection.response_fingerprint) and injection.index == len(items)


def list_active_injections(injections: Injections, items: list[Item]) -> list[Injection]:
    """Return the `injections` that change the prompt for the history `items`."""

    def is_active(injection: Injection) -> bool:
        if isinstance(injection, TextInjection):
            return bool(injection.text)
        if isinstance(injection, CompressedResults):
            return bool(injection.texts)
        return not is_awaiting_echo(injection, items)

    return list(filter(is_active, injections))


def list_tool_rounds(injections: Injections) -> tuple[InternalToolRound, ...]:
    return tuple(injection for injection in injections if isinstance(injection, InternalToolRound))


def list_compressed_results(injections: Injections) -> list[CompressedResults]:
    return [injection for injection in injections if isinstance(injection, CompressedResults)]


def remove_compressed_results(injections: Injections, start: int = 0) -> Injections:
    """Return the `injections` with which the results from the message at `start` on are sent whole."""
    return tuple(each for each in injections if not (isinstance(each, CompressedResults) and each.index >= start))


def find_first_change(before: Injections, after: Injections, items: list[Item]) -> int:
    """Return the index of the first message that differs, or `len(items) + 1` if the prompts are equal."""
    changed = set(list_active_injections(before, items)) ^ set(list_active_injections(after, items))
    return min((injection.index for injection in changed), default=len(items) + 1)


def discard_tool_rounds(injections: Injections) -> Injections:
    """Empty the tool rounds, for a request that does not declare Trimtab's tool."""
    return tuple(
        replace(injection, elements=()) if isinstance(injection, InternalToolRound) else injection
        for injection in injections
    )


def apply_injections(
    injections: Injections, prompt_items: list[Item], history_items: list[Item], api_format: ApiFormat
) -> tuple[list[Item], SizeVector]:
    """Return `prompt_items` with `injections` applied, and the size that they add.

    `prompt_items` must end with the same messages as `history_items`, to which the indexes refer.
    """
    items = list(prompt_items)
    offset = len(items) - len(history_items)
    added_size = measure_items([])
    active_injections = list_active_injections(injections, history_items)
    active_injections.sort(key=lambda injection: (-injection.index, _PRIORITIES.get(type(injection), 0)))
    for injection in active_injections:
        start = offset + injection.index
        if is_persistent(injection):
            start = next((index for index, item in enumerate(items) if item.role == "user"), -1)
        if start < 0:
            continue
        if isinstance(injection, TextInjection):
            end = start + 1
            replacement = [inject_text(items[start], injection.text, api_format) or items[start]]
        elif isinstance(injection, CompressedResults):
            end = start + 1
            replacement = [replace_results(items[start], injection, api_format)]
        else:
            echo_end = start + len(get_response_items(history_items, injection.index))
            replacement, end = _replace_echo(injection, items, start, echo_end, api_format)
        added_size += measure_items(replacement) - measure_items(items[start:end])
        items[start:end] = replacement
    return items, added_size


def can_inject_text(item: Item, api_format: ApiFormat) -> bool:
    """Return whether `item` can hold text. A huge item is not edited to find out, which would block the event loop."""
    return item.accepts_text if len(item.raw) > MAX_PROBED_BYTES else bool(inject_text(item, ".", api_format))


def inject_text(item: Item, text: str, api_format: ApiFormat) -> Item | None:
    """Return `item` with `text` prepended, or None if it cannot hold text."""
    variants = _get_injected_variants(item)
    try:
        return variants[text]
    except KeyError:
        if len(variants) >= MAX_CACHED_VARIANTS:
            variants.clear()
        edited_item = api_format.prepend_text(item, text)
        return variants.setdefault(text, edited_item and copy_visibility(item, edited_item))


def replace_results(item: Item, compressed: CompressedResults, api_format: ApiFormat) -> Item:
    """Return `item` with the texts of `compressed`."""
    variants = _get_compressed_variants(item)
    if edited_item := variants.get(compressed.id):
        return edited_item
    edits = {part_index: (text, True) for part_index, text in compressed.texts}
    edited_item = copy_visibility(item, api_format.replace_parts(item, edits))
    if edited_item is not item:  # a cached reference to `item` would keep it alive
        if len(variants) >= MAX_CACHED_VARIANTS:
            variants.clear()
        variants[compressed.id] = edited_item
    return edited_item


@lru_cache(maxsize=128)
def parse_round_items(tool_round: InternalToolRound, api_format: ApiFormat) -> tuple[Item, ...]:
    return tuple(map(api_format.parse_item, tool_round.elements))


def get_response_items(items: list[Item], start: int) -> list[Item]:
    """Return the consecutive assistant items from `start` on."""
    end = next((index for index in range(start, len(items)) if items[index].role != "assistant"), len(items))
    return items[start:end]


def is_reasoning(item: Item | None) -> bool:
    """Return whether `item` consists only of signed thinking."""
    return bool(item and item.signature_bytes and not (item.parts or item.calls or item.opaque_tokens))


def _replace_echo(
    tool_round: InternalToolRound, items: list[Item], start: int, end: int, api_format: ApiFormat
) -> tuple[list[Item], int]:
    """Return the replacement for the echo `items[start:end]`, and the end of the items that it replaces."""
    replacement = list(parse_round_items(tool_round, api_format)) or _remove_reasoning(items[start:end], api_format)
    results_end = next((index for index in range(end, len(items)) if items[index].role != "tool"), len(items))
    results = api_format.adapt_results(replacement, items[end:results_end])
    round_end = find_last_index(replacement, lambda item: item.role != "system") + 1  # appended tools may follow
    if round_end and replacement[round_end - 1].role == "tool" and results:
        return _merge_results(replacement[:round_end], results, api_format) + replacement[round_end:], results_end
    return replacement + results, results_end


def _remove_reasoning(echo: list[Item], api_format: ApiFormat) -> list[Item]:
    """Providers reject a reasoning item without the tool call that followed it, which the client never saw."""
    items = [
        _unlink_item(item, api_format) if item.requires_reasoning else item for item in echo if not is_reasoning(item)
    ]
    return items or echo


def _unlink_item(item: Item, api_format: ApiFormat) -> Item:
    variants = _get_unlinked_variants(item)
    if not variants:
        variants.append(api_format.parse_item(api_format.unbind_reasoning(item, False).raw))
    return variants[0]


def _merge_results(round_items: list[Item], client_results: list[Item], api_format: ApiFormat) -> list[Item]:
    """Return `round_items` with Trimtab's and the client's results of the last response, in the order of its calls."""
    response_end = find_last_index(round_items, lambda item: item.role != "tool") + 1
    response_start = find_last_index(round_items, lambda item: item.role != "assistant", response_end) + 1
    call_ids = tuple(call.id for item in round_items[response_start:response_end] for call in item.calls)
    results = _insert_results(tuple(round_items[response_end:]), tuple(client_results), call_ids, api_format)
    return [*round_items[:response_end], *results]


@lru_cache(maxsize=128)
def _insert_results(
    own_results: tuple[Item, ...], client_results: tuple[Item, ...], call_ids: tuple[str, ...], api_format: ApiFormat
) -> tuple[Item, ...]:
    first, *others = api_format.insert_results(list(own_results), list(client_results), list(call_ids))
    if first not in client_results:
        first = copy_visibility(client_results[0], first)
    return first, *others


@cache_per_item
def _get_injected_variants(_item: Item) -> dict[str, Item | None]:
    """Return the cache of this item's edited copies. Reusing a copy also reuses its measured size."""
    return {}


@cache_per_item
def _get_compressed_variants(_item: Item) -> dict[bytes, Item]:
    return {}


@cache_per_item
def _get_unlinked_variants(_item: Item) -> list[Item]:
    return []
