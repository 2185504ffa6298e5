"""The commands that search the archive and maintain its index: `recall`, `show`, `mcp`, `index` and `repeats`."""

import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import click

from trimtab.cli.options import (
    OWNER_STORE_FLAGS,
    SEARCH_MODEL_FLAGS,
    STORE_FLAGS,
    join_arguments,
    json_option,
    open_database,
    pass_settings,
    resolve_latest_call,
    resolve_project,
    resolve_scope,
)
from trimtab.cli.output import echo_json, echo_stored_text, format_table
from trimtab.errors import TrimtabError
from trimtab.handles import format_handle
from trimtab.projects import find_project_root, get_project_name
from trimtab.settings import Settings
from trimtab.text.display import format_timestamp

if TYPE_CHECKING:
    from trimtab.formats.items import Item

SEARCH_MODES = ("search", "file", "touched", "semantic", "memory", "topics")
DUPLICATE_TIERS = ("exact", "minhash", "cosine")


@click.command("recall", short_help="Search stored conversations.")
@click.argument("query", nargs=-1)
@click.option("--mode", type=click.Choice(SEARCH_MODES), default="search")
@click.option("--project", help="Search only this project.")
@click.option("--conversation", metavar="ID", help="Search only this conversation. `trimtab status` lists the ids.")
@click.option("--page", type=click.IntRange(1, 10_000), default=1, help="The page of results. Default: 1.")
@click.option("--tokens", type=click.IntRange(200, 100_000), default=1200, help="The size of a page. Default: 1200.")
@click.option("--send", is_flag=True, help="Insert the results into the next call of --conversation, or the latest.")
@pass_settings(*OWNER_STORE_FLAGS, *SEARCH_MODEL_FLAGS)
def search_conversations(
    settings: Settings,
    query: tuple[str, ...],
    mode: str,
    project: str | None,
    conversation: str | None,
    page: int,
    tokens: int,
    send: bool,
) -> None:
    """Search stored conversations for QUERY: words, a /regex/, a handle or a memory's id.

    The mode `file` prints everything that was read from or written to a path, `touched` lists the files, and
    `semantic` favours meaning over wording. The exit status is 1 if nothing is found.
    """
    from trimtab.admin.search import SearchService
    from trimtab.recall.tool import parse_recall_request
    from trimtab.types import AccessScope

    request = parse_recall_request([("query", join_arguments(query)), ("mode", mode), ("page", str(page))])
    with open_database(settings) as database:
        search = SearchService(settings, database)
        scope = resolve_scope(database, project) if project else None
        call = resolve_latest_call(database, project, conversation) if conversation or send else None
        if call is None:
            result = search.search_store(request, AccessScope(scope), tokens)
        elif send and scope:
            result = search.search_project_for_call(request, scope, call, tokens)
        else:
            result = search.search_conversation(request, call, tokens, is_for_next_call=send)

        if not result.text:
            click.echo(f"Nothing was found. {result.remark}".strip(), err=True)
            sys.exit(1)
        echo_stored_text(result.text)
        if call and send:
            from trimtab.admin.actions import ConversationControl

            ConversationControl(database, call).queue_text(result.text)
            click.echo(f"This will be inserted into the next call of conversation {call.conversation}.", err=True)


@click.command("show", short_help="Print the original message of a handle.")
@click.argument("handle")
@click.option("--json", "as_json", is_flag=True, help="Print each message exactly as it was sent, one per line.")
@pass_settings(*OWNER_STORE_FLAGS)
def show_messages(settings: Settings, handle: str, as_json: bool) -> None:
    """Print the original message of HANDLE, or all messages in a range FIRST..LAST."""
    from trimtab.formats.registry import FORMATS_BY_NAME
    from trimtab.store.archive import load_messages_by_handle

    with open_database(settings) as database, database.read() as connection:
        messages = load_messages_by_handle(connection, handle)
    for message in messages:
        if as_json:
            click.echo(message.raw)
            continue
        item = FORMATS_BY_NAME[message.api_format_name].parse_item(message.raw)
        heading = [f"--- {message.handle} {item.role}"] if len(messages) > 1 else []
        echo_stored_text("\n".join([*heading, *_format_item(item)]))


def _format_item(item: Item) -> Iterator[str]:
    from trimtab.recall.answers import describe_attachments

    if item.thinking:
        yield f"[thinking]\n{item.thinking}"
    for part in item.parts:
        if part.text:
            yield part.text
    if descriptions := describe_attachments(item):
        yield f"[attached: {descriptions}. --json prints the data.]"
    elif attachment_count := sum(len(part.attachment_tokens) for part in item.parts):
        yield f"[{attachment_count} attached: see --json]"
    for call in item.calls:
        yield f"[call {call.name}]"
        yield from (f"{key}: {value}" for key, value in call.arguments)


@click.command("mcp", short_help="Serve search and memory to an MCP client.")
@click.option("--project", help="Search this project.")
@click.option("--all", "searches_all", is_flag=True, help="Search every project, and the calls that had no key.")
@click.option(
    "--upstream", "client_upstream", metavar="NAME|URL", help="The upstream of the client's model. Default: unknown."
)
@pass_settings(*OWNER_STORE_FLAGS, *SEARCH_MODEL_FLAGS)
def serve_mcp(settings: Settings, project: str | None, searches_all: bool, client_upstream: str | None) -> None:
    """Serve search and memory to an MCP client, on standard input and output.

    By default it reads the project that `trimtab run` uses in this directory, and of that only the text that may be
    sent to the client's upstream. Without --upstream, that is the text that hosted providers have already received.
    """
    from trimtab.admin.mcp import create_mcp_server, resolve_client_upstream
    from trimtab.admin.search import SearchService

    if project and searches_all:
        raise click.UsageError("--project and --all cannot be used together.")
    project = project or get_project_name(find_project_root())
    with open_database(settings, create=True) as database:
        project = resolve_project(database, project)
        upstream = resolve_client_upstream(settings, client_upstream, None if searches_all else project)
        create_mcp_server(SearchService(settings, database), project, upstream, searches_all).run()


@click.command("index")
@click.option("--rebuild", is_flag=True, help="Recompute all vectors, as after replacing a model under the same name.")
@pass_settings(*STORE_FLAGS, *SEARCH_MODEL_FLAGS)
def update_index(settings: Settings, rebuild: bool) -> None:
    """Update the search index and the vectors now. A running proxy does the same in the background."""
    from trimtab.plugins.auxiliary_models import UsageRecorder
    from trimtab.plugins.semantic_search import SearchModels
    from trimtab.runtime.indexer import Indexer
    from trimtab.store.search_index import delete_vectors, get_index_progress

    with open_database(settings) as database:
        models = SearchModels(UsageRecorder(settings, database), is_serving=False)
        embedder_name = models.embedder.name if models.embedder else None
        with database.write() as connection:
            if rebuild:
                delete_vectors(connection)
            progress = get_index_progress(connection, embedder_name)
        pending_count = progress["waiting"]
        if embedder_name:
            pending_count += progress["messages"] - progress["embedded"]
        with click.progressbar(length=pending_count, label="Indexing", file=sys.stderr) as bar:
            for batch_size in Indexer(database, models).process_batches():
                bar.update(batch_size)
    if error := models.embedder_chain.last_error:
        raise TrimtabError(f"The embedder failed: {error}. Run this command again to resume.")
    vectors = f", with vectors from {embedder_name}" if embedder_name else ""
    click.echo(f"{progress['messages']:,} messages are indexed{vectors}.")


@click.command("repeats", short_help="Show the text that was omitted as a duplicate.")
@click.option("--last", type=click.IntRange(0, 10**6), default=20, help="How many of the latest to list. Default: 20.")
@json_option
@pass_settings(*OWNER_STORE_FLAGS)
def show_duplicates(settings: Settings, last: int, as_json: bool) -> None:
    """Show the duplicates that trims and searches omitted, and how many each detection tier found."""
    from trimtab.store.search_index import list_latest_duplicates, summarize_duplicates

    with open_database(settings) as database, database.read() as connection:
        tier_totals = [dict(row) for row in summarize_duplicates(connection)]
        duplicates = [_export_duplicate(row) for row in list_latest_duplicates(connection, last)]
    tier_totals.sort(key=lambda row: (row["use"], DUPLICATE_TIERS.index(row["tier"])))
    if as_json:
        echo_json({"tiers": tier_totals, "latest": duplicates})
    elif not tier_totals:
        click.echo("Nothing has been omitted as a duplicate.")
    else:
        click.echo(format_table([_format_tier_row(row) for row in tier_totals]))
        if duplicates:
            click.echo(f"\n{format_table([_format_duplicate_row(row) for row in duplicates])}")


def _export_duplicate(row: Any) -> dict[str, Any]:
    handles = {"handle": format_handle(row["link"]), "match": format_handle(row["match"])}
    return handles | {key: row[key] for key in ("time", "use", "tier", "score", "saved")}


def _format_tier_row(row: dict[str, Any]) -> dict[str, str]:
    return {
        "In": row["use"],
        "Tier": row["tier"],
        "Duplicates": f"{row['repeats']:,}",
        "Characters": f"{row['saved']:,}",
    }


def _format_duplicate_row(row: dict[str, Any]) -> dict[str, str]:
    return {
        "Time": format_timestamp(row["time"]),
        "In": row["use"],
        "Message": row["handle"],
        "Duplicate of": row["match"],
        "Tier": row["tier"],
        "Score": f"{row['score']:.2f}",
        "Characters": f"{row['saved']:,}",
    }
