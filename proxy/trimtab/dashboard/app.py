"""The dashboard's HTTP routes. Each page is HTML under `/dashboard`, and the same data is JSON under `/api`."""

import asyncio
import contextlib
import itertools
import json
import logging
import os
from collections.abc import AsyncIterator, Callable
from functools import partial
from importlib.resources import files
from typing import Any, NamedTuple

from aiohttp import web
from aiohttp.typedefs import Handler

from trimtab.admin.bundle import create_bundle
from trimtab.dashboard.actions import ACTIONS
from trimtab.dashboard.audit import audit_page
from trimtab.dashboard.context import DashboardContext, PageData, Parameters
from trimtab.dashboard.rendering import render_page
from trimtab.dashboard.views import admin, calls, conversations, memory, statistics, team
from trimtab.errors import NotFoundError, StoreError, TrimtabError
from trimtab.server import sessions
from trimtab.server.admin_access import SECURITY_HEADERS, AdminAccessControl, is_static_asset
from trimtab.signals.record import export_record
from trimtab.store.access import Viewer
from trimtab.store.audit import record_read
from trimtab.store.statistics import list_new_calls


class Page(NamedTuple):
    template_name: str
    load_data: Callable[[DashboardContext, Parameters], PageData]


PAGES = {
    "": Page("overview", statistics.load_overview),
    "/conversations": Page("conversations", conversations.load_conversation_list),
    "/conversations/{id}": Page("conversation", conversations.load_conversation),
    "/conversations/{id}/tree": Page("tree", conversations.load_summary_tree),
    "/calls/{id}": Page("call", calls.load_call_details),
    "/messages/{id}": Page("message", calls.load_message),
    "/cost": Page("cost", statistics.load_cost),
    "/health": Page("health", statistics.load_health),
    "/performance": Page("performance", statistics.load_performance),
    "/memory": Page("memory", memory.load_memories),
    "/topics": Page("topics", memory.load_topics),
    "/graph": Page("graph", memory.load_graph),
    "/team": Page("team", team.load_team),
    "/settings": Page("settings", admin.load_settings),
    "/maintenance": Page("maintenance", admin.load_maintenance),
}
# The last path segments of the pages and actions that an owner may not use.
ADMIN_ONLY_NAMES = ("settings", "maintenance", "bundle", "check", "backup", "erase_text")

POLL_INTERVAL_SECONDS = 0.5
POLLS_PER_KEEPALIVE = 30
MAX_FORM_BYTES = 1 << 20
MAX_HEADER_BYTES = 65_536

_CONTEXT_KEY = web.RequestKey("context", DashboardContext)  # restricted to the viewer's data
_VIEWER_KEY = web.RequestKey("viewer", Viewer)

log = logging.getLogger("trimtab")


@contextlib.asynccontextmanager
async def serve_dashboard(context: DashboardContext, host: str, port: int) -> AsyncIterator[int]:
    """Serve the dashboard and yield its port. On exit, close `context`."""
    runner = web.AppRunner(
        _create_app(context),
        access_log=None,
        handler_cancellation=True,
        shutdown_timeout=0.1,
        max_field_size=MAX_HEADER_BYTES,
    )
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, host, port).start()
        except OSError as error:
            raise TrimtabError(f"Cannot listen on {host} port {port}: {os.strerror(error.errno or 0)}.") from error
        yield runner.addresses[0][1]
    finally:
        await runner.cleanup()
        context.close()


def _create_app(context: DashboardContext) -> web.Application:
    access_control = AdminAccessControl(context.database, context.settings.host)
    middleware = web.middleware(partial(_authorize_request, access_control, context))
    app = web.Application(middlewares=[middleware], client_max_size=MAX_FORM_BYTES)
    app.router.add_static("/dashboard/static", str(files(__package__) / "static"))
    for session in ("", "/~{session:[0-9a-f]+}"):
        for path, page in PAGES.items():
            app.router.add_get(f"/dashboard{session}{path}", partial(_handle_page, page))
            app.router.add_get(f"/api{session}{path or '/overview'}", partial(_handle_page, page))
        app.router.add_get(f"/dashboard{session}/", partial(_handle_page, PAGES[""]))
        app.router.add_get(f"/api{session}/events", partial(_stream_events, access_control))
        app.router.add_get(f"/api{session}/bundle", _handle_bundle)
        app.router.add_post(f"/api{session}/actions/{{action}}", _handle_action)
    app.on_response_prepare.append(_add_security_headers)
    return app


async def _authorize_request(
    access_control: AdminAccessControl, context: DashboardContext, request: web.Request, handler: Handler
) -> web.StreamResponse:
    """Run `handler` if the viewer may use it, and convert any error to a response."""
    if is_static_asset(request):
        return await handler(request)
    viewer = await access_control.authenticate_request(request)
    if isinstance(viewer, web.Response):
        return viewer
    request[_VIEWER_KEY] = viewer
    request[_CONTEXT_KEY] = context.restrict_to_owner(viewer.owner)
    try:
        if viewer.owner and request.path.rpartition("/")[2] in ADMIN_ONLY_NAMES:
            raise web.HTTPForbidden(reason="Only the admin may do that")
        return await handler(request)
    except web.HTTPException as error:
        return _create_error_response(request, error.status, f"{error.reason}.")
    except NotFoundError as error:
        return _create_error_response(request, 404, str(error))
    except StoreError as error:
        return _create_error_response(request, 503, str(error))
    except TrimtabError as error:
        return _create_error_response(request, 400, str(error))
    except Exception:
        log.exception("The dashboard had an internal error. Please report this.")
        return _create_error_response(request, 500, "Trimtab had an internal error. The log has the traceback.")


async def _add_security_headers(_request: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(SECURITY_HEADERS)


def _create_error_response(request: web.Request, status: int, message: str) -> web.Response:
    return _create_response(request, "error", {"error": message}, status)


def _create_response(request: web.Request, template_name: str, data: PageData, status: int = 200) -> web.Response:
    if request.path.startswith("/api"):
        return web.json_response(data, status=status)
    url = sessions.replace_session_id(request.rel_url, None)
    html = render_page(template_name, data, url, is_admin=not request[_CONTEXT_KEY].database.owner)
    # In a browser a script adds the session id, so that a copied link never contains it.
    session_id = sessions.get_session_id(request.rel_url)
    if session_id and not sessions.accepts_html(request):
        html = sessions.add_session_to_links(html, session_id)
    return web.Response(status=status, body=html.encode(errors="replace"), content_type="text/html", charset="utf-8")


async def _handle_page(page: Page, request: web.Request) -> web.Response:
    def build_response() -> web.Response:
        data = page.load_data(request[_CONTEXT_KEY], Parameters({**request.query, **request.match_info}))
        path = sessions.replace_session_id(request.rel_url, None).path
        audit_page(request[_CONTEXT_KEY], request[_VIEWER_KEY], path, page.template_name, data)
        return _create_response(request, page.template_name, data)

    return await asyncio.to_thread(build_response)


async def _handle_action(request: web.Request) -> web.Response:
    action = ACTIONS.get(request.match_info["action"])
    if not action:
        raise NotFoundError(f"There is no such action. Use one of: {', '.join(ACTIONS)}.")
    try:
        fields: Any = await (request.json() if request.content_type == "application/json" else request.post())
        # JSON can contain lone surrogates, which the store cannot.
        form = {
            name: str(value).encode(errors="replace").decode() for name, value in fields.items() if value is not None
        }
    except (ValueError, AttributeError, RecursionError) as error:
        raise TrimtabError("The body must be a form or a JSON object.") from error
    if request.match_info["action"] == "backup":
        with contextlib.suppress(StoreError):  # a store that rejects writes must still be able to produce one
            database, reader = request[_CONTEXT_KEY].database, request[_VIEWER_KEY].name
            await asyncio.to_thread(record_read, database, reader, "/api/actions/backup", None)
    message = await asyncio.to_thread(action, request[_CONTEXT_KEY], Parameters(form))
    return web.json_response({"message": message})


async def _handle_bundle(request: web.Request) -> web.Response:
    context = request[_CONTEXT_KEY]
    body = await asyncio.to_thread(lambda: create_bundle(context.settings_source.load(), context.database))
    headers = {"Content-Disposition": 'attachment; filename="trimtab-bundle.zip"'}
    return web.Response(body=body, content_type="application/zip", headers=headers)


async def _stream_events(access_control: AdminAccessControl, request: web.Request) -> web.StreamResponse:
    """Send a `call` event with the record of each new call, and a `change` event when anything else changes."""
    context = request[_CONTEXT_KEY]
    last_id, _ = await asyncio.to_thread(context.database.query, partial(list_new_calls, last_id=None))
    last_version = context.get_change_version()
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(request)
    with contextlib.suppress(ConnectionError):
        await response.write(b"retry: 2000\n\n")
        for poll_number in itertools.count(1):
            await asyncio.sleep(POLL_INTERVAL_SECONDS)
            events = []
            if poll_number % POLLS_PER_KEEPALIVE == 0:
                is_revoked = isinstance(await access_control.authenticate_request(request), web.Response)
                if is_revoked:
                    break
                events.append(": keepalive")
            with contextlib.suppress(StoreError):
                last_id, records = await asyncio.to_thread(
                    context.database.query, partial(list_new_calls, last_id=last_id)
                )
                events += [f"event: call\ndata: {json.dumps(export_record(record))}" for record in records]
            version = context.get_change_version()
            if version != last_version:
                last_version = version
                events.append("event: change\ndata: {}")
            if events:
                await response.write("".join(f"{event}\n\n" for event in events).encode())
    return response
