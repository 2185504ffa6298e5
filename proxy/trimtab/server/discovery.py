"""What a team's server tells `trimtab run --server`, so that it can configure an agent."""

import hashlib
import re
from collections.abc import Mapping

import msgspec

from trimtab.settings import Mode, Settings
from trimtab.types import AccessScope, Grant
from trimtab.upstreams import Upstream, find_disabled_upstreams

DISCOVERY_PATH = "/.well-known/trimtab"
MEMORIES_PATH = f"{DISCOVERY_PATH}/memories"

_VERSION_SUFFIX = re.compile(r"(?:/v1\w*(?:/openai)?)*/?$")


class UpstreamDescription(msgspec.Struct):
    url_hash: str  # the URL itself may name an internal host or an account
    has_server_key: bool


class ServerDescription(msgspec.Struct):
    """Clients of other versions read this, so a new field needs a default."""

    upstreams: dict[str, UpstreamDescription]  # by name, only those that the caller's key can reach
    mode: Mode | None
    summarizes_with_caller_key: bool
    subscription_summaries: bool


def describe_server(settings: Settings, upstreams: Mapping[str, Upstream], grant: Grant) -> ServerDescription:
    enabled_upstreams = set(upstreams.values()) - find_disabled_upstreams(settings, upstreams)
    usable_urls = {upstream.api_url for upstream in enabled_upstreams}
    if grant.upstream:
        usable_urls &= {upstream.api_url for name, upstream in upstreams.items() if name == grant.upstream}
    may_use_server_key = grant.project is not None and not grant.is_first_start_key
    server_key_urls = {upstreams[name].api_url for name in settings.credential_upstreams or () if may_use_server_key}
    return ServerDescription(
        upstreams={
            name: UpstreamDescription(hash_api_url(upstream.api_url), upstream.api_url in server_key_urls)
            for name, upstream in upstreams.items()
            if upstream.api_url in usable_urls
        },
        mode=settings.resolve_rules("", grant.scope, None).mode,
        summarizes_with_caller_key=settings.summary_source == "auto",
        subscription_summaries=bool(settings.subscription_summaries),
    )


def get_member_scope(upstreams: Mapping[str, Upstream], grant: Grant) -> AccessScope:
    """Return the memories that the holder of `grant` could have a model repeat. No end user's are among them."""
    upstream = upstreams.get(grant.upstream or "")
    return AccessScope(grant.scope, grant.url or (upstream.api_url if upstream else grant.upstream), end_user="")


def hash_api_url(api_url: str) -> str:
    """Return a hash that is equal for the spellings of a base URL with and without its version."""
    return hashlib.sha256(_VERSION_SUFFIX.sub("", api_url).encode()).hexdigest()
