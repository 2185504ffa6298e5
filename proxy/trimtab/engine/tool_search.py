"""Answers the model's calls to the search tool, which load deferred tools."""

from typing import NamedTuple

from trimtab.engine.state import RequestState
from trimtab.engine.tool_budget import LOADED_SHARE, MAX_SHARE, ToolBudget, compute_tool_budget
from trimtab.engine.tool_deferral import list_loaded_names, list_required_names
from trimtab.formats.items import ToolCall
from trimtab.handles import SEARCH_TOOL_NAME
from trimtab.recall.tool_catalog import MAX_QUERY_LENGTH, format_names

MAX_RANKED_COUNT = 3  # tools that a query of words loads
MAX_SUGGESTED_COUNT = 20

NO_MATCH_ANSWER = f"No tool matches. Try other words, or a name from the description of {SEARCH_TOOL_NAME}."
NOT_DEFERRING_ANSWER = "Every tool is already loaded."


class SearchResults(NamedTuple):
    answers: dict[int, str]  # by the index of the call
    loaded_names: list[str]
    new_names_by_call_id: dict[str, list[str]]  # those that the prompt lacks so far


def search_tools(state: RequestState, calls: list[ToolCall]) -> SearchResults:
    """Return the results of those `calls` that are to the search tool. They share one token budget."""
    queries = {
        index: " ".join(value for _, value in call.arguments)[:MAX_QUERY_LENGTH]
        for index, call in enumerate(calls)
        if call.name == SEARCH_TOOL_NAME
    }
    budget = compute_tool_budget(state) if queries and state.is_deferring_tools else None
    if budget is None:
        return SearchResults(dict.fromkeys(queries, NOT_DEFERRING_ANSWER), [], {})
    names = budget.catalog.select_known(list_required_names(state, state.history.items))
    known_names = {*list_loaded_names(state), *names}
    answers, new_names_by_call_id = {}, {}
    for index, query in queries.items():
        names, answers[index] = _run_query(budget, names, query)
        if new_names := [name for name in names if name not in known_names]:
            new_names_by_call_id[calls[index].id] = new_names
            known_names.update(new_names)
    return SearchResults(answers, names, new_names_by_call_id)


def _run_query(budget: ToolBudget, names: list[str], query: str) -> tuple[list[str], str]:
    """Return `names` with the tools that `query` loads, and the answer."""
    exact_names = budget.catalog.find_names(query)
    matches = exact_names or budget.catalog.rank_tools(query)
    if not matches:
        return names, NO_MATCH_ANSWER
    names = budget.extend_names(names, matches[:1], MAX_SHARE)
    names = budget.extend_names(names, exact_names or matches[:MAX_RANKED_COUNT], LOADED_SHARE)
    other_names = [name for name in matches if name not in names]
    max_tokens = budget.available_tokens * MAX_SHARE
    oversized_names = [name for name in other_names if budget.catalog.tokens_by_name[name] > max_tokens]
    sections = {
        "Loaded, and ready to call": [name for name in matches if name in names],
        "Not loaded; ask for one by name": [name for name in other_names if name not in oversized_names],
        "Too large for the context window": oversized_names,
    }
    lines = [f"{label}: {format_names(each[:MAX_SUGGESTED_COUNT])}." for label, each in sections.items() if each]
    return names, "\n".join(lines)
