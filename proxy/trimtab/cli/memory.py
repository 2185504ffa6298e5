"""The `memory` commands: memories, auxiliary models, topics and the graph."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

import click

from trimtab.cli.options import (
    OWNER_STORE_FLAGS,
    join_arguments,
    json_option,
    open_database,
    pass_settings,
    project_option,
    resolve_scope,
)
from trimtab.cli.output import can_show_menu, echo_json, echo_stored_text, format_table
from trimtab.errors import TrimtabError
from trimtab.handles import format_handle
from trimtab.projects import find_project_root, format_scope, get_project
from trimtab.settings import Settings
from trimtab.text.display import format_count, format_date, format_datetime, format_dollars

if TYPE_CHECKING:
    from sqlalchemy import Connection

    from trimtab.memory.records import DurableKind, Memory
    from trimtab.plugins.topics import TopicIndex
    from trimtab.types import AccessScope

MAX_LISTED_NOTES = 20
EMPTY_LIST_MESSAGE = "There are none."

_all_option = click.option("--all", "all_projects", is_flag=True, help="Include every project.")
_ids_argument = click.argument("memory_ids", metavar="ID...", nargs=-1, required=True)
_id_project_option = click.option("--project", help="Match ids only in this project.")


@click.group("memory")
def memory_group() -> None:
    """Manage a project's memories, summaries and topics."""


@memory_group.command("save")
@click.argument("text", nargs=-1, required=True)
@click.option(
    "--kind",
    type=click.Choice(["instruction", "preference", "decision", "fact"]),
    help="Default: inferred from the text.",
)
@project_option
@pass_settings(*OWNER_STORE_FLAGS)
def save_memory(settings: Settings, text: tuple[str, ...], kind: DurableKind | None, project: str | None) -> None:
    """Save TEXT as a memory. It may be sent to any upstream. Quote a TEXT that contains an option."""
    from trimtab.store.memory_operations import add_memory

    with open_database(settings, create=True) as database:
        scope = resolve_scope(database, project, must_exist=False)
        with database.write_and_notify() as connection:
            confirmation = add_memory(connection, scope, " ".join(text), kind)
    echo_stored_text(confirmation)


@memory_group.command("list")
@click.option("--history", is_flag=True, help="Include retired and dismissed memories.")
@_all_option
@project_option
@json_option
@pass_settings(*OWNER_STORE_FLAGS)
def list_memories(settings: Settings, history: bool, all_projects: bool, project: str | None, as_json: bool) -> None:
    """List the active memories, oldest first, and whether a new conversation gets each."""
    from trimtab.store.calls import list_scopes
    from trimtab.store.memory_report import load_memory_report

    with open_database(settings) as database, database.read() as connection:
        scopes = list_scopes(connection) if all_projects else [resolve_scope(database, project)]
        reports = [load_memory_report(connection, scope) for scope in scopes]
    all_memories = sorted((memory for report in reports for memory in report.memories), key=lambda memory: memory.time)
    memories = [
        memory for memory in all_memories if memory.state == "current" or (history and memory.state != "forgotten")
    ]
    reasons = {memory_id: reason for report in reports for memory_id, reason in report.omission_reasons.items()}
    if as_json:
        echo_json([_export_memory(memory) | {"omission_reason": reasons.get(memory.id)} for memory in memories])
        return
    echo_stored_text(_format_memory_table(memories, reasons))
    if memories and not all_projects:
        echo_stored_text(f"\n{reports[0].describe_selection()}")
    for reason, count in Counter(reasons.values()).items():
        click.echo(f"{count:,} not sent: {reason}.")
    if suggestion_count := sum(memory.state == "suggested" for memory in all_memories):
        click.echo(f"`trimtab memory review` has {format_count(suggestion_count, 'suggestion')}.")


@memory_group.command("review")
@project_option
@json_option
@pass_settings(*OWNER_STORE_FLAGS)
def review_suggestions(settings: Settings, project: str | None, as_json: bool) -> None:
    """Accept or dismiss each suggestion with one key. Without a terminal, list them."""
    from trimtab.store.memories import load_durable_memories
    from trimtab.store.memory_operations import accept_suggestion, dismiss_suggestion
    from trimtab.store.memory_report import rank_suggestions
    from trimtab.types import AccessScope

    with open_database(settings) as database:
        access_scope = AccessScope(resolve_scope(database, project))
        suggestions = rank_suggestions(
            database.query(lambda connection: load_durable_memories(connection, access_scope))
        )
        if as_json or not (suggestions and can_show_menu()):
            _print_memories(suggestions, as_json)
            return
        operations = {"a": accept_suggestion, "d": dismiss_suggestion}
        for number, memory in enumerate(suggestions, 1):
            echo_stored_text(f"\n{number} of {len(suggestions)}: {_format_text(memory)}")
            click.echo("[a]ccept, [d]ismiss, [s]kip or [q]uit?")
            while (key := click.getchar().lower() or "q") not in (*operations, "s", "q"):
                pass
            if key == "q":
                return
            if key in operations:
                with database.write_and_notify() as connection:
                    confirmation = operations[key](connection, access_scope, memory.id)
                echo_stored_text(confirmation)


@memory_group.command("accept")
@_ids_argument
@_id_project_option
@pass_settings(*OWNER_STORE_FLAGS)
def accept_memory_ids(settings: Settings, memory_ids: tuple[str, ...], project: str | None) -> None:
    """Make suggestions active, or restore retired memories."""
    from trimtab.store.memory_operations import accept_suggestion

    _change_memories(settings, project, memory_ids, accept_suggestion)


@memory_group.command("dismiss")
@_ids_argument
@_id_project_option
@pass_settings(*OWNER_STORE_FLAGS)
def dismiss_memory_ids(settings: Settings, memory_ids: tuple[str, ...], project: str | None) -> None:
    """Dismiss suggestions. They are not made again."""
    from trimtab.store.memory_operations import dismiss_suggestion

    _change_memories(settings, project, memory_ids, dismiss_suggestion)


@memory_group.command("edit")
@click.argument("memory_id", metavar="ID")
@click.argument("text", nargs=-1, required=True)
@_id_project_option
@pass_settings(*OWNER_STORE_FLAGS)
def edit_memory_text(settings: Settings, memory_id: str, text: tuple[str, ...], project: str | None) -> None:
    """Replace a memory or a suggestion with an active memory that has TEXT."""
    from trimtab.store.memory_operations import edit_memory

    _change_memories(settings, project, (memory_id,), partial(edit_memory, text=join_arguments(text)))


def _change_memories(
    settings: Settings,
    project: str | None,
    memory_ids: tuple[str, ...],
    operation: Callable[[Connection, AccessScope, str], str],
) -> None:
    """Apply `operation` to all of `memory_ids` or to none, and print its confirmations."""
    from trimtab.types import AccessScope

    with open_database(settings) as database:
        access_scope = AccessScope(resolve_scope(database, project)) if project else database.access_scope
        with database.write_and_notify() as connection:
            confirmations = [operation(connection, access_scope, memory_id) for memory_id in memory_ids]
    echo_stored_text("\n".join(confirmations))


@memory_group.command("write")
@click.argument("path", required=False, type=click.Path(dir_okay=False, writable=True, path_type=Path))
@project_option
@pass_settings(*OWNER_STORE_FLAGS)
def write_agents_file(settings: Settings, path: Path | None, project: str | None) -> None:
    """Add the active memories to a section of PATH, by default the repository's AGENTS.md. Your own text stays."""
    from trimtab.memory.agents_file import update_agents_file
    from trimtab.store.memories import load_durable_memories
    from trimtab.types import AccessScope

    with open_database(settings) as database:
        access_scope = AccessScope(resolve_scope(database, project))
        memories = database.query(lambda connection: load_durable_memories(connection, access_scope))
    path = path or find_project_root() / "AGENTS.md"
    try:
        old_content = path.read_bytes().decode() if path.exists() else ""
        update = update_agents_file(old_content, memories)
        if update.content != old_content:
            with click.open_file(path, "wb", atomic=True) as file:
                file.write(update.content.encode())
    except UnicodeDecodeError as error:
        raise TrimtabError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except OSError as error:
        raise TrimtabError(f"Cannot update {path}: {error.strerror}.") from error
    lines = [*(f"+ {text}" for text in update.added_texts), *(f"- {text}" for text in update.removed_texts)]
    echo_stored_text("\n".join([*lines, f"Updated {path}." if lines else f"There is nothing to add to {path}."]))


@memory_group.command("search")
@click.argument("query", nargs=-1, required=True)
@_all_option
@project_option
@json_option
@pass_settings(*OWNER_STORE_FLAGS)
def search_memories(
    settings: Settings, query: tuple[str, ...], all_projects: bool, project: str | None, as_json: bool
) -> None:
    """Search memories and summaries for QUERY. `trimtab recall m:ID` shows one with its sources."""
    from trimtab.runtime.memory_lookup import MemoryLookup
    from trimtab.types import AccessScope

    with open_database(settings) as database:
        lookup = MemoryLookup(database, AccessScope(None if all_projects else resolve_scope(database, project)))
        _print_memories(lookup.search_memories(join_arguments(query)), as_json)


@memory_group.command("forget")
@_ids_argument
@_id_project_option
@pass_settings(*OWNER_STORE_FLAGS)
def forget_memory_ids(settings: Settings, memory_ids: tuple[str, ...], project: str | None) -> None:
    """Remove memories from every later prompt. Only `save` can add the same text again."""
    from trimtab.store.memory_operations import forget_memories
    from trimtab.types import AccessScope

    with open_database(settings) as database:
        access_scope = AccessScope(resolve_scope(database, project)) if project else database.access_scope
        memories = forget_memories(database, access_scope, memory_ids)
    echo_stored_text("\n".join(f"Forgot m:{memory.id}: {memory.text}" for memory in memories))


@memory_group.command("export")
@click.argument("file", type=click.File("w", "utf-8", atomic=True), default="-")
@project_option
@pass_settings(*OWNER_STORE_FLAGS)
def export_memory_file(settings: Settings, file: IO[str], project: str | None) -> None:
    """Write the memories and their history as JSON, to FILE or standard output."""
    from trimtab.store.memory_files import export_memories
    from trimtab.types import AccessScope

    with open_database(settings) as database:
        access_scope = AccessScope(resolve_scope(database, project))
        file.write(database.query(lambda connection: export_memories(connection, access_scope)) + "\n")


@memory_group.command("import")
@click.argument("file", type=click.File("r", "utf-8-sig"))
@project_option
@pass_settings(*OWNER_STORE_FLAGS)
def import_memory_file(settings: Settings, file: IO[str], project: str | None) -> None:
    """Add the memories in a FILE that `export` wrote."""
    from trimtab.store.memory_files import MAX_IMPORT_BYTES, import_memories

    try:
        text = file.read(MAX_IMPORT_BYTES + 1)
    except UnicodeDecodeError as error:
        raise TrimtabError(f"{file.name} is not UTF-8 text. Save it as UTF-8.") from error
    if len(text) > MAX_IMPORT_BYTES:
        raise TrimtabError(f"{file.name} is larger than {MAX_IMPORT_BYTES >> 20} MB.")
    with open_database(settings, create=True) as database:
        scope = resolve_scope(database, project, must_exist=False)
        with database.write_and_notify() as connection:
            counts = import_memories(connection, scope, text)
    click.echo(
        f"Added {counts.added_count:,} to {get_project(scope)}. Skipped {counts.skipped_count:,} existing or forgotten."
    )
    if counts.suggested_count:
        click.echo(f"`trimtab memory review` has {format_count(counts.suggested_count, 'new suggestion')}.")


@memory_group.command("workers")
@json_option
@pass_settings(*OWNER_STORE_FLAGS)
def show_auxiliary_models(settings: Settings, as_json: bool) -> None:
    """Show the status, usage and cost of each auxiliary model, and the latest summaries."""
    from trimtab.store.calls import report_auxiliary_models
    from trimtab.store.memories import load_all_memories
    from trimtab.types import AccessScope

    with open_database(settings) as database, database.read() as connection:
        models = report_auxiliary_models(connection)
        memories = load_all_memories(connection, AccessScope())
    notes = [memory for memory in memories if memory.origin == "model" and memory.state != "forgotten"]
    notes = notes[-MAX_LISTED_NOTES:]
    if as_json:
        echo_json({"models": models, "notes": [_export_memory(memory) for memory in notes]})
        return
    if models:
        echo_stored_text(format_table([_format_model_row(model) for model in models]))
    else:
        click.echo("No auxiliary model is configured. `trimtab status` reports on the automatic summaries.")
    if notes:
        echo_stored_text(f"\n{_format_memory_table(notes)}")


def _format_model_row(model: dict[str, Any]) -> dict[str, str]:
    return {
        "Job": model["job"],
        "Model": model["model"],
        "Calls": f"{model['calls']:,}",
        "Tokens in": f"{model['prompt_tokens']:,}",
        "Tokens out": f"{model['output_tokens']:,}",
        "Cost": format_dollars(model["cost"]) if model["calls"] else "-",
        "Status": model["status"],
    }


def _print_memories(memories: list[Memory], as_json: bool) -> None:
    if as_json:
        echo_json([_export_memory(memory) for memory in memories])
    else:
        echo_stored_text(_format_memory_table(memories))


def _export_memory(memory: Memory) -> dict[str, object]:
    return {
        "id": f"m:{memory.id}",
        "project": get_project(memory.scope) or None,
        "kind": memory.kind,
        "text": memory.text,
        "time": memory.time,
        "origin": memory.origin,
        "state": memory.state,
        "status": memory.status,
        "quote": memory.quote,
        "conversation": memory.conversation,
        "end_user": memory.end_user,
        "successor": memory.successor and f"m:{memory.successor}",
        "sources": [format_handle(source) for source in memory.sources],
    }


def _format_text(memory: Memory) -> str:
    text = " ".join(memory.text.split())
    return f'{text} (based on "{memory.quote}")' if memory.quote and memory.state == "suggested" else text


def _get_state_label(memory: Memory) -> str:
    """Users know a `superseded` memory as retired. One in the state `retired` is the sentence that retracted it."""
    return {"superseded": "retired", "retired": "retraction"}.get(memory.state, memory.state)


def _format_memory_table(memories: list[Memory], omission_reasons: Mapping[str, str] | None = None) -> str:
    if not memories:
        return EMPTY_LIST_MESSAGE
    has_several_projects = len({memory.scope for memory in memories}) > 1
    has_end_users = any(memory.end_user for memory in memories)
    rows = []
    for memory in memories:
        row = {"Id": f"m:{memory.id}", "Time": format_datetime(memory.time)}
        if has_several_projects:
            row["Project"] = format_scope(memory.scope) or "-"
        if has_end_users:
            row["End user"] = memory.end_user or "-"
        row["Kind"] = memory.kind if memory.state == "current" else f"{memory.kind} ({_get_state_label(memory)})"
        row["Source"] = format_handle(memory.sources[-1]) if memory.sources else memory.origin
        if omission_reasons:
            row["Sent"] = "yes" if memory.state == "current" and memory.id not in omission_reasons else "no"
        row["Text"] = _format_text(memory)
        rows.append(row)
    return format_table(rows)


@memory_group.group("topics")
def topics_group() -> None:
    """List and edit the topics of a project's conversations."""


@contextlib.contextmanager
def _open_topic_index(settings: Settings, project: str | None, reads_all: bool = False) -> Iterator[TopicIndex]:
    from trimtab.plugins.topics import TopicIndex

    with open_database(settings) as database:
        index = TopicIndex.load(database, resolve_scope(database, project), reads_all=reads_all)
        if index.pending_conversation_count:
            click.echo(
                f"Older conversations that are not in the topics yet: {index.pending_conversation_count:,}. "
                "Each command adds some, and `trimtab memory topics list --rebuild` adds all.",
                err=True,
            )
        yield index


@topics_group.command("list")
@click.argument("query", nargs=-1)
@click.option("--rebuild", is_flag=True, help="Cluster again. Topics that you renamed, merged or split are kept.")
@json_option
@project_option
@pass_settings(*OWNER_STORE_FLAGS)
def list_topics(settings: Settings, query: tuple[str, ...], rebuild: bool, as_json: bool, project: str | None) -> None:
    """List the topics, or those that match QUERY."""
    with _open_topic_index(settings, project, reads_all=rebuild) as index:
        if rebuild:
            index.rebuild_topics()
        labels = index.compute_labels()
        topics = []
        for topic_id in index.search_topics(join_arguments(query)):
            latest_day, _ = index.count_messages_by_day(topic_id)[-1]
            episode_count = len(index.list_episodes(topic_id))
            topics.append(
                {"id": f"t:{topic_id}", "episodes": episode_count, "latest": latest_day, "label": labels[topic_id]}
            )
    if as_json:
        echo_json(topics)
    else:
        rows = [{key.title(): str(value) for key, value in topic.items()} for topic in topics]
        echo_stored_text(format_table(rows) if rows else EMPTY_LIST_MESSAGE)


@topics_group.command("show")
@click.argument("topic_id", metavar="TOPIC")
@project_option
@pass_settings(*OWNER_STORE_FLAGS)
def show_topic(settings: Settings, topic_id: str, project: str | None) -> None:
    """Show a TOPIC's messages per day, its edits and its episodes."""
    with _open_topic_index(settings, project) as index:
        topic = index.find_topic(topic_id)
        events = [(day, f"{count:,} messages") for day, count in index.count_messages_by_day(topic.id)]
        events += [(format_date(timestamp), edit) for timestamp, edit in topic.history]
        events.sort(key=lambda event: event[0])
        timeline = [f"{day}  {description}" for day, description in events]
        episodes = [episode.line for episode in index.list_episodes(topic.id)]
        echo_stored_text("\n".join([index.compute_labels()[topic.id], "", *timeline, "", *episodes]))


@topics_group.command("rename")
@click.argument("topic_id", metavar="TOPIC")
@click.argument("name", nargs=-1, required=True)
@project_option
@pass_settings(*OWNER_STORE_FLAGS)
def rename_topic(settings: Settings, topic_id: str, name: tuple[str, ...], project: str | None) -> None:
    """Rename TOPIC to NAME."""
    with _open_topic_index(settings, project) as index:
        index.rename_topic(topic_id, " ".join(name))
    click.echo("Renamed.")


@topics_group.command("merge")
@click.argument("topic_id", metavar="TOPIC")
@click.argument("other_ids", metavar="OTHERS...", nargs=-1, required=True)
@project_option
@pass_settings(*OWNER_STORE_FLAGS)
def merge_topics(settings: Settings, topic_id: str, other_ids: tuple[str, ...], project: str | None) -> None:
    """Move the episodes of the OTHERS into TOPIC."""
    with _open_topic_index(settings, project) as index:
        index.merge_topics(topic_id, list(other_ids))
    click.echo("Merged.")


@topics_group.command("split")
@click.argument("topic_id", metavar="TOPIC")
@project_option
@pass_settings(*OWNER_STORE_FLAGS)
def split_topic(settings: Settings, topic_id: str, project: str | None) -> None:
    """Split TOPIC in two."""
    with _open_topic_index(settings, project) as index:
        new_topic = index.split_topic(topic_id)
        echo_stored_text(f"Split off t:{new_topic.id}: {index.compute_labels()[new_topic.id]}")


@memory_group.command("graph")
@click.option("--json", "as_json", is_flag=True, help="Print every node and edge.")
@project_option
@pass_settings(*OWNER_STORE_FLAGS)
def show_graph(settings: Settings, as_json: bool, project: str | None) -> None:
    """Show how turns, summaries, memories and topics are linked, and how many edges failed validation."""
    from trimtab.plugins.graph import build_graph
    from trimtab.store.memories import load_all_memories
    from trimtab.types import AccessScope

    with _open_topic_index(settings, project) as index:
        memories = index.database.query(lambda connection: load_all_memories(connection, AccessScope(index.scope)))
        graph = build_graph(index, memories)
    if as_json:
        nodes = [node._asdict() for node in graph.nodes.values()]
        edges = [edge._asdict() for edge in graph.edges]
        echo_json({"nodes": nodes, "edges": edges, "refused": graph.rejected_edge_counts})
        return
    counts_by_title: dict[str, Counter[str]] = {
        "Nodes": Counter(node.kind for node in graph.nodes.values()),
        "Edges": Counter(edge.kind for edge in graph.edges),
        "Rejected": graph.rejected_edge_counts,
    }
    for title, counts in counts_by_title.items():
        click.echo(f"{title:<8} {', '.join(f'{count:,} {kind}' for kind, count in counts.items()) or 'none'}")
