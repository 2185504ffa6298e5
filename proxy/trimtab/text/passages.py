"""Splits text into passages and lines, and extracts the names and facts that it contains.

A *name* is a path, an identifier or an id: a word that a model cannot guess. A *fact* is a name or a line, identified
by its hash, so that its occurrences in different texts can be matched.

The `re` module holds the GIL for a whole search. Functions that receive whole tool results therefore search one line
or one chunk at a time, so that a result of many megabytes does not block other threads.
"""

import re
from collections.abc import Callable, Iterator
from enum import IntFlag, auto
from functools import lru_cache
from itertools import chain

from xxhash import xxh3_64_intdigest

type Span = tuple[int, int]  # start and end offsets in a text
type Fact = tuple[int, int, int, int]  # hash, offset, length and `FactFlag` bits; a plain tuple, for speed

# All lengths are in characters.
MAX_PASSAGE_LENGTH = 400
MIN_PARAGRAPH_LENGTH = 120  # a passage of at least this length ends at a blank line
MAX_BLANK_LINE_LENGTH = 11  # a line number and whitespace
SCAN_HEAD_LENGTH = 100_000  # `split_passages` covers only this much of the start of a long text,
SCAN_TAIL_LENGTH = 20_000  # and this much of its end
LINE_NUMBER_SAMPLE_LENGTH = 2000
CHUNK_LENGTH = 100_000
MIN_LINE_LENGTH = 16
MIN_FACT_NAME_LENGTH = 6  # a model can guess a shorter name
MIN_FACT_LINE_LENGTH = 30
MAX_NAME_SUFFIXES = 6
MIN_ESCAPED_LINE_COUNT = 3  # fewer may be the separators of a Windows path

MAX_CACHED_TOKENS = 50_000
MAX_CACHED_TOKEN_BYTES = 120  # a longer token is a blob, or a sentence in a script without spaces

# A whole line, or a piece of a long one that ends between words if possible.
_LINE = re.compile(
    rf"[^\n]{{0,{MAX_PASSAGE_LENGTH}}}+(?:\n|\Z)"
    rf"|[^\n]{{{MAX_PASSAGE_LENGTH // 2},{MAX_PASSAGE_LENGTH}}}[ ,;。]"
    rf"|[^\n]{{{MAX_PASSAGE_LENGTH}}}"
)
# What grep, file viewers and diffs put before a line. A leading newline is found much faster than `^`.
_LINE_PREFIX = re.compile(r"\n(?:[^\s:]{1,200}[:-]\d+[:-]|[ \t]*+\d+[\t→:|-]|[+>-](?![+>-]))")
_LINE_NUMBER = re.compile(r"^(?: *\d+[\t→]|\d+[:|] )", re.MULTILINE)
_UNAMBIGUOUS_LINE_NUMBER = re.compile(r"^(?: *\d+→| +\d+\t)", re.MULTILINE)
_SOURCE_FILE = re.compile(r"\.(?:py|go|rs|[jt]sx?|exs?|rb|java|kt|swift|php|cs|[ch](?:pp)?|sh|css|html|json)$")
_NAME_CANDIDATE = re.compile(r"(?:https?:|\.\.?(?=/)|(?<![\w)\].])\.)?[\w/~][\w./~@-]{3,200}\w", re.ASCII)
# A table for `bytes.translate` that replaces with a space each byte that `_NAME_CANDIDATE` does not mention.
_NAME_DELIMITERS_TO_SPACES = re.sub(rb"[^\w./~@:)\]-]", b" ", bytes(range(256)))
_ESCAPE = re.compile(rb"\\[\\nrt]")
_NON_PROSE_SYNTAX = re.compile(r"[_/.\d]|[a-z][A-Z]")
_EXTENSIONS = "md|rst|txt|csv|pdf|zip|log|html|json|toml|ya?ml|cfg|ini|lock|sh|sql|py|go|rs|exs?|rb|java|cpp"
_PATH = re.compile(rf"[\w./~@-]*/[\w.@-]*\w\.[A-Za-z]\w{{0,5}}|[\w.-]+\.(?:{_EXTENSIONS})")
_DECLARATION = re.compile(
    r"\b(?:func(?:tion)?|defp?|fn|class|type|interface|struct|enum|trait|export const|private|public|async) "
    r"(?:\([^()\n]*\) )?(\w{5,})"
)
_ERROR_KEYWORD = re.compile(  # the lookahead only rejects most positions early
    r"(?=[defnp][aerxo])(?:error\b|exception\b|\bfail(?:ed|ure)?\b|\bfatal\b|\bpanic\b|\bdenied\b|not found)",
    re.IGNORECASE,
)


class FactFlag(IntFlag):
    """Properties of a fact that is a name. A line has none."""

    NAME = auto()
    PATH = auto()
    ABSOLUTE = auto()
    HAS_SLASH = auto()
    HAS_DIGIT = auto()
    ID = auto()
    DECLARED = auto()  # this occurrence is the declaration
    COMPONENT = auto()  # it occurs only as a part of a longer name


_FLAG_PATTERNS = {
    FactFlag.ABSOLUTE.value: re.compile("^[/~]"),
    FactFlag.HAS_SLASH.value: re.compile("/"),
    FactFlag.HAS_DIGIT.value: re.compile(r"\d"),
    FactFlag.ID.value: re.compile(r"^[0-9a-f-]{7,}$|^[a-z]+[-_][a-z]*\d[\w.]*$"),
}
# Operations on enum members are too slow for `extract_facts`.
_NAME_BIT = FactFlag.NAME.value
_PATH_BIT = FactFlag.PATH.value
_DECLARED_BIT = FactFlag.DECLARED.value
_COMPONENT_BIT = FactFlag.COMPONENT.value


class TokenCache[T](dict[bytes, T]):
    """Memoizes a function of a short string. Unlike `lru_cache`, it does not retain long arguments.

    Most tokens of a text have been seen before, so splitting it with `bytes.translate` and `bytes.split` and looking
    each token up is several times faster than running a regex over it.
    """

    def __init__(self, function: Callable[[str], T]) -> None:
        self._function = function

    def __missing__(self, token: bytes) -> T:
        result = self._function(token.decode())
        if len(token) <= MAX_CACHED_TOKEN_BYTES:
            if len(self) >= MAX_CACHED_TOKENS:
                self.clear()
            self[token] = result
        return result

    def map_tokens(self, text: str, translation_table: bytes) -> Iterator[T]:
        """Apply the function to each token of `text`. `translation_table` maps the delimiter bytes to spaces."""
        data = _decode_whitespace_escapes(text.encode(errors="replace"))
        return map(self.__getitem__, data.translate(translation_table).split())


def _decode_whitespace_escapes(data: bytes) -> bytes:
    """If `data` is from a JSON string of many lines, keep the `n` of each escaped newline out of the next word."""
    if b"\\n" not in data or data.count(b"\\n") < data.count(b"\n") + MIN_ESCAPED_LINE_COUNT:
        return data
    return _ESCAPE.sub(lambda escape: b"\\" if escape[0] == b"\\\\" else b" ", data)


def split_passages(text: str) -> list[Span]:
    """Return the spans of the passages of `text`, or only of its head and tail if it is very long."""
    if len(text) <= SCAN_HEAD_LENGTH + SCAN_TAIL_LENGTH:
        return list(iter_passage_spans(text, 0, len(text)))
    head = iter_passage_spans(text, 0, SCAN_HEAD_LENGTH)
    return [*head, *iter_passage_spans(text, len(text) - SCAN_TAIL_LENGTH, len(text))]


def iter_passage_spans(text: str, start: int, end: int) -> Iterator[Span]:
    """Yield consecutive spans that cover `text[start:end]`. Each is a few lines that are readable on their own."""
    for line in _LINE.finditer(text, start, end):
        line_start, line_end = line.span()
        if line_start == end:  # the empty match after the last line
            return
        if line_end - start > MAX_PASSAGE_LENGTH and line_start > start:
            yield start, line_start
            start = line_start
        ends_paragraph = (
            line_end - line_start <= MAX_BLANK_LINE_LENGTH
            and line_end - start >= MIN_PARAGRAPH_LENGTH
            and _LINE_PREFIX.sub("\n", f"\n{line[0]}").isspace()
        )
        if ends_paragraph or line_end == end:
            yield start, line_end
            start = line_end


def iter_chunks(text: str) -> Iterator[str]:
    """Split `text` at newlines into pieces of about `CHUNK_LENGTH` characters, omitting the newline between two."""
    start = 0
    while (end := text.find("\n", start + CHUNK_LENGTH)) >= 0:
        yield text[start:end]
        start = end + 1
    yield text[start:]


def format_excerpt(text: str, spans: list[Span]) -> str:
    """Return the `spans` of `text`, with a marker for each gap that states its size."""
    pieces = []
    position = 0
    for start, end in [*sorted(spans), (len(text), len(text))]:
        if start > position:
            pieces.append(_format_gap(text, position, start))
        pieces.append(text[max(start, position) : end])
        position = max(position, end)
    excerpt = "".join(pieces)
    return text if excerpt == text else excerpt.strip("\n")


def _format_gap(text: str, start: int, end: int) -> str:
    """Return the marker for `text[start:end]`, or that text itself if it is no longer than the marker."""
    gap = text[start:end]
    line_count = gap.count("\n") if gap.endswith("\n") else gap.count("\n") + 1
    starts_line = start == 0 or text[start - 1] == "\n"
    if line_count > 1:
        marker = f"[… {line_count} lines]\n"
    elif starts_line and gap.endswith("\n") and len(gap) <= MAX_PASSAGE_LENGTH:
        marker = "[… 1 line]\n"
    else:
        marker = f"[… {len(gap)} characters]\n"
    if len(gap) <= len(marker):
        return gap
    return marker if starts_line else f"\n{marker}"


def normalize_lines(text: str) -> list[str]:
    """Return each line of `text`, stripped of whitespace and of the line number or marker that a tool put before it.

    A line then compares equal whether it comes from a file viewer, from grep or from a diff.
    """
    lines: list[str] = []
    for chunk in iter_chunks(text):
        lines += map(str.strip, _LINE_PREFIX.sub("\n", f"\n{chunk}").split("\n")[1:])
    return lines


def extract_lines(text: str) -> frozenset[str]:
    """Return the normalized lines of `text` that are long enough to be distinctive."""
    return frozenset(line for line in normalize_lines(text) if len(line) >= MIN_LINE_LENGTH)


def find_error_lines(text: str) -> list[str]:
    """Return the distinct lines of `text` that report an error, in order. A long line is returned in pieces."""
    lines = (line[0] for line in _LINE.finditer(text))
    return list(dict.fromkeys(line.strip() for line in lines if _ERROR_KEYWORD.search(line)))


def has_line_numbers(text: str, path: str) -> bool:
    """Return whether a tool numbered the lines of `text`. A bare number may be data, unless `path` is source code."""
    pattern = _LINE_NUMBER if _SOURCE_FILE.search(path) else _UNAMBIGUOUS_LINE_NUMBER
    sample = text[:LINE_NUMBER_SAMPLE_LENGTH]
    return len(pattern.findall(sample)) > sample.count("\n") / 2


def strip_line_numbers(text: str) -> str:
    return _LINE_NUMBER.sub("", text)


_names_by_token = TokenCache(lambda token: tuple(filter(_NON_PROSE_SYNTAX.search, _NAME_CANDIDATE.findall(token))))


def extract_names(text: str) -> frozenset[str]:
    """Return the paths, identifiers and ids in `text`."""
    return frozenset(chain.from_iterable(_names_by_token.map_tokens(text, _NAME_DELIMITERS_TO_SPACES)))


def find_declared_names(text: str) -> list[str]:
    """Return the names of the functions and types that `text` declares, in any common programming language."""
    return _DECLARATION.findall(text)


def is_path(name: str) -> bool:
    return "." in name and bool(_PATH.fullmatch(name))


def is_document_path(path: str) -> bool:
    return path.lower().endswith((".md", ".mdx", ".markdown", ".txt", ".rst", ".adoc", ".org"))


def shorten_path(path: str) -> str:
    """Return the last two segments of `path`, which its absolute and relative forms have in common."""
    return "/".join(path.replace("\\", "/").split("/")[-2:])


def hash_fact(text: str) -> int:
    """Return a 63-bit hash of `text` that, unlike the built-in `hash`, is the same in every process."""
    return xxh3_64_intdigest(text.encode("utf-8", "surrogatepass")) >> 1


def extract_facts(text: str) -> list[Fact]:
    """Return the distinct facts of `text`, which should be no longer than a passage."""
    facts: dict[int, Fact] = {}
    for line in sorted([line for line in normalize_lines(text) if len(line) >= MIN_FACT_LINE_LENGTH]):
        line_hash = hash_fact(line)
        facts[line_hash] = (line_hash, text.find(line), len(line), 0)
    names = sorted([name for name in extract_names(text) if len(name) >= MIN_FACT_NAME_LENGTH])
    declared_names = find_declared_names(text) if names else []
    for name in names:
        name_hash, flags, component_hashes = _analyze_name(name)
        if name in declared_names:
            flags |= _DECLARED_BIT
        offset = text.find(name)
        facts[name_hash] = (name_hash, offset, len(name), flags)
        for component_hash in component_hashes:
            if component_hash not in facts:
                facts[component_hash] = (component_hash, offset, 0, _COMPONENT_BIT)
    return list(facts.values())


@lru_cache(maxsize=20_000)
def _analyze_name(name: str) -> tuple[int, int, tuple[int, ...]]:
    """Return the hash of `name`, its `FactFlag` bits, and the hashes of the other names that it reveals.

    Those are the parent and the suffixes of a path or of a dotted name, and each segment of a dotted name.
    """
    flags = _NAME_BIT | _PATH_BIT if is_path(name) else _NAME_BIT
    for flag, pattern in _FLAG_PATTERNS.items():
        if pattern.search(name):
            flags |= flag
    separator = "/" if "/" in name else "."
    segments = name.split(separator)
    components = [separator.join(segments[:-1])]
    components += [separator.join(segments[start:]) for start in range(1, len(segments))[-MAX_NAME_SUFFIXES:]]
    if separator == ".":
        components += segments[:-1]
    component_hashes = [hash_fact(component) for component in components if len(component) >= MIN_FACT_NAME_LENGTH]
    return hash_fact(name), flags, tuple(component_hashes)
