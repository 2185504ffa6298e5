"""The list of conversations, the page of one conversation, and its summary tree."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sql

from trimtab.dashboard.context import DashboardContext, PageData, Parameters, get_page
from trimtab.dashboard.rendering import split_into_buckets
from trimtab.dashboard.views.calls import export_archived_message, export_overrides, load_preview, load_title
from trimtab.errors import NotFoundError
from trimtab.prompts.episodes import EpisodeTree
from trimtab.signals.breakdown import load_breakdown
from trimtab.signals.fingerprints import COMPOSITION_KINDS
from trimtab.signals.record import export_record
from trimtab.store.archive import load_conversation_tree, load_prefix_hashes
from trimtab.store.archived_items import ArchivedItems
from trimtab.store.calls import find_latest_call, list_conversation_calls, list_related_conversations, list_scopes
from trimtab.store.controls import find_pending_commands, load_modes, load_overrides
from trimtab.store.database import Database
from trimtab.store.statistics import CallFilter, compute_totals, list_recent_conversations, load_calls

CONVERSATIONS_PER_PAGE = 50
CALLS_PER_PAGE = 25
MAX_CHART_COLUMNS = 240
MAX_BRANCHES = 12
MAX_CHILD_NODES = 12
MAX_TREE_BLOCK_LENGTH = 4000  # characters


def load_conversation_list(context: DashboardContext, parameters: Parameters) -> PageData:
    page_number = parameters.get_page_number()
    call_filter = CallFilter(scope=parameters["project"] or None)
    offset = (page_number - 1) * CONVERSATIONS_PER_PAGE
    with context.database.read() as connection:
        conversations = list_conversations(connection, call_filter, CONVERSATIONS_PER_PAGE + 1, offset)
        return {
            "conversations": conversations[:CONVERSATIONS_PER_PAGE],
            "page": page_number,
            "more": len(conversations) > CONVERSATIONS_PER_PAGE,
            "projects": list_scopes(connection),
        }


def list_conversations(
    connection: sql.Connection, call_filter: CallFilter, limit: int, offset: int = 0
) -> list[PageData]:
    """Return the most recent conversations, each with its title and the kinds of its branch overrides."""
    overrides = load_overrides(connection)
    rows = [row for row in list_recent_conversations(connection, call_filter, limit, offset) if row["conversation"]]
    return [
        row
        | {"detours": [override.kind for override in overrides.get(row["conversation"], ()) if override.kind != "pin"]}
        for row in add_titles(connection, rows)
    ]


def add_titles(connection: sql.Connection, rows: list[PageData]) -> list[PageData]:
    return [row | {"title": load_title(connection, row["conversation"])} for row in rows]


def load_conversation(context: DashboardContext, parameters: Parameters) -> PageData:
    """Load one conversation. The parameter `branch`, a call id, limits its calls to that call's ancestors."""
    conversation = parameters["id"]
    page_number = parameters.get_page_number()
    with context.database.read() as connection:
        calls = list_conversation_calls(connection, conversation)
        if not calls:
            raise NotFoundError("There is no such conversation. It may have been deleted.")
        latest_id = next((call.id for call in reversed(calls) if call.kind != "aside" and call.link), calls[-1].id)
        (latest,) = load_calls(connection, [latest_id])
        nodes = {node.id: node for node in load_conversation_tree(connection, conversation)}
        branches = _list_branches(calls, nodes)

        branch_call_id = parameters.get_integer("branch", 0)
        if tip_hash := next((call.link for call in calls if call.id == branch_call_id), None):
            branch_hashes = set(load_prefix_hashes(connection, tip_hash))
            calls = [call for call in calls if call.link in branch_hashes]
        page_ids = [call.id for call in get_page(calls[::-1], page_number, CALLS_PER_PAGE)]
        chart_calls = [call for call in calls if call.makeup and call.kind != "aside"] or calls
        commands = find_pending_commands(connection, latest["scope"], conversation, nodes)
        call_filter = CallFilter(conversation=conversation)
        totals = compute_totals(connection, call_filter)
        return {
            "id": conversation,
            "title": load_title(connection, conversation),
            "scope": latest["scope"],
            "latest": export_record(latest),
            "totals": totals,
            "breakdown": load_breakdown(connection, call_filter, totals),
            "mode": load_modes(connection).get((latest["scope"], conversation)),
            "steers": export_overrides(context.database, load_overrides(connection).get(conversation, [])),
            "orders": [{"id": command.id, "kind": command.kind} for command in commands],
            "branches": [_export_branch(context.database, branch) for branch in branches[:MAX_BRANCHES]],
            "more_branches": len(branches[MAX_BRANCHES:]),
            "relatives": add_titles(connection, list_related_conversations(connection, latest)),
            "columns": [_export_column(bucket) for bucket in split_into_buckets(chart_calls, MAX_CHART_COLUMNS)],
            "calls": [export_record(record) for record in reversed(load_calls(connection, page_ids))],
            "page": page_number,
            "more": len(calls) > page_number * CALLS_PER_PAGE,
        }


def _export_column(calls: Sequence[Any]) -> PageData:
    """Return one column of the token chart: the largest of `calls`, with the markers of all of them."""
    largest = max(calls, key=lambda call: call.tokens_sent)
    composition = largest.makeup or dict.fromkeys(COMPOSITION_KINDS, 0) | {"fixed": largest.tokens_sent}
    return {
        "id": largest.id,
        "turn": largest.turn,
        "sent": largest.tokens_sent,
        "received": largest.tokens_received,
        "window": None if largest.window_source == "estimate" else largest.window_tokens,
        "trim": any(call.action == "trim" for call in calls),
        "miss": next((call.miss for call in calls if call.miss not in (None, "trim")), None),
        **composition,
    }


@dataclass(eq=False)
class _Branch:
    """The messages that lead to `last_call` and are not on a more recent branch."""

    last_call: Any
    first_node: Any = None
    depth: int = 0
    call_count: int = 0


def _list_branches(calls: list[Any], nodes: dict[bytes, Any]) -> list[_Branch]:
    """Return the branches in depth-first order, starting with that of the latest call. `nodes` is by prefix hash."""
    branch_by_hash: dict[bytes, _Branch] = {}
    children: defaultdict[_Branch | None, list[_Branch]] = defaultdict(list)
    archived_calls = [call for call in calls if call.link in nodes]
    for call in sorted(archived_calls, key=lambda call: (call.kind == "aside", -call.id)):
        if call.link not in branch_by_hash:
            branch = _Branch(call)
            prefix_hash = call.link
            while prefix_hash in nodes and prefix_hash not in branch_by_hash:
                branch_by_hash[prefix_hash] = branch
                branch.first_node = nodes[prefix_hash]
                prefix_hash = branch.first_node.parent
            parent = branch_by_hash.get(prefix_hash)
            branch.depth = parent.depth + 1 if parent else 0
            children[parent].append(branch)
        branch_by_hash[call.link].call_count += 1
    branches = []
    stack = children[None][::-1]
    while stack:
        branches.append(stack.pop())
        stack += reversed(children[branches[-1]])
    return branches


def _export_branch(database: Database, branch: _Branch) -> PageData:
    call = branch.last_call
    return {
        "call": call.id,
        "time": call.time,
        "aside": call.kind == "aside",
        "calls": branch.call_count,
        "detour": call.detour["kind"] if call.detour else None,
        "position": branch.first_node.position,
        "depth": branch.depth,
        "preview": load_preview(database, branch.first_node.id) if branch.depth else "",
    }


def load_summary_tree(context: DashboardContext, parameters: Parameters) -> PageData:
    """Load the node for the messages `from` to `to`, with its children or, if it is one episode, its messages."""
    with context.database.read() as connection:
        call = find_latest_call(connection, None, parameters["id"])
        prefix_hashes = load_prefix_hashes(connection, call.link)
        title = load_title(connection, call.conversation)
    length = len(prefix_hashes)
    start = min(parameters.get_integer("from", 0), length - 1)
    end = max(min(parameters.get_integer("to", length), length), start + 1)
    items = ArchivedItems(context.database, prefix_hashes, is_full_scan=True)
    tree = EpisodeTree(items, prefix_hashes)
    child_ranges = tree.split_range(start, end, MAX_CHILD_NODES)
    message_indexes = () if child_ranges else range(start, end)
    return {
        "id": call.conversation,
        "scope": call.scope,
        "title": title,
        "span": {"from": start, "to": end, "of": length},
        "nodes": [
            {"from": child_start, "to": child_end, "summary": tree.summarize_node(child_start, child_end)}
            for child_start, child_end in child_ranges
        ],
        "messages": [
            export_archived_message(items[index], prefix_hashes[index], MAX_TREE_BLOCK_LENGTH) | {"number": index + 1}
            for index in message_indexes
        ],
    }
