"""Browser sessions for the dashboard.

A browser sends a cookie to every port of a host, but only under the cookie's Path. The session cookie's Path therefore
contains an unguessable session id, as in `/dashboard/~ID`, which a server on another port cannot request. The pages
keep that id in localStorage, which is scoped to the port, and `static/resume.js` adds it to a URL that lacks it.
"""

import hmac
import re

from aiohttp import web
from yarl import URL

DASHBOARD_PATHS = ("/dashboard", "/api")
SESSION_COOKIE = "trimtab-session"
MARKER_COOKIE = "trimtab-signed-in"  # grants nothing: it only selects RESUME_PAGE instead of a 401
COOKIE_SECONDS = 30 * 86_400
RESUME_PAGE = """\
<!doctype html>
<html lang="en">
<meta name="color-scheme" content="light dark">
<title>Trimtab</title>
<script src="/dashboard/static/resume.js"></script>
<p>This needs the admin token. Run <code>trimtab dashboard</code> to sign in.</p>
<p>On a team's server, open <code>/dashboard?token=KEY</code>.</p>
</html>
"""

_ROOT = f"(?:{'|'.join(DASHBOARD_PATHS)})"
_SESSION_PATH = re.compile(rf"^({_ROOT})(?:/~([0-9a-f]+))?(?=/|$)")
_LINK = re.compile(rf'\b(?:href|action)="{_ROOT}(?!/static/)(?=[/?#"])')


def derive_secret(credential: str, purpose: str, host: str) -> str:
    """Return a value that depends only on the arguments, so that every replica derives the same one."""
    return hmac.new(credential.encode(), f"{purpose} {host}".encode(errors="replace"), "sha256").hexdigest()


def get_session_id(url: URL) -> str | None:
    match = _SESSION_PATH.match(url.raw_path)
    return match[2] if match else None


def replace_session_id(url: URL, session_id: str | None) -> URL:
    path = _SESSION_PATH.sub(rf"\1/~{session_id}" if session_id else r"\1", url.raw_path)
    return url.with_path(path, encoded=True, keep_query=True)


def add_session_to_links(html: str, session_id: str) -> str:
    return _LINK.sub(rf"\g<0>/~{session_id}", html)


def accepts_html(request: web.BaseRequest) -> bool:
    return "text/html" in request.headers.get("Accept", "")


def can_resume_session(request: web.BaseRequest) -> bool:
    """Return whether this is a signed-in browser's navigation to a URL without a session id."""
    is_navigation = request.method == "GET" and accepts_html(request)
    return is_navigation and MARKER_COOKIE in request.cookies and not get_session_id(request.rel_url)


def start_session(request: web.BaseRequest, cookie_value: str) -> web.Response:
    session_id = derive_secret(cookie_value, "path", request.headers.get("Host", ""))[:32]
    location = replace_session_id(request.rel_url.without_query_params("token"), session_id)
    response = web.Response(status=303, headers={"Location": str(location)})
    attributes = f"Max-Age={COOKIE_SECONDS}; HttpOnly; SameSite=Lax"
    if request.headers.get("X-Forwarded-Proto") == "https":
        attributes += "; Secure"
    for path in DASHBOARD_PATHS:
        response.headers.add("Set-Cookie", f"{SESSION_COOKIE}={cookie_value}; Path={path}/~{session_id}; {attributes}")
        response.headers.add("Set-Cookie", f"{MARKER_COOKIE}=1; Path={path}; {attributes}")
    return response


def expire_legacy_cookies(request: web.BaseRequest, response: web.Response) -> None:
    """Delete the `trimtab-PORT` cookies of version 0.1.0, which a browser sends to every port."""
    for name in request.cookies:
        if re.fullmatch(r"trimtab-\d*", name):
            for path in DASHBOARD_PATHS:
                response.headers.add("Set-Cookie", f"{name}=; Path={path}; Max-Age=0")
