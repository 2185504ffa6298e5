"""Search and memory as an MCP server on standard input and output."""

import contextlib
from collections.abc import Iterator
from importlib.metadata import version

from mcp.server import MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import ToolAnnotations
from msgspec.structs import replace

from trimtab.admin.search import SearchService
from trimtab.errors import TrimtabError
from trimtab.memory.records import DurableKind
from trimtab.projects import DEFAULT_OWNER
from trimtab.recall.answers import wrap_answer
from trimtab.recall.tool import SearchMode, parse_recall_request
from trimtab.settings import Rules, Settings
from trimtab.store.memory_files import export_memories, import_mcp_suggestions
from trimtab.store.memory_operations import create_mcp_suggestion, merge_memory
from trimtab.types import AccessScope, Grant, create_unknown_upstream, is_unknown_upstream
from trimtab.upstreams import DEFAULT_UPSTREAM, load_upstreams

PAGE_TOKENS = 4000
UNKNOWN_UPSTREAM_NOTICE = (
    "`trimtab mcp` was started without --upstream, so it reads only what hosted providers have been sent. "
    "The user can name this client's upstream with that flag."
)
SUGGESTION_NOTICE = (
    "A suggestion has no effect until the user accepts it, with `trimtab memory review` or in the dashboard."
)

READ_ONLY = ToolAnnotations(read_only_hint=True, open_world_hint=False)
ADDITIVE = ToolAnnotations(destructive_hint=False, open_world_hint=False)


def resolve_client_upstream(settings: Settings, name_or_url: str | None, project: str | None) -> str | None:
    """Return the upstream that the client is bound to, or None if `sharing` lets text go to any.

    The client's model is unknown, and with no `project` it reads all projects, so the strictest rule applies.
    The `upstream` setting is not a default, since it describes `trimtab serve`.
    """
    project_rules = [settings.projects.get(project, Rules())] if project else [Rules(), *settings.projects.values()]
    sharing_policies = {
        rules.sharing or model_rules.sharing or settings.sharing or "upstream"
        for rules in project_rules
        for model_rules in [Rules(), *settings.models.values()]
    }
    upstream_url = None
    if name_or_url:
        upstream_url = load_upstreams(replace(settings, upstream=name_or_url))[DEFAULT_UPSTREAM].api_url
    if "upstream" not in sharing_policies:
        return None
    return upstream_url or create_unknown_upstream()


def create_mcp_server(search: SearchService, project: str, upstream: str | None, searches_all: bool) -> MCPServer:
    """Create a server for the memories of `project`, for a client that is bound to `upstream`.

    Searches cover that project, or with `searches_all` the whole store. They never cover an end user's text.
    The tools' names, docstrings and results are sent to the client's model.
    """
    database = search.database
    project_scope = Grant(database.owner or DEFAULT_OWNER, project).scope
    project_access = AccessScope(project_scope, upstream, end_user="")
    search_access = project_access._replace(scope=None) if searches_all else project_access
    restriction_notice = UNKNOWN_UPSTREAM_NOTICE if is_unknown_upstream(upstream) else ""
    searched_text = "all stored conversations" if searches_all else f"the conversations of the project {project}"
    server = MCPServer("trimtab", version=version("trimtab"), log_level="WARNING")
    recall_description = (
        f"Search the full text of {searched_text}, including whatever was cut to fit a context window. "
        "query: words, /regex/, or a handle: h:1a2b3c4d, h:1a2b3c4d:20-60 (lines), h:1a2b3c4d:PATH, h:FIRST..h:LAST, "
        "m:ID (a memory, with its sources), t:ID (a topic). mode file: all that was read from or written to the path "
        "in query; touched: list the files; semantic: favour meaning over wording; topics: list what it was all about."
    )

    def answer_query(access_scope: AccessScope, query: str, mode: SearchMode, page: int) -> str:
        with _convert_errors():
            request = parse_recall_request([("query", query), ("mode", mode), ("page", str(page))])
            text = search.search_store(request, access_scope, PAGE_TOKENS).text
        return wrap_answer(text) if text else f"Nothing was found. {restriction_notice}".strip()

    @server.tool(description=recall_description, annotations=READ_ONLY, structured_output=False)
    def recall(query: str = "", mode: SearchMode = "search", page: int = 1) -> str:
        return answer_query(search_access, query, mode, page)

    @server.tool(annotations=ADDITIVE, structured_output=False)
    def memory_save(text: str, kind: DurableKind | None = None) -> str:
        """Suggest one sentence for every later conversation in this project. The user has to accept it."""
        with _convert_errors(), database.write_and_notify() as connection:
            memory = create_mcp_suggestion(project_scope, text, kind, upstream)
            merge_memory(connection, memory)
        return f"Suggested m:{memory.id}: {memory.text}\n{SUGGESTION_NOTICE}"

    @server.tool(annotations=READ_ONLY, structured_output=False)
    def memory_list(page: int = 1) -> str:
        """List this project's active memories, newest first."""
        return answer_query(project_access, "", "memory", page)

    @server.tool(annotations=READ_ONLY, structured_output=False)
    def memory_search(query: str, page: int = 1) -> str:
        """Find memories by their words."""
        return answer_query(search_access, query, "memory", page)

    @server.tool(annotations=READ_ONLY, structured_output=False)
    def memory_export() -> str:
        """This project's memories and their history, as JSON."""
        with _convert_errors():
            return database.query(lambda connection: export_memories(connection, project_access))

    @server.tool(annotations=ADDITIVE, structured_output=False)
    def memory_import(exported: str) -> str:
        """Suggest the memories in JSON that memory_export gave. The user has to accept them."""
        with _convert_errors(), database.write_and_notify() as connection:
            counts = import_mcp_suggestions(connection, project_scope, exported, upstream)
        return f"Suggested {counts.added_count}. Skipped {counts.skipped_count} known or retired.\n{SUGGESTION_NOTICE}"

    return server


@contextlib.contextmanager
def _convert_errors() -> Iterator[None]:
    """Raise a TrimtabError as a ToolError, whose message the client receives."""
    try:
        yield
    except TrimtabError as error:
        raise ToolError(str(error)) from error
