"""Which text in the user's role a person typed. No other text may become a memory of either status.

This is stricter than `split_by_author`, because a wrong guess here reaches every later conversation.
"""

import re
from collections.abc import Sequence
from itertools import chain

from trimtab.formats.items import Item
from trimtab.formats.jsonbytes import as_dict, as_list, as_text, get_path, parse_json
from trimtab.prompts.analysis import split_by_author
from trimtab.text.notices import MAX_TAG_NAMES, find_notices, remove_notices

MAX_SCANNED_LENGTH = 20_000  # characters of a message, a response or a system prompt

_TAG = re.compile(r"<(?P<slash>/?)(?P<name>[A-Za-z][\w:-]{0,60})(?:\s[^<>]{0,400})?(?<!/)>")
_PROGRAM = r"(?:tool|function|command|code|shell|terminal|process|execution|environment|search)"
_OUTPUT_LABEL = re.compile(
    rf"^[\W_]{{0,6}}(?:the )?(?:(?:(?:{_PROGRAM}[ _]?)?(?:observation|output|results?|stdout|stderr)"
    rf"|{_PROGRAM}[ _](?:response|feedback|logs?)|response from|(?:file|(?:web )?page) contents?"
    r"|(?:exit|return)[ _]?(?:code|status))(?:\b[^\n:]{0,60}:|[^\w\n]*$| ?=? ?-?\d| - )"
    rf"|(?:tool|file|source): |(?<!the ){_PROGRAM}(?: \S+)? (?:returned|exited|ran)\b|{_PROGRAM}(?: \S+)? returned:)"
    r"|^==> .* <==$",
    re.IGNORECASE | re.MULTILINE,
)
# Cline and Cursor wrap what the user typed, and Codex in an editor puts it last. Both attach files outside it.
_WRAPPED_REQUEST = re.compile(
    r"\s*<(?P<name>task|user_(?:input|message|query))(?: [^<>]*)?>(?P<element>.*?)</(?P=name)>"
    r"|# (?:Context from my IDE setup|Files mentioned by the user):.*\n## My request(?: for Codex)?:(?P<section>.*)",
    re.DOTALL,
)
_IMAGE_PLACEHOLDER = re.compile(r"\[Image #\d+\] ?")
_TEMPLATE = re.compile(
    r"\s*(?:Caveat:|You are (?:an?|the|now) |The conversation history|Another language model|Your task is"
    r"|I ran this command:|[{\[]|---)"
)
# ReAct, and the native syntaxes of open models
_EXPLICIT_CALL = re.compile(
    r"^[\W_]{0,4}Action(?: Input| \d+)?\W{0,2}:|<(?:tool_call|tool_use|function_calls?|invoke|function=|\|\w)"
    r"|\[TOOL_CALLS\]",
    re.MULTILINE,
)
# A block, an element, a field or a JSON object that names a tool, and a response that ends in an element or a call
_IMPLICIT_CALL = re.compile(
    r"^```(?:tool\w*|\w+_command)|^<(?:[a-z]+_\w+|code|execute|bash|command|action)>"
    r"|^(?i:action|tool(?:[ _](?:call|name))?):|\{\s*[\"'](?:action|tool|tool_name|function|command)[\"']\s*:"
    r"|\"name\"\s*:[^{}]{1,80}\"(?:arguments|parameters|args|input)\"|(?:</\w+>|^\[?[\w.]+\(.*\)\]?)\s*\Z",
    re.MULTILINE,
)
_CODE_FENCE = re.compile(r"^```(?:bash|sh|shell|python|py)\b", re.MULTILINE)
_EXECUTION_PROTOCOL = re.compile(
    r"\b(?:will be|is|are|gets?) executed|\buser (?:to|will) execute|\bexecut\w+ (?:your|the) (?:code|command)"
    r"|\bobservation\b|\b(?:exactly )?one (?:bash )?(?:code block|command)",
    re.IGNORECASE,
)


def extract_person_text(
    items: Sequence[Item], index: int, static_prefix: Sequence[Item] = (), *, has_tools: bool = False
) -> str:
    """Return what a person typed in `items[index]`. `static_prefix` holds the request's system prompt."""
    item = items[index]
    if not item.is_from_user or _answers_text_tool_call(items, index, static_prefix, has_tools):
        return ""
    texts = []
    for part, authorship in zip(item.parts, split_by_author(item), strict=True):
        if part.call_id is not None:
            continue
        if _OUTPUT_LABEL.match(part.text.lstrip()[:MAX_SCANNED_LENGTH]):
            break  # the output may continue in the next part
        if authorship.user_text and not _has_relayed_element(part.text):
            texts.append(part.text)
    text = "\n\n".join(texts)
    if request := _WRAPPED_REQUEST.match(text):
        text = request["element"] or request["section"] or ""
    text = _remove_outer_quotes(_remove_wrapped_text(item, text).replace("\r\n", "\n").strip())
    text = _IMAGE_PLACEHOLDER.sub("", text)
    if _TEMPLATE.match(text):
        return ""
    label = _OUTPUT_LABEL.search(text)
    return text[: label.start()] if label else text


def has_text_tool_call(response: Item) -> bool:
    """Return whether the model's `response` calls a tool in its text, as agents without native tools have it do."""
    text = response.message_text[-MAX_SCANNED_LENGTH:]
    return not response.calls and bool(_EXPLICIT_CALL.search(text) or _IMPLICIT_CALL.search(text))


def _answers_text_tool_call(items: Sequence[Item], index: int, static_prefix: Sequence[Item], has_tools: bool) -> bool:
    """A code block is a call only if the agent has no tools, and its instructions say that it executes code."""
    response = next((items[earlier] for earlier in reversed(range(index)) if items[earlier].role == "assistant"), None)
    if response is None:
        return False
    text = response.message_text[-MAX_SCANNED_LENGTH:]
    if has_tools:  # such an agent's blocks and elements are for the user to read
        return not response.calls and bool(_EXPLICIT_CALL.search(text))
    if has_text_tool_call(response):
        return True
    instructions = (item.message_text[:MAX_SCANNED_LENGTH] for item in (*static_prefix, items[0]))
    return bool(_CODE_FENCE.search(text)) and any(map(_EXECUTION_PROTOCOL.search, instructions))


def _remove_wrapped_text(item: Item, text: str) -> str:
    """Return `text`, which is from `item`, without its elements and notices."""
    if "</" in text:  # a content block that is one element ends there, even if a later one has the same name
        for block in chain.from_iterable(map(as_list, as_dict(parse_json(item.raw)).values())):
            if _is_element(block_text := as_text(get_path(block, "text"))):
                text = text.replace(block_text, "", 1)
    # Notices that have no tags are removed last, since they may be inside an element.
    return "\n\n".join(remove_notices(_remove_elements(text)))


def _has_relayed_element(text: str) -> bool:
    """Return whether a notice starts with a tag and continues after its element, as a sub-agent's report does."""
    notices = (text[start:end].strip() for start, end in find_notices(text))
    return any(notice.startswith("<") and not _is_element(notice) for notice in notices)


def _is_element(text: str) -> bool:
    text = text.strip()
    tag = _TAG.match(text)
    return tag is not None and text.endswith(f"</{tag['name']}>")


def _remove_elements(text: str) -> str:
    """Return the start of `text` without its elements, apart from inline markup such as `<b>word</b>` or `List<T>`.

    An element ends at the last closing tag of its name, so a file inside it can neither close it nor reopen it.
    """
    pieces: list[str] = []
    start = search_start = 0
    for _ in range(MAX_TAG_NAMES):
        tag = _TAG.search(text, search_start, start + MAX_SCANNED_LENGTH)
        if tag is None:
            return "\n\n".join([*pieces, text[start : start + MAX_SCANNED_LENGTH]])
        search_start = tag.end()
        closing_tag = f"</{tag['name']}>"
        closing_start = text.rfind(closing_tag, tag.start())
        if tag["slash"]:  # its opening tag was in an earlier message
            pieces = []
        elif closing_start < 0:
            if text[start : tag.start()].rpartition("\n")[2].strip():
                continue
            return "\n\n".join([*pieces, text[start : tag.start()]])
        elif text[tag.end() : closing_start].isalnum() and text[start : tag.start()].strip():
            search_start = closing_start + len(closing_tag)
            continue
        else:
            pieces.append(text[start : tag.start()])
        start = search_start = max(closing_start + len(closing_tag), tag.end())
    return "\n\n".join(pieces)


def _remove_outer_quotes(text: str) -> str:
    """Undo the quoting that `opencode run` applies to a whole message."""
    inner_text = text[1:-1]
    if text.startswith('"') and text.endswith('"') and '"' not in inner_text.replace('\\"', ""):
        return inner_text.replace('\\"', '"')
    return text
