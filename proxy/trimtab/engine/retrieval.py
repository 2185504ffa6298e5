"""The recall stages. They inject into the newest message what a person sent to it, or else what it refers to."""

from dataclasses import replace

from trimtab.engine.draft import PromptDraft, SearchRequest
from trimtab.engine.rendering import render_prompt
from trimtab.engine.state import RequestState
from trimtab.prompts.injections import TextInjection, can_inject_text
from trimtab.prompts.prompt import Prompt
from trimtab.recall.answers import wrap_answer
from trimtab.recall.injection import Retrieval, build_retrieval_query, find_target_index, format_injection
from trimtab.recall.quoting import Quoter, hash_visible_lines
from trimtab.text.quoting import format_code_block
from trimtab.types import PendingCommand

SENT_TEXT_HEADER = "The user had Trimtab look this up, and sends it to you."
MAX_SENT_TEXT_RATIO = 0.4  # of the history's token budget
MIN_ANSWER_RATIO = 0.65  # of the tokens that a question could use: with fewer free, the next trim happens now
FREE_TOKEN_RATIOS = (0.93, 0.85, 0.7)  # tried in order, since the count of new text is less certain than the rest
INJECTION_OVERHEAD_TOKENS = 30


def plan_retrieval(draft: PromptDraft) -> PromptDraft | SearchRequest:
    """Derive the query from the newest message, and check whether there is space for what would be injected."""
    state, prompt = draft.state, draft.prompt
    target_index = find_recall_target(draft)
    if target_index is None:
        return draft
    query = None
    has_hidden_text = prompt.trimmed_length or state.predecessor
    if has_hidden_text and state.rules.recall in (None, "auto") and not _list_texts(prompt, target_index):
        query = build_retrieval_query(state.history, target_index, prompt.trimmed_length)
    commands = _list_send_commands(state)
    if not (query or commands) or not can_inject_text(state.history.items[target_index], state.history.api_format):
        return draft

    if commands:
        all_fit = len(list_delivered_commands(*_insert_sent_texts(draft, target_index))) == len(commands)
        return replace(draft, retrieval_query=query, needs_space_for_recall=not all_fit)
    assert query

    def resume(result: Retrieval | None) -> PromptDraft:
        if result is None:
            return draft
        lacks_space = result.is_explicit and result.token_budget * MIN_ANSWER_RATIO > count_free_tokens(draft)
        return replace(
            draft, retrieval_query=query, needs_space_for_recall=lacks_space and state.rules.mode != "manual"
        )

    return SearchRequest(state, query, prompt, draft.limits.history_budget, resume)


def insert_sent_texts(draft: PromptDraft) -> PromptDraft:
    """Inject the texts that `trimtab recall --send` has queued for this conversation."""
    if not _list_send_commands(draft.state) or (target_index := find_recall_target(draft)) is None:
        return draft
    if not can_inject_text(draft.state.history.items[target_index], draft.state.history.api_format):
        return draft
    state, prompt = _insert_sent_texts(draft, target_index)
    return replace(draft, state=state, prompt=prompt)


def insert_recalled_text(draft: PromptDraft) -> PromptDraft | SearchRequest:
    state, query = draft.state, draft.retrieval_query
    if query is None or (target_index := find_recall_target(draft)) is None or _list_texts(draft.prompt, target_index):
        return draft

    def resume(result: Retrieval | None) -> PromptDraft:
        if result is None:
            return draft
        visible_lines = hash_visible_lines(draft.prompt.items)
        for ratio in FREE_TOKEN_RATIOS:
            quoter = Quoter(result.corpus, state.count_text_tokens, visible_lines)
            text = format_injection(result, quoter, count_free_tokens(draft) * ratio, query.text)
            if not text:
                break
            if prompt := try_injection(draft, draft.prompt, TextInjection(target_index, text)):
                return replace(draft, state=replace(state, recall_duplicates=tuple(quoter.duplicates)), prompt=prompt)
        return draft

    return SearchRequest(state, query, draft.prompt, draft.limits.history_budget, resume)


def list_delivered_commands(state: RequestState, prompt: Prompt) -> list[PendingCommand]:
    """Return the send commands whose text is in `prompt`."""
    texts = {injection.text for injection in prompt.injections if isinstance(injection, TextInjection)}
    return [command for command in _list_send_commands(state) if state.sent_texts.get(command.id) in texts]


def find_recall_target(draft: PromptDraft) -> int | None:
    """Return the index of the message that receives recalled text, or None if this call gets none."""
    state = draft.state
    if not draft.allows_recall or state.is_passthrough:
        return None
    if state.call.is_auxiliary and not state.history.options.forces_output:  # it may ask for a conversation's result
        return None
    return None if state.history.options.repeats_request else find_target_index(state.history)


def _list_send_commands(state: RequestState) -> list[PendingCommand]:
    return [command for command in state.commands if command.kind == "send"]


def _insert_sent_texts(draft: PromptDraft, target_index: int) -> tuple[RequestState, Prompt]:
    state, prompt = draft.state, draft.prompt
    sent_texts = dict(state.sent_texts)
    for command in _list_send_commands(state):
        text = _format_sent_text(draft, command.text)
        if sent_texts.get(command.id, text) in _list_texts(prompt, target_index):  # from an earlier attempt
            sent_texts.setdefault(command.id, text)
            continue
        sent_texts[command.id] = text
        prompt = try_injection(draft, prompt, TextInjection(target_index, text)) or prompt
    return replace(state, sent_texts=sent_texts), prompt


def _format_sent_text(draft: PromptDraft, text: str) -> str:
    max_tokens = draft.limits.history_budget * MAX_SENT_TEXT_RATIO
    tokens = draft.state.count_text_tokens(text)
    if tokens > max_tokens:
        length = int(len(text) * max_tokens / tokens * 0.9)
        text = format_code_block(f"{text[:length]}\n[… The rest did not fit.]")
    return wrap_answer(f"{SENT_TEXT_HEADER}\n{text}")


def try_injection(draft: PromptDraft, prompt: Prompt, injection: TextInjection) -> Prompt | None:
    """Return `prompt` with `injection`, or None if its target has been compacted or the result does not fit."""
    if prompt.plan and prompt.plan.compaction and injection.index < prompt.plan.compaction.end:
        return None
    extended = render_prompt(draft.state, prompt.plan, (*prompt.injections, injection), draft.limits, prompt.action)
    return extended if draft.limits.fits(extended.size) else None


def count_free_tokens(draft: PromptDraft) -> float:
    limits, size = draft.limits, draft.prompt.size
    return limits.window - limits.output_reserve - size.tokens - size.margin - INJECTION_OVERHEAD_TOKENS


def _list_texts(prompt: Prompt, index: int) -> list[str]:
    """Return the recalled and sent texts at `index`. Memories are a subclass, and do not count."""
    return [each.text for each in prompt.injections if type(each) is TextInjection and each.index == index]
