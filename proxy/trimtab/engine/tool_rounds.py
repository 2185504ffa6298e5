"""Internal tool rounds: the model calls one of Trimtab's tools, and Trimtab answers without involving the client."""

import math
from dataclasses import replace
from typing import NamedTuple

from trimtab.engine.appended_tools import append_tools
from trimtab.engine.recalled_attachments import create_results
from trimtab.engine.state import RequestState, ToolRoundProgress
from trimtab.engine.tool_deferral import load_tools
from trimtab.engine.tool_search import SearchResults, search_tools
from trimtab.formats.base import ApiFormat
from trimtab.formats.items import Item, ParsedResponse, ToolCall
from trimtab.formats.schema_merger import exceeds_preamble
from trimtab.handles import RECALL_TOOL_NAME, redact_keys_in_bytes
from trimtab.prompts.injections import InternalToolRound, is_in_progress
from trimtab.prompts.prompt import Attempt
from trimtab.prompts.tool_rounds import compute_response_fingerprint
from trimtab.recall.answers import ANSWER_HEADER
from trimtab.tokens.sizes import Feature

MAX_ROUNDS = 4  # that are answered; the next is told so, and then the tool is withdrawn for one request
MAX_CALLS_PER_ROUND = 4
MIN_PAGE_TOKENS = 300
MAX_PAGE_TOKENS = 4000

ROUND_LIMIT_ANSWER = "{tool_name} is used up for this reply. Go on with what you have."
CALL_LIMIT_ANSWER = f"Only {MAX_CALLS_PER_ROUND} calls are answered at once. Ask this again if you still need it."


class ModelOutput(NamedTuple):
    """The items of one upstream response."""

    items: list[Item]
    internal_tool_names: tuple[str, ...]

    @property
    def internal_calls(self) -> list[ToolCall]:
        return [call for item in self.items for call in item.calls if call.name in self.internal_tool_names]

    @property
    def has_only_internal_calls(self) -> bool:
        """Whether the client has nothing to run, so that Trimtab has to continue the response itself."""
        return 0 < len(self.internal_calls) == sum(len(item.calls) for item in self.items)


def can_answer_calls(state: RequestState, attempt: Attempt, output: ModelOutput) -> bool:
    """Return whether the round is well formed, and the response can continue after it."""
    prompt, response = attempt
    if not output.items or response.has_failed or prompt.size_vector is None:
        return False
    calls = output.internal_calls
    has_complete_arguments = response.finish_reason or all(dict(call.arguments).get("query") for call in calls)
    if calls and (response.is_length_limited or not has_complete_arguments):
        return False
    # Text that follows a schema and has reached the client is the answer. A continuation would violate the schema.
    has_answer_text = any(item.message_text.strip() and not item.is_commentary for item in output.items)
    is_answered = state.history.options.has_output_schema and has_answer_text and exceeds_preamble(response)
    return not (output.has_only_internal_calls and (is_answered or state.tool_rounds.is_tool_withdrawn))


def list_immediate_answers(state: RequestState, output: ModelOutput) -> list[str | None]:
    """Return the answer to each internal call, or None for a call to the recall tool that the runtime has to run."""
    calls = output.internal_calls
    if state.tool_rounds.round_count >= MAX_ROUNDS:
        return [ROUND_LIMIT_ANSWER.format(tool_name=call.name) for call in calls]
    answers = _search_tools(state, output).answers
    return [answers.get(index) if index < MAX_CALLS_PER_ROUND else CALL_LIMIT_ANSWER for index in range(len(calls))]


def _search_tools(state: RequestState, output: ModelOutput) -> SearchResults:
    call_limit = MAX_CALLS_PER_ROUND if state.tool_rounds.round_count < MAX_ROUNDS else 0
    return search_tools(state, output.internal_calls[:call_limit])


def abandon_rounds(state: RequestState, output: ModelOutput) -> RequestState:
    """End the response, and store only what is needed to make the client's echo of it valid."""
    output_items = (*state.tool_rounds.output_items, *output.items)
    fingerprint = compute_response_fingerprint(list(output_items), output.internal_tool_names)
    others = (injection for injection in state.checkpoint.injections if not is_in_progress(injection))
    empty_round = InternalToolRound(len(state.history.items), (), fingerprint)
    state = state.with_decision(state.checkpoint.plan, (*others, empty_round))
    return replace(state, tool_rounds=state.tool_rounds._replace(output_items=output_items))


def add_round(state: RequestState, output: ModelOutput, answers: list[str], response: ParsedResponse) -> RequestState:
    """Append `output` of `response`, and the `answers` to its internal calls, to the response in progress."""
    is_finished = not output.has_only_internal_calls
    is_visible = is_finished or not _is_withheld(state, response)
    history, injections, old_progress = state.history, state.checkpoint.injections, state.tool_rounds
    recall_answers = [
        answer for call, answer in zip(output.internal_calls, answers, strict=True) if call.name == RECALL_TOOL_NAME
    ]
    search_results = _search_tools(state, output)
    progress = ToolRoundProgress(
        round_count=old_progress.round_count + 1,
        call_count=old_progress.call_count + len(recall_answers),
        miss_count=old_progress.miss_count + sum(not answer.startswith(ANSWER_HEADER) for answer in recall_answers),
        output_items=(*old_progress.output_items, *(output.items if is_visible else ())),
        is_tool_withdrawn=old_progress.round_count >= MAX_ROUNDS,
        loaded_tool_names=(*search_results.loaded_names, *old_progress.loaded_tool_names),
    )
    elements = [element for tool_round in filter(is_in_progress, injections) for element in tool_round.elements]
    elements += [_redact_item(item, history.api_format) for item in output.items]
    if answers:
        results = create_results(state, output.internal_calls, answers, compute_page_tokens(state), is_finished)
        result_elements = history.api_format.encode_tool_results(results, output.items)
        elements += append_tools(state, result_elements, search_results.new_names_by_call_id)
    fingerprint = None
    if is_finished:
        fingerprint = compute_response_fingerprint(list(progress.output_items), output.internal_tool_names)
    tool_round = InternalToolRound(len(history.items), tuple(elements), fingerprint, history.upstream)
    others = (injection for injection in injections if not is_in_progress(injection))
    checkpoint = state.checkpoint._replace(injections=(*others, tool_round))
    state = load_tools(replace(state, checkpoint=checkpoint, tool_rounds=progress), search_results.loaded_names)
    return replace(state, is_checkpoint_dirty=is_finished)


def compute_page_tokens(state: RequestState) -> float:
    """Return the size of an answer. It changes in coarse steps and is not calibrated, so that pages stay stable."""
    window_tokens = min(state.window.tokens if state.window else math.inf, 10**9)
    available_tokens = window_tokens * 0.8 - state.history.static_prefix_size[Feature.TOKENS] * 1.25
    page_tokens = min(window_tokens / 10, MAX_PAGE_TOKENS)
    while page_tokens > max(available_tokens / 4, MIN_PAGE_TOKENS):
        page_tokens /= 2
    return page_tokens


def _is_withheld(state: RequestState, response: ParsedResponse) -> bool:
    """Return whether a `SchemaMerger` has sent the client nothing so far."""
    has_sent_output = bool(state.tool_rounds.output_items) or exceeds_preamble(response)
    return state.history.options.has_output_schema and not has_sent_output


def _redact_item(item: Item, api_format: ApiFormat) -> bytes:
    """Return `item` without project keys. Redaction would break a signature, so signed thinking is then removed."""
    if redact_keys_in_bytes(item.raw) == item.raw:
        return item.raw
    return redact_keys_in_bytes(api_format.unbind_reasoning(item, False).raw)
