"""The client's deferrable tools: their sizes, the search over them, and the tool with which a model searches."""

import math
import re
import zlib
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from functools import cached_property, lru_cache

from trimtab.formats.client_tools import ClientTool, list_client_tools
from trimtab.formats.items import ToolDefinition
from trimtab.handles import SEARCH_TOOL_NAME
from trimtab.text.quoting import quote_name, truncate_text
from trimtab.text.terms import extract_terms
from trimtab.tokens.sizes import Feature, measure_text

MIN_FAMILY_SIZE = 5  # tools that share a prefix, as those of one MCP server do
MAX_NAME_LENGTH = 128
MAX_INDEXED_LENGTH = 1000  # characters of a description
MAX_QUERY_LENGTH = 4000
NAME_WEIGHT = 3  # of a term in a tool's name, relative to one in its description
MIN_RELATIVE_SCORE = 0.6  # of the best match
MIN_NAME_MATCHES = 2  # terms
CHARACTERS_PER_TOKEN = 4

# Changing this invalidates the prompt cache of open conversations.
SEARCH_DESCRIPTION = (
    "Load tools that are available but not yet defined, so that you can call them. "
    "query: their exact names, or words for what you need."
)
_SEARCH_PARAMETERS = {"type": "object", "properties": {"query": {"type": "string"}}, "required": ["query"]}

_NAME = re.compile(r"[\w-]+(?:[.:][\w-]+)*")
_BASIC_NAME = re.compile(r"(?i)^(?:bash|(?:run_)?shell|exec|read|write|edit|apply_patch|grep|glob|tool_?search)")
_PREFIX = re.compile(r"mcp__.+?__|[^\W_]+[_.:-]+")


class ToolCatalog:
    """Tools by name, in the client's order. Tools of one name in several namespaces are loaded together."""

    def __init__(self, tools: list[ClientTool]) -> None:
        self._tools = tools
        self.names = tuple(dict.fromkeys(tool.name for tool in tools))
        self.client_deferred_names = frozenset(tool.name for tool in tools if tool.is_deferred)
        self.names_hash = zlib.crc32("\0".join(sorted(self.names)).encode())

    @cached_property
    def tokens_by_name(self) -> dict[str, float]:
        """The sizes are not calibrated, so that every replica selects the same tools."""
        tokens_by_name = dict.fromkeys(self.names, 0.0)
        for tool in self._tools:
            tokens_by_name[tool.name] += measure_text(tool.raw.decode(errors="replace"))[Feature.TOKENS]
        return tokens_by_name

    @cached_property
    def core_names(self) -> list[str]:
        """The tools that are probably the agent's own: it has not deferred them, and they are in no family."""
        family_sizes = Counter(map(_get_prefix, self.names))
        return [
            name
            for name in self.names
            if name not in self.client_deferred_names
            and (not _get_prefix(name) or family_sizes[_get_prefix(name)] < MIN_FAMILY_SIZE)
        ]

    @cached_property
    def server_names(self) -> list[str]:
        """The tools that are not core ones, and so probably come from MCP servers."""
        core_names = set(self.core_names)
        return [name for name in self.names if name not in core_names]

    @property
    def basic_names(self) -> list[str]:
        """The core tools that nearly every task needs: those for commands and files, and the agent's own search."""
        return [name for name in self.core_names if _BASIC_NAME.search(name)]

    def count_tokens(self, names: Iterable[str]) -> float:
        return sum(self.tokens_by_name[name] for name in names)

    def select_known(self, names: Iterable[str]) -> list[str]:
        """Return the distinct `names` that are in this catalog."""
        return [name for name in dict.fromkeys(names) if name in self.tokens_by_name]

    def list_related_names(self, names: Iterable[str]) -> list[str]:
        """Return the tools of each server that has one of `names`."""
        prefixes = set(map(_get_prefix, names))
        return [name for name in self.server_names if _get_prefix(name) in prefixes]

    def find_names(self, text: str) -> list[str]:
        """Return the tools whose exact names occur in `text`, with or without a qualifier such as `functions.`."""
        return self.select_known(name for word in _NAME.findall(text) for name in (word, *re.split("[.:]", word)))

    def rank_tools(self, query: str) -> list[str]:
        """Return the tools that match the words of `query` about as well as the best one does, the best first."""
        scores = defaultdict[str, float](float)
        for term in set(extract_terms(query[:MAX_QUERY_LENGTH]).tolist()):
            weights = self._weights_by_term.get(term, {})
            for name, weight in weights.items():
                scores[name] += weight * math.log(1 + len(self.names) / len(weights))
        min_score = max(scores.values(), default=0) * MIN_RELATIVE_SCORE
        return sorted((name for name in self.names if scores[name] >= min_score > 0), key=lambda name: -scores[name])

    def find_relevant_names(self, text: str) -> list[str]:
        """Return the best matches for the prose `text`. Nearly any text matches a description, so the name must too."""
        terms = set(extract_terms(text[:MAX_QUERY_LENGTH]).tolist())
        return [
            name
            for name in self.rank_tools(text)
            if len(terms.intersection(extract_terms(name).tolist())) >= MIN_NAME_MATCHES
        ]

    @cached_property
    def _weights_by_term(self) -> dict[int, dict[str, int]]:
        weights_by_term = defaultdict[int, dict[str, int]](dict)
        for tool in self._tools:
            for text, weight in ((tool.description[:MAX_INDEXED_LENGTH], 1), (tool.name, NAME_WEIGHT)):
                for term in extract_terms(text).tolist():
                    weights_by_term[term][tool.name] = weight
        return weights_by_term


@lru_cache(maxsize=32)
def load_catalog(tools: bytes, includes_client_deferred: bool) -> ToolCatalog:
    """Return the catalog of the array `tools`. Unless `includes_client_deferred`, those are left to the provider."""
    client_tools = list_client_tools(tools)
    excluded_names = set() if includes_client_deferred else {tool.name for tool in client_tools if tool.is_deferred}
    return ToolCatalog([tool for tool in client_tools if tool.name not in excluded_names])


@lru_cache(maxsize=32)
def create_search_tool(deferred_names: tuple[str, ...], max_listing_tokens: int) -> ToolDefinition:
    """Return the search tool, whose description lists as many of `deferred_names` as fit `max_listing_tokens`."""
    listing = _format_listing(deferred_names, max_listing_tokens * CHARACTERS_PER_TOKEN)
    return ToolDefinition(
        SEARCH_TOOL_NAME, f"{SEARCH_DESCRIPTION} Not loaded: {listing or 'none'}.", _SEARCH_PARAMETERS
    )


def format_names(names: Iterable[str]) -> str:
    return ", ".join(quote_name(truncate_text(name, MAX_NAME_LENGTH)) for name in names)


def _format_listing(names: Collection[str], max_length: int) -> str:
    """Write each family's prefix once. While the text is too long, reduce the largest family to its size."""
    names_by_prefix = defaultdict[str, list[str]](list)
    for name in names:
        names_by_prefix[_get_prefix(name)].append(name)
    families = {
        prefix: members for prefix, members in names_by_prefix.items() if prefix and len(members) >= MIN_FAMILY_SIZE
    }
    other_names = format_names(name for name in names if _get_prefix(name) not in families)
    texts = {
        prefix: f"{format_names([prefix])}{{{format_names(name.removeprefix(prefix) for name in members)}}}"
        for prefix, members in families.items()
    }
    excess_length = len(other_names) + sum(map(len, texts.values())) - max_length
    for prefix in sorted(texts, key=lambda prefix: -len(texts[prefix])):
        if excess_length > 0:
            short_text = f"{format_names([prefix])}* ({len(families[prefix])} tools)"
            excess_length -= len(texts[prefix]) - len(short_text)
            texts[prefix] = short_text
    listing = ", ".join(filter(None, [other_names, *texts.values()]))
    return f"{listing[:max_length].rpartition(', ')[0]} and more" if excess_length > 0 else listing


def _get_prefix(name: str) -> str:
    match = _PREFIX.match(name)
    return match[0] if match else ""
