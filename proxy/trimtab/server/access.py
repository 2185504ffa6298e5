"""Authenticates calls. On loopback any local program may call, but no web page. Elsewhere a project key is required."""

import asyncio
import re
import time
from urllib.parse import urlsplit

from aiohttp import web
from cachetools import LRUCache, TTLCache

from trimtab.errors import CallError, StoreError
from trimtab.handles import KEY_PREFIX
from trimtab.runtime.headers import CREDENTIAL_HEADERS
from trimtab.store.access import KEY_USE_RESOLUTION_SECONDS, compute_key_id, find_grant, has_expired, record_key_uses
from trimtab.store.database import Database
from trimtab.store.writer import BatchedWrite, Writer
from trimtab.text.display import format_date
from trimtab.types import Grant
from trimtab.upstreams import is_loopback

RECHECK_SECONDS = 1  # how long a revoked key may keep working
CACHED_GRANT_COUNT = 50_000

_FORWARDING_HEADER = re.compile(
    r"via|(?:x-(?:original-)?)?forwarded(?:-.+)?|(?:.+-)?(?:real|client|connecting)-ip|x-envoy-external-address",
    re.IGNORECASE,
)


class AccessControl:
    def __init__(self, database: Database, writer: Writer, host: str) -> None:
        self._database = database
        self._writer = writer
        self._listens_on_loopback = is_loopback(host)
        self._grants: LRUCache[str, tuple[Grant, float]] = LRUCache(CACHED_GRANT_COUNT)  # with the time of the lookup
        self._lookups: dict[str, asyncio.Task[Grant | StoreError | None]] = {}  # by key id
        self._recently_used: TTLCache[str, None] = TTLCache(CACHED_GRANT_COUNT, KEY_USE_RESOLUTION_SECONDS)  # key ids

    async def authenticate_request(self, request: web.BaseRequest, path_key: str | None) -> Grant:
        is_local = self._listens_on_loopback and not is_forwarded(request)
        if is_local:
            _reject_web_pages(request)
        if key := path_key or request.headers.get("x-trimtab-key") or _find_key_in_credentials(request):
            return await self._authenticate_key(key)
        if is_local:
            return Grant()
        if self._listens_on_loopback:
            message = (
                "This call has a header that a reverse proxy adds, such as X-Forwarded-For, so it needs a project key. "
                "Create one with `trimtab url --project NAME`."
            )
        else:
            message = (
                "This Trimtab listens beyond loopback, so each call needs a project key. "
                "Use the base URL that it printed at its first start, or make one with `trimtab url`."
            )
        raise CallError(401, "trimtab_key_required", message)

    async def _authenticate_key(self, key: str) -> Grant:
        key_id = compute_key_id(key)
        grant = await self._get_grant(key, key_id)
        if grant.expires and has_expired(grant.expires):
            message = f"This project key of the owner `{grant.owner}` expired on {format_date(grant.expires)}."
            raise CallError(401, "trimtab_key_expired", message)
        if not grant.run and key_id not in self._recently_used:
            self._recently_used[key_id] = None
            self._writer.enqueue(BatchedWrite(record_key_uses, [key_id]))
        return grant

    async def _get_grant(self, key: str, key_id: str) -> Grant:
        cached_grant, lookup_time = self._grants.get(key_id, (None, 0.0))
        if cached_grant and time.monotonic() - lookup_time <= RECHECK_SECONDS:
            return cached_grant
        if key_id not in self._lookups:  # concurrent calls share one lookup
            self._lookups[key_id] = asyncio.create_task(self._look_up_key(key, key_id, cached_grant))
        match await asyncio.shield(self._lookups[key_id]):
            case Grant() as grant:
                return grant
            case StoreError():
                raise CallError(503, "trimtab_store", "Trimtab cannot reach its store to check this key.")
            case None:
                message = (
                    "This project key is unknown to Trimtab, or was revoked. "
                    "An admin or dashboard key makes no calls, and reads /metrics as a bearer token until it expires."
                )
                raise CallError(401, "trimtab_key_invalid", message)

    async def _look_up_key(self, key: str, key_id: str, cached_grant: Grant | None) -> Grant | StoreError | None:
        """While the store is unavailable, `cached_grant` stays valid."""
        try:
            grant = await self._database.run_with_timeout(lambda: find_grant(self._database, key))
        except StoreError as error:
            if cached_grant is None:
                return error
            grant = cached_grant
        finally:
            del self._lookups[key_id]
        if grant:
            self._grants[key_id] = grant, time.monotonic()
        else:
            self._grants.pop(key_id, None)
        return grant


def is_forwarded(request: web.BaseRequest) -> bool:
    """Return whether a reverse proxy relayed `request`, in which case the peer's address is not the caller's."""
    return any(map(_FORWARDING_HEADER.fullmatch, request.headers))


def get_hostname(url: str) -> str | None:
    try:
        return urlsplit(url).hostname
    except ValueError:
        return None


def _find_key_in_credentials(request: web.BaseRequest) -> str | None:
    values = (request.headers.get(name, "").rpartition(" ")[2] for name in CREDENTIAL_HEADERS)
    return next((value for value in values if value.startswith(KEY_PREFIX)), None)


def _reject_web_pages(request: web.BaseRequest) -> None:
    """A page on another site can reach loopback, directly or through DNS rebinding, but cannot hide both headers."""
    for name, url_prefix in (("Host", "//"), ("Origin", "")):
        value = request.headers.get(name)
        if value is not None and not is_loopback(get_hostname(url_prefix + value)):
            raise CallError(403, "trimtab_foreign_caller", f"On loopback, Trimtab refuses a foreign {name} header.")
