"""Authenticates dashboard requests: they need the admin token or a dashboard key, and may not be cross-origin."""

import contextlib
import hmac
import os
import re
import secrets
from functools import partial
from pathlib import Path

from aiohttp import web
from cachetools import TTLCache

from trimtab.errors import StoreError, TrimtabError
from trimtab.handles import KEY_PREFIX
from trimtab.server import sessions
from trimtab.server.access import CACHED_GRANT_COUNT, get_hostname
from trimtab.store.access import KEY_USE_RESOLUTION_SECONDS, Viewer, compute_key_id, find_viewer, record_key_uses
from trimtab.store.database import Database
from trimtab.upstreams import is_loopback

SECURITY_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cache-Control": "no-store",
}

_TOKEN_SUFFIX = ".admin"
_TICKET_SUFFIX = ".ticket"
_ADMIN = Viewer(None, "the admin token")


def is_static_asset(request: web.BaseRequest) -> bool:
    """Scripts, styles and icons contain no data, and need no session."""
    return bool(re.fullmatch(r"/dashboard/static/[\w-]+\.\w+", request.rel_url.raw_path))


def get_admin_token(store_path: Path) -> str:
    """Return the token, and create it on first use. Deleting its file ends all sessions."""
    path = store_path.with_suffix(_TOKEN_SUFFIX)
    try:
        with contextlib.suppress(FileExistsError), open(path, "x", opener=_open_private_file) as file:
            file.write(secrets.token_urlsafe(32))
        return path.read_text().strip()
    except OSError as error:
        raise TrimtabError(f"Cannot use the admin token at {path}: {error.strerror}") from error


def create_ticket(store_path: Path) -> str:
    """Return a single-use token, because a URL that is passed to a browser is visible in the process list."""
    get_admin_token(store_path)
    ticket = secrets.token_urlsafe(32)
    with open(store_path.with_suffix(_TICKET_SUFFIX), "w", opener=_open_private_file) as file:
        file.write(ticket)
    return ticket


class AdminAccessControl:
    def __init__(self, database: Database, host: str) -> None:
        self._database = database
        self._listens_on_loopback = is_loopback(host)
        self._recently_used: TTLCache[str, None] = TTLCache(CACHED_GRANT_COUNT, KEY_USE_RESOLUTION_SECONDS)  # key ids

    async def authenticate_request(self, request: web.BaseRequest) -> Viewer | web.Response:
        """Return the viewer, or else the response to send: an error, or the redirect that signs a browser in."""
        try:
            result = await self._identify_viewer(request)
        except StoreError:
            result = _create_error_response(request, 503, "Trimtab cannot reach its store to check this key.")
        if isinstance(result, web.Response):
            result.headers.update(SECURITY_HEADERS)
            sessions.expire_legacy_cookies(request, result)
        return result

    async def authenticate_bearer(self, request: web.BaseRequest) -> Viewer | None:
        """Raise `StoreError` if the token is a key that cannot be looked up."""
        token = request.headers.get("Authorization", "").removeprefix("Bearer ")
        if token and _matches_secret(token, self._read_secret(_TOKEN_SUFFIX)):
            return _ADMIN
        return await self._find_key_viewer(token)

    async def _identify_viewer(self, request: web.BaseRequest) -> Viewer | web.Response:
        host, origin = request.headers.get("Host", ""), request.headers.get("Origin")
        if self._listens_on_loopback and not is_loopback(get_hostname(f"//{host}")):
            return _create_error_response(request, 403, "On loopback, Trimtab refuses a foreign Host header.")
        if origin is not None and origin.partition("://")[2] != host:
            return _create_error_response(request, 403, "Only the dashboard's own pages may call it.")

        admin_token = self._read_secret(_TOKEN_SUFFIX)
        admin_cookie = sessions.derive_secret(admin_token, "session", host) if admin_token else ""
        query_token = request.query.get("token") if request.method == "GET" else None
        if query_token:
            if admin_cookie and (self._redeem_ticket(query_token) or _matches_secret(query_token, admin_token)):
                return sessions.start_session(request, admin_cookie)
            if await self._find_key_viewer(query_token):
                return sessions.start_session(request, query_token)
        if viewer := await self.authenticate_bearer(request):
            return viewer

        cookie = request.cookies.get(sessions.SESSION_COOKIE, "")
        viewer = _ADMIN if _matches_secret(cookie, admin_cookie) else await self._find_key_viewer(cookie)
        if viewer is None:
            if not query_token and sessions.can_resume_session(request):
                return web.Response(text=sessions.RESUME_PAGE, content_type="text/html")
            message = (
                "This needs the admin token. Run `trimtab dashboard` to sign in. On a team's server, open "
                "/dashboard?token=KEY with an admin or dashboard key that has not expired or been revoked."
            )
            return _create_error_response(request, 401, message)
        if request.method not in ("GET", "HEAD") and origin is None:
            message = "A change needs an Origin header, or the admin token as a bearer token."
            return _create_error_response(request, 403, message)
        return viewer

    async def _find_key_viewer(self, key: str) -> Viewer | None:
        viewer = await self._database.fetch(partial(find_viewer, key=key)) if key.startswith(KEY_PREFIX) else None
        if viewer and (key_id := compute_key_id(key)) not in self._recently_used:
            self._recently_used[key_id] = None
            with contextlib.suppress(StoreError):
                await self._database.run_with_timeout(partial(self._record_key_use, key_id))
        return viewer

    def _record_key_use(self, key_id: str) -> None:
        with self._database.write() as connection:
            record_key_uses(connection, [key_id])

    def _redeem_ticket(self, token: str) -> bool:
        is_valid = _matches_secret(token, self._read_secret(_TICKET_SUFFIX))
        if is_valid:
            self._database.path.with_suffix(_TICKET_SUFFIX).unlink(missing_ok=True)
        return is_valid

    def _read_secret(self, suffix: str) -> str:
        try:
            return self._database.path.with_suffix(suffix).read_text().strip()
        except OSError:
            return ""


def _open_private_file(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def _matches_secret(candidate: str, secret: str) -> bool:
    return bool(secret) and hmac.compare_digest(candidate.encode(errors="replace"), secret.encode())


def _create_error_response(request: web.BaseRequest, status: int, message: str) -> web.Response:
    if request.path.startswith("/api"):
        return web.json_response({"error": message}, status=status)
    return web.Response(status=status, text=message)
