"""The upstreams that calls may go to, and the known limits and capabilities of hosted providers.

Only the user's settings can add an upstream. A caller selects one by name, and can never supply a host.
"""

import contextlib
import ipaddress
import os
import re
import socket
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, NamedTuple
from urllib.parse import SplitResult, quote, urlsplit

from trimtab.errors import TrimtabError
from trimtab.settings import ENV_PREFIX, Settings

if TYPE_CHECKING:
    from yarl import URL

DEFAULT_UPSTREAM = "default"
RESERVED_NAMES = ("v1", "p", "api", "dashboard", "healthz", "readyz", "metrics", DEFAULT_UPSTREAM)
SMALL_WINDOW_TOKENS = 200_000
PURPOSE_HEADER = "x-trimtab-purpose"  # on each request that Trimtab makes for itself
VERTEX_GLOBAL_URL = "https://aiplatform.googleapis.com"

BUILTIN_UPSTREAMS = {
    "openai": "https://api.openai.com/v1",
    "anthropic": "https://api.anthropic.com/v1",
    "openrouter": "https://openrouter.ai/api/v1",
    "gemini": "https://generativelanguage.googleapis.com/v1beta/openai",
    "deepseek": "https://api.deepseek.com/v1",
    "groq": "https://api.groq.com/openai/v1",
    "mistral": "https://api.mistral.ai/v1",
    "ollama": "http://127.0.0.1:11434/v1",
    "llamacpp": "http://127.0.0.1:8080/v1",
    "vllm": "http://127.0.0.1:8000/v1",
    "lmstudio": "http://127.0.0.1:1234/v1",
}

_LOCAL_SERVER_URLS = {
    url.replace("127.0.0.1", host)
    for url in BUILTIN_UPSTREAMS.values()
    if url.startswith("http:")
    for host in ("127.0.0.1", "localhost")
}
_UPSTREAM_NAME = re.compile(r"[A-Za-z0-9][\w.-]*", re.ASCII)
_GEMINI_PATH = re.compile(r"/upload/v1|/v1(?:alpha|beta)\d*/|/v1/models/[^/?]+:[a-z]+[A-Z]")
_GEMINI_VERSION_SUFFIX = re.compile(r"/v1(?:alpha|beta)\d*(?:/openai)?$")
_VERSION_PREFIX = re.compile(r"(?:/v1){1,2}(?=[/?]|$)")  # clients disagree on whether a base URL includes /v1


class Provider(NamedTuple):
    """What is known about a hosted provider before the first call."""

    name: str | None = None  # as in the model catalogue
    max_body_bytes: int | None = None
    max_attachments: int | None = None
    max_attachments_to_200k: int | None = None  # for models whose window is at most `SMALL_WINDOW_TOKENS`
    rejects_usage_option: bool = False  # a request with `stream_options` fails
    breakpoint_models: str | None = None  # a regular expression for the models that cache only at breakpoints
    cache_control_models: str | None = None  # the same for those that cache nothing without `cache_control`
    tool_appending_models: str | None = None  # the same for those that can load a tool within the history
    cache_ttl_seconds: int | None = None  # when a cached prompt has probably expired, if the request set no TTL
    lists_models: bool = True  # whether to ask it for a model's window

    def get_attachment_limit(self, window: float) -> int | None:
        """Return the maximum number of attachments for a model with a context window of `window` tokens."""
        if window <= SMALL_WINDOW_TOKENS and self.max_attachments_to_200k:
            return self.max_attachments_to_200k
        return self.max_attachments

    def has_breakpoints(self, model: str) -> bool:
        """Return whether the cache of `model` matches only at breakpoints."""
        return bool(self.breakpoint_models and re.match(self.breakpoint_models, model))

    def appends_tools(self, model: str) -> bool:
        """Return whether `model` can load a deferred tool without invalidating its cache."""
        return bool(self.tool_appending_models and re.match(self.tool_appending_models, model))


_OPENAI_BREAKPOINT_MODELS = r"(?:openai/)?gpt-(?:5\.(?:[6-9]|\d\d)|[6-9])"  # GPT-5.6 and later
_OPENAI_TOOL_APPENDING_MODELS = r"gpt-(?:5\.(?:[4-9]|\d\d)|[6-9])(?!.*nano)"  # GPT-5.4 and later
_ANTHROPIC_TOOL_APPENDING_MODELS = r"claude-[a-z]+-(?:4-[5-9]|[5-9])"  # Claude 4.5 and later
_OPENROUTER_CACHE_CONTROL_MODELS = r"~?anthropic/|qwen/qwen[\d.]*-(?:max|plus|coder-plus|coder-flash)(?::|$)"
_OPENAI_MAX_CACHE_SECONDS = 86_400  # the default `prompt_cache_retention` is "24h"
_ANTHROPIC = Provider(
    "anthropic",
    max_body_bytes=32_000_000,
    max_attachments=600,
    max_attachments_to_200k=100,
    tool_appending_models=_ANTHROPIC_TOOL_APPENDING_MODELS,
)
_AZURE = Provider("azure", breakpoint_models=_OPENAI_BREAKPOINT_MODELS)

PROVIDERS = {  # by domain, which includes its subdomains
    "api.openai.com": Provider(
        "openai",
        max_attachments=1500,
        breakpoint_models=_OPENAI_BREAKPOINT_MODELS,
        tool_appending_models=_OPENAI_TOOL_APPENDING_MODELS,
        cache_ttl_seconds=_OPENAI_MAX_CACHE_SECONDS,
    ),
    "api.anthropic.com": _ANTHROPIC,
    "chatgpt.com": Provider("openai"),
    "openrouter.ai": Provider(
        "openrouter", breakpoint_models=_OPENAI_BREAKPOINT_MODELS, cache_control_models=_OPENROUTER_CACHE_CONTROL_MODELS
    ),
    "generativelanguage.googleapis.com": Provider("gemini"),
    "cloudcode-pa.googleapis.com": Provider("gemini", lists_models=False),
    "api.deepseek.com": Provider("deepseek"),
    "api.groq.com": Provider("groq", cache_ttl_seconds=7200),
    "api.mistral.ai": Provider("mistral", rejects_usage_option=True),
    "api.moonshot.ai": Provider("moonshot"),
    "api.x.ai": Provider("xai"),
    "openai.azure.com": _AZURE,
    "cognitiveservices.azure.com": _AZURE,
    "services.ai.azure.com": _AZURE,
}
_REGIONAL_PROVIDERS = {  # by a pattern for the whole host name
    r"(?:[\w-]+\.)?bedrock-runtime(?:-fips)?\.[\w-]+\.(?:(?:vpce\.)?amazonaws\.com|api\.aws)": Provider(
        "bedrock", max_body_bytes=25_000_000, lists_models=False
    ),
    r"(?:[\w-]+-)?aiplatform(?:\.\w+\.rep)?\.googleapis\.com": Provider("vertex", lists_models=False),
}


@dataclass(frozen=True)
class Upstream:
    name: str
    root_url: str  # the base for paths outside /v1
    api_url: str  # the URL that replaces /v1
    provider: Provider

    @property
    def is_local_server(self) -> bool:
        """Whether it is a built-in local server. Those accept any model name, so the name implies no price."""
        return self.api_url in _LOCAL_SERVER_URLS

    @cached_property
    def is_on_loopback(self) -> bool:
        """Whether the host is any spelling of this machine's loopback interface, such as 0.0.0.0 or 127.1."""
        host = (urlsplit(self.root_url).hostname or "").removesuffix(".")
        with contextlib.suppress(OSError, ValueError):
            host = socket.inet_ntoa(socket.inet_aton(host))
        return is_loopback(get_connect_address(host)) or host.endswith(".localhost")

    @cached_property
    def is_on_local_network(self) -> bool:
        """Whether the host is this machine, a private address, or a name that only a local resolver knows."""
        host = urlsplit(self.root_url).hostname or ""
        try:
            return not ipaddress.ip_address(host).is_global
        except ValueError:
            return self.is_on_loopback or "." not in host or host.endswith((".local", ".lan", ".internal"))

    def requires_cache_control(self, model: str) -> bool:
        """Return whether this is a gateway that caches a prompt for `model` only up to a `cache_control` breakpoint."""
        if self.provider.name is None:  # such as LiteLLM
            return "claude" in model and not self.is_local_server
        return bool(self.provider.cache_control_models and re.match(self.provider.cache_control_models, model))

    def build_url(self, path: str) -> str:
        """Return the upstream URL for a client's `path`, which may start with /v1 once or twice."""
        if _GEMINI_PATH.match(path) and (suffix := _GEMINI_VERSION_SUFFIX.search(self.root_url)):
            return self.root_url[: suffix.start()] + path  # a path of Gemini's own API states its version
        version = _VERSION_PREFIX.match(path)
        return self.api_url + path[version.end() :] if version else self.root_url + path


def parse_upstream(name: str, url: str) -> Upstream:
    """Return the upstream `name` at `url`. If the path of `url` has no version, such as /v1beta, /v1 is appended."""
    parts = parse_http_url(url, f"Upstream `{name}`")
    if parts.query or parts.fragment or "@" in parts.netloc:
        raise TrimtabError(f"The URL of upstream `{name}` must hold no query or password: clients send their own.")
    path = quote(parts.path.rstrip("/").removesuffix("/chat/completions"), safe="/%:@")
    base_url = f"{parts.scheme}://{parts.netloc}{path}"
    api_url = base_url if re.search(r"/v\d", path) else f"{base_url}/v1"
    return Upstream(name, base_url.removesuffix("/v1"), api_url, _find_provider(parts.hostname or "", path))


@lru_cache(maxsize=64)
def create_exact_upstream(api_url: str) -> Upstream:
    """Return an upstream that maps /v1 to exactly `api_url`, the base URL that an agent or an SDK already had."""
    upstream = parse_upstream(urlsplit(api_url).hostname or api_url, api_url)
    return upstream if api_url.rstrip("/").endswith("/v1") else replace(upstream, api_url=upstream.root_url)


def load_upstreams(settings: Settings) -> dict[str, Upstream]:
    """Return the built-in and the configured upstreams by name. `settings.upstream` is `DEFAULT_UPSTREAM`."""
    for name in settings.upstreams:
        if name in RESERVED_NAMES or not _UPSTREAM_NAME.fullmatch(name):
            reserved_names = ", ".join(RESERVED_NAMES)
            raise TrimtabError(f"`{name}` cannot name an upstream. Use letters and digits, and not {reserved_names}.")
    urls = BUILTIN_UPSTREAMS | settings.upstreams
    if settings.upstream:
        urls[DEFAULT_UPSTREAM] = _resolve_url(settings.upstream, urls)
    return {name: parse_upstream(name, url) for name, url in urls.items()}


def find_disabled_upstreams(settings: Settings, upstreams: Mapping[str, Upstream]) -> set[Upstream]:
    """Return the built-in loopback upstreams that `settings` does not name. Remote callers cannot reach them."""
    enabled_names = {DEFAULT_UPSTREAM, *settings.upstreams, *(settings.credential_upstreams or ())}
    enabled_urls = {upstream.api_url for name, upstream in upstreams.items() if name in enabled_names}
    return {
        upstream for upstream in upstreams.values() if upstream.is_on_loopback and upstream.api_url not in enabled_urls
    }


def describe_disabled_upstream(upstream: Upstream) -> str:
    return (
        f"The upstream `{upstream.name}` is on the server's loopback interface and is disabled for remote callers. "
        f"To enable it, start Trimtab with `--upstream {upstream.name}`, "
        f'or add `{upstream.name} = "{upstream.api_url}"` under `[upstreams]` in its config file.'
    )


def get_key_variable(upstream_name: str) -> str:
    """Return the name of the environment variable that holds the server's own API key for an upstream."""
    return f"{ENV_PREFIX}KEY_{re.sub('[.-]', '_', upstream_name.upper())}"


def get_upstream_key(upstream_name: str) -> str:
    """Return the server's own API key for an upstream, or an empty string."""
    return os.environ.get(get_key_variable(upstream_name), "").strip()


def _resolve_url(name_or_url: str, urls: Mapping[str, str]) -> str:
    url = urls.get(name_or_url) or urls.get(name_or_url.strip().lower(), name_or_url)
    if url == name_or_url and "://" not in url:
        names = ", ".join(urls)
        raise TrimtabError(f"`upstream` needs a URL that starts with http:// or https://, or one of: {names}.")
    return url


def _find_provider(hostname: str, path: str) -> Provider:
    for domain, provider in PROVIDERS.items():
        if hostname == domain or hostname.endswith(f".{domain}"):
            is_claude_on_azure = provider is _AZURE and f"{path}/".startswith("/anthropic/")
            return _ANTHROPIC if is_claude_on_azure else provider
    matches = (provider for pattern, provider in _REGIONAL_PROVIDERS.items() if re.fullmatch(pattern, hostname))
    return next(matches, Provider())


# URLs and addresses


def build_vertex_url(location: str) -> str:
    """Return the root URL of Vertex for `location`, which must be valid in a host name."""
    if location in ("us", "eu"):
        return f"https://aiplatform.{location}.rep.googleapis.com"
    return VERTEX_GLOBAL_URL if location == "global" else f"https://{location}-aiplatform.googleapis.com"


def parse_price_list_url(url: str) -> str:
    """Validate and normalize the setting `price_list`."""
    return parse_http_url(url, "`price_list`").geturl()


def parse_http_url(url: str, description: str) -> SplitResult:
    """Split `url`. If it is not an HTTP URL, raise a `TrimtabError` whose message starts with `description`."""
    with contextlib.suppress(ValueError):
        parts = urlsplit(url.strip())
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return parts
    raise TrimtabError(f"{description} needs a URL that starts with http:// or https://.")


@lru_cache(maxsize=64)
def find_http_proxy(root_url: str) -> URL | None:
    """Return the proxy for `root_url` that HTTP_PROXY, HTTPS_PROXY and NO_PROXY configure, or None.

    aiohttp's `trust_env` is not used, because it would also add credentials from .netrc.
    """
    import urllib.request  # these are slow to import

    from yarl import URL

    url = URL(root_url)
    if is_loopback(url.host) or urllib.request.proxy_bypass(url.authority):
        return None
    proxy_url = urllib.request.getproxies().get(url.scheme)
    if not proxy_url:
        return None
    return URL(proxy_url if "://" in proxy_url else f"http://{proxy_url}")


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


def get_connect_address(host: str) -> str:
    """Return the address at which a local client reaches a server that is bound to `host`."""
    return {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)


def build_proxy_url(host: str, port: int, key: str | None = None) -> str:
    """Return the base URL of a Trimtab server that is bound to `host` and `port`, with the project `key` if given."""
    address = get_connect_address(host)
    if ":" in address:
        address = f"[{address}]"
    key_path = f"/p/{key}" if key else ""
    return f"http://{address}:{port}{key_path}"
