"""Runs the trim planner directly, with no server and no store."""

import hashlib
import json
import re
from dataclasses import dataclass
from itertools import accumulate

import orjson

from tests.support import api_formats
from tests.support.histories import (
    generate_prose,
    make_assistant_message,
    make_read_rounds,
    make_system_message,
    make_user_message,
)
from tests.support.provider import find_pairing_error, get_text, render_message
from trimtab.formats.registry import CHAT, FORMATS_BY_NAME
from trimtab.prompts.hints import TrimHints
from trimtab.prompts.limits import TRIM_TARGET_SHARE, TokenBudget
from trimtab.prompts.plan import Plan
from trimtab.settings import Rules
from trimtab.tokens.sizes import Feature
from trimtab.trim.context import TrimContext
from trimtab.trim.planner import plan_trim

TOKENS_PER_BLOCK = 4


@dataclass
class TrimResult:
    plan: Plan
    messages: list[dict]  # the trimmed request, converted to Chat Completions

    @property
    def summary(self):
        return self.plan.compaction.summary

    @property
    def text(self):
        return "\n".join(map(render_message, self.messages))

    def get_result(self, call_id):
        return next(message["content"] for message in self.messages if message.get("tool_call_id") == call_id)

    def get_section(self, title_prefix):
        """Return the body of the summary's section whose title starts with `title_prefix`, as the model gets it."""
        return re.search(rf"=== {title_prefix}.*? ===\n(.*?)\n\n(?====|End of)", get_text(self.messages[1]), re.DOTALL)[
            1
        ]


def make_dialogue_session(turn_count):
    """Return a session in which each turn has a file read, the model's answer and the user's reply."""
    messages = [make_system_message(), make_user_message("Go.")]
    for index in range(turn_count):
        messages += make_read_rounds(1, first_index=index)
        messages += [
            make_assistant_message(generate_prose(60, index)),
            make_user_message(generate_prose(20, -index - 1)),
        ]
    return messages


def count_tokens(size):
    return float(size[Feature.TOKENS] + size[Feature.ATTACHMENT_TOKENS] + TOKENS_PER_BLOCK * size[Feature.BLOCKS])


def parse_items(messages, api_format=CHAT):
    return [api_format.parse_item(orjson.dumps(message)) for message in messages]


def build_context(messages, api_format=CHAT, hints=None, **rules):
    items = parse_items(messages, api_format)
    hashes = accumulate(items, lambda previous, item: hashlib.sha256(previous + item.raw).digest(), initial=b"")
    return TrimContext(items, list(hashes)[1:], api_format, count_tokens, Rules(**rules), hints=hints or TrimHints())


def trim_messages(messages, window=8000, mock_format=api_formats.CHAT, must_compact=False, **options):
    """Trim `messages` as the default preset would for `window`, and assert that the request is valid and fits.

    `messages` are in the Chat Completions format, and start with a system prompt. `options` go to `build_context`.
    """
    api_format = FORMATS_BY_NAME[mock_format.name]
    request = mock_format.build_request(messages)
    history = request[mock_format.history_field]
    system_messages = history[:1] if history[0].get("role") == "system" else []
    context = build_context(history[len(system_messages) :], api_format, **options)
    soft_limit = window * 0.7
    budget = TokenBudget(soft_limit * TRIM_TARGET_SHARE, soft_limit, hard_limit=window * 0.8)
    plan = plan_trim(context, budget, Plan(), must_compact=must_compact)
    assert plan.compaction or plan.edits

    trimmed = [json.loads(item.raw) for item in plan.apply_to(context.items, api_format)]
    request[mock_format.history_field] = system_messages + trimmed
    chat_messages = mock_format.to_chat_messages(request)
    assert not mock_format.find_request_error(request, False)
    assert not find_pairing_error(chat_messages)
    assert context.count_plan_tokens(plan) <= budget.hard_limit
    return TrimResult(plan, chat_messages)
