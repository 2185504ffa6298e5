"""Recognizes text that an agent program wrote: notices in the user's role, and placeholders for old tool results.

No API marks such text, so it is recognized by the tags and templates that agents use.
"""

import re
from collections.abc import Iterator

from trimtab.text.passages import Span

MAX_TAG_NAMES = 50  # distinct names that are searched for a closing tag, which keeps the search linear
MAX_PLACEHOLDER_LENGTH = 500  # characters
HEAD_LENGTH = 400  # characters

# These messages relay untrusted output, which may contain any closing tag. They extend to the end of the text.
_RELAYED_MESSAGE = re.compile(
    r"\s*+(?:<(?:task-notification|subagent_notification|teammate-message|tool_response|tool_result|function_results"
    r"|returncode|observation|local-command-stdout|local-command-stderr|bash-stdout|user_shell_command)[ >]"
    r"|(?:Call id: \S+\s+)?(?:Observation|OBSERVATION):|Tool (?:output|result|response):|EXECUTION RESULT of \["
    r"|exitcode: -?\d+ \(execution|\[ERROR\] You did not use a tool|\w+ hook feedback:"
    r"|Please always provide EXACTLY ONE action|Base directory for this skill:|I have \*added these files"
    r"|This (?:session|conversation) is being continued from|Another language model started to solve"
    r"|The conversation history before this point was compacted)"
)
# Cline's header for a tool result, except where the result is the user's reply, and opencode's for an attached file.
# Here and in `_NOTICE_LINE`, a lookbehind after the first character replaces `^`, which would make the search slow.
_OUTPUT_HEADER = re.compile(
    r"\[(?<![^\n].)(?!attempt_completion|ask_followup_question|plan_mode_respond)\w+(?: for [^\n]*)?\] Result:"
    r"|C(?<![^\n].)alled the \w+ tool with the following input:[^\n]*"
)
_KNOWN_TAG = re.compile(
    r"(?:system|local-command|bash|ide|hook|environment)[-_][\w-]+|[\w-]+[-_](?:reminder|notification|hook|instructions)"
    r"|command-(?:name|message)|collaboration_mode|turn_aborted|user_shell_command|teammate-message|tool_res(?:ponse|ult)"
    r"|mode_notice|INSTRUCTIONS|earlier_conversation|recalled|project_memory"
)
_UNKNOWN_AGENT_TAG = re.compile(
    r"(?!user_(?:query|message|request|input|command)$|command-args$)\w+[-_][\w-]+|[A-Z]{4,}"
)
_NON_SPACE = re.compile(r"\S")
_OPENING_TAG = re.compile(r"<([A-Za-z][\w-]{2,60})(?: [^<>]{0,200})?>")
_NOTICE_LINE = re.compile(
    r"\[(?<![^\n].)Request interrupted by user[ \w]*\]"
    r"|#(?<![^\n].) AGENTS\.md instructions for [^\n]*"
    r"|\[(?<![^\n].)SYSTEM\] (?:This run is not complete|You still have team obligations)[^\n]*"  # Cline
    r"|<command-args></command-args>"
)
# Open WebUI's default templates: for retrieved documents, which precede the user's text, and for its own requests.
_DOCUMENT_TEMPLATE = re.compile(r"### Task:\nRespond to the user query using the (?:.*</context>|.*)", re.DOTALL)
_AUXILIARY_TEMPLATE = re.compile(r"### Task:\n.{0,4000}?\n<chat_history>\n", re.DOTALL)

# What a notice is for. Each of these is searched for in its first `HEAD_LENGTH` characters.
_RULE_FILE = r"(?:\b(?:AGENTS?|CLAUDE|GEMINI|CONVENTIONS)[\w.]*\.md|\.\w+rules)\b"
_INSTRUCTION_NOTICE = re.compile(
    r"\A\s*<[\w-]*(?i:instructions|rules|guidelines|conventions)\b|# claudeMd"
    rf"|(?i:contents? of|instructions (?:from|in)):? \S*{_RULE_FILE}|{_RULE_FILE}(?::| instructions)"
    r"|\A[^.]*(?i:\b(?:project|user|custom|repository|codebase)(?:.s)? (?:instructions|rules)\b)"
)
_ENVIRONMENT_MESSAGE = re.compile(r"\A\W*(?:Environment\b|The following \w+(?: \w+)? are (?:now )?available)")
_SKILL_NOTICE = re.compile(
    r"\A\s*(?:Base directory for this skill:|<skill(?:[-_]content)?[ >]|---\nname: .*\ndescription: )"
)
_REPORT_NOTICE = re.compile(r"\A\s*<[\w-]*(?:task|agent|teammate)[\w-]*[ >]")
_TASK_NOTICE = re.compile(r"\A\s*<[\w-]*(?:task|request|goal|issue|description|query|args)(?:_\w+)?[ >]", re.IGNORECASE)

_KNOWN_PLACEHOLDER = re.compile(
    r"Old environment output: \(\d+ lines omitted\)(?: \(\d+ images omitted\))?"  # SWE-agent
    r"|Output exceeded the available model context and was truncated"  # Codex
    r"|(?:\[\w+ for '[^\n]*'\] Result:\s+)?\[\[NOTE\] This file read has been removed [^\[\]]*\]"  # Cline
)
_BRACKETED_PHRASE = re.compile(r"[\[(<]([^\[\]<>\n]+)[\])>]")
_REMOVAL_VERB = re.compile(
    r"\b(?:cleared|omitted|pruned|elided|compacted|outdated|removed|truncated|masked)\b", re.IGNORECASE
)
_RESULT_NOUN = re.compile(r"\b(?:tool|result|output|content|context|observation)\b", re.IGNORECASE)


def find_notices(text: str) -> list[Span]:
    """Return the spans of the notices in `text`, sorted and disjoint."""
    spans: list[Span] = []
    position = 0
    candidates = [*_find_elements(text, _KNOWN_TAG), *(line.span() for line in _NOTICE_LINE.finditer(text))]
    if documents := _DOCUMENT_TEMPLATE.match(text):
        candidates.append(documents.span())
    for start, end in [*sorted(candidates), (len(text), len(text))]:
        if start < position:
            continue
        if _RELAYED_MESSAGE.match(text, position):
            return [*spans, (position, len(text))]
        if header := _OUTPUT_HEADER.search(text, position, start):
            return [*spans, (header.start(), len(text))]
        if start < end:
            spans.append((start, end))
        position = end
    if not _starts_with_tag(text, spans):  # this avoids two copies of a huge text
        return spans
    return [(0, len(text))] if _has_only_agent_elements("".join(remove_spans(text, spans))) else spans


def remove_notices(text: str) -> list[str]:
    """Return the substrings of `text` before, between and after its notices."""
    return remove_spans(text, find_notices(text))


def is_instruction_notice(notice: str) -> bool:
    """Return whether `notice` holds the instructions of the user's project, such as the content of AGENTS.md."""
    return bool(_INSTRUCTION_NOTICE.search(notice[:HEAD_LENGTH])) and not _RELAYED_MESSAGE.match(notice)


def is_skill_notice(notice: str) -> bool:
    return bool(_SKILL_NOTICE.search(notice[:HEAD_LENGTH]))


def is_report_notice(notice: str) -> bool:
    """Return whether `notice` relays the report of a sub-agent."""
    return bool(_REPORT_NOTICE.search(notice[:HEAD_LENGTH]))


def is_environment_message(text: str) -> bool:
    """Return whether the system message `text` describes the agent's environment, or lists what is available there."""
    return bool(_ENVIRONMENT_MESSAGE.search(text[:HEAD_LENGTH]))


def is_auxiliary_prompt(text: str) -> bool:
    """Return whether `text` is a chat program's own request about a conversation, such as for its title or tags."""
    return bool(_AUXILIARY_TEMPLATE.match(text)) and not _DOCUMENT_TEMPLATE.match(text)


def is_boilerplate(notice: str) -> bool:
    """Return whether `notice` states neither instructions nor a task. Listings and environment details do not."""
    is_task = bool(_TASK_NOTICE.search(notice[:HEAD_LENGTH]))
    return not (is_task or is_instruction_notice(notice) or is_skill_notice(notice))


def is_output_header(text: str) -> bool:
    """Return whether `text` only announces tool output, which then follows in the next content block."""
    return bool(_OUTPUT_HEADER.fullmatch(text.strip()))


def remove_spans(text: str, spans: list[Span]) -> list[str]:
    """Return the substrings of `text` before, between and after the sorted, disjoint `spans`."""
    starts = [0, *(end for _, end in spans)]
    ends = [*(start for start, _ in spans), len(text)]
    return [text[start:end] for start, end in zip(starts, ends, strict=True)]


def is_placeholder(text: str) -> bool:
    """Return whether all of `text` is a known placeholder, or a bracketed phrase that says a result was removed."""
    if len(text) > MAX_PLACEHOLDER_LENGTH:
        return False
    text = text.strip()
    if _KNOWN_PLACEHOLDER.fullmatch(text):
        return True
    if not (bracketed := _BRACKETED_PHRASE.fullmatch(text)):
        return False
    phrase = bracketed[1]
    return bool(_REMOVAL_VERB.fullmatch(phrase) or (_REMOVAL_VERB.search(phrase) and _RESULT_NOUN.search(phrase)))


def _starts_with_tag(text: str, spans: list[Span]) -> bool:
    """Return whether the first character of `text` that is neither whitespace nor in `spans` is `<`."""
    position = 0
    for start, end in [*spans, (len(text), len(text))]:
        if character := _NON_SPACE.search(text, position, start):
            return character[0] == "<"
        position = end
    return False


def _has_only_agent_elements(text: str) -> bool:
    """Return whether `text` is only elements with agent-style tags. Amid other text, they may be pasted markup."""
    return not "".join(remove_spans(text, list(_find_elements(text, _UNKNOWN_AGENT_TAG)))).strip()


def _find_elements(text: str, name_pattern: re.Pattern[str]) -> Iterator[Span]:
    """Yield the outermost closed elements whose names match `name_pattern`.

    An element ends at the last closing tag before its name is opened again, so its content cannot end it early.
    """
    if "</" not in text:
        return
    position = 0
    seen_names: set[str] = set()
    unclosed_names: set[str] = set()
    for tag in _OPENING_TAG.finditer(text):
        name = tag[1]
        if tag.start() < position or name in unclosed_names or not name_pattern.fullmatch(name):
            continue
        seen_names.add(name)
        if len(seen_names) > MAX_TAG_NAMES:
            return
        closing_tag = f"</{name}>"
        if (first_close := text.find(closing_tag, tag.end())) < 0:
            unclosed_names.add(name)
            continue
        reopening = re.compile(f"<{name}[ >]").search(text, first_close)
        position = text.rfind(closing_tag, first_close, reopening.start() if reopening else None) + len(closing_tag)
        yield tag.start(), position
