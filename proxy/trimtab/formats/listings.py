"""The endpoints at which servers publish the context window that a model actually runs with, and the model's size."""

import re
from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from typing import Any, NamedTuple
from urllib.parse import quote, urlencode

from trimtab.formats.jsonbytes import as_count, as_list, as_text, get_path, parse_json

# Requests a path of the upstream, with POST if it is given a body. Returns the parsed response, or None on failure.
FetchJson = Callable[[str, dict[str, Any] | None], Awaitable[Any]]

MAX_PAGE_COUNT = 10
PAGE_SIZE = 1000  # Anthropic's maximum; its default is 20

_WINDOW_PATHS = (  # in an entry of the model list
    ("max_model_len",),  # vLLM, SGLang
    ("meta", "n_ctx"),  # llama.cpp
    ("context_length",),  # OpenRouter
    ("top_provider", "context_length"),
    ("max_context_length",),  # Mistral
    ("context_window",),  # Groq
    ("max_input_tokens",),  # Anthropic
)
_PARAMETER_SIZE = re.compile(r"(\d{1,4}(?:\.\d+)?) ?([MBT])\b", re.IGNORECASE)  # such as "134.52M" or "30B-A3B"
_SIZE_MULTIPLIERS = {"M": 1e6, "B": 1e9, "T": 1e12}


class ModelListing(NamedTuple):
    """What a server publishes about a model."""

    window: int | None = None
    # It has one slot, slots that share one KV cache, or a separate prompt cache in each. A second request for a
    # conversation would then delay the first, overflow the cache, or have to process the whole prompt again.
    is_sequential: bool = False
    parameter_count: int | None = None
    is_from_ollama: bool = False


class LoadOptions(NamedTuple):
    """How a request makes Ollama load its model."""

    window: int | None = None  # the server lowers it to the model's maximum
    fields: bytes = b"{}"  # a JSON object; a request with other values would reload the model


DEFAULT_LOAD_OPTIONS = LoadOptions()


async def fetch_window(fetch: FetchJson, model: str, is_hosted: bool) -> int | None:
    return (await fetch_listing(fetch, model, is_hosted)).window


async def fetch_listing(
    fetch: FetchJson,
    model: str,
    is_hosted: bool,
    load_options: LoadOptions = DEFAULT_LOAD_OPTIONS,
    previous: ModelListing | None = None,
) -> ModelListing:
    """Return the listing of `model`, from the first endpoint that states its context window.

    If `is_hosted` is set, the upstream is a known hosted provider, and no local server's endpoint is requested.
    `previous` is an earlier result, which one request confirms if Ollama still has the model loaded with that window.
    """
    if previous and previous.is_from_ollama and await _fetch_loaded_ollama_listing(fetch, model) == previous:
        return previous
    listing = await _fetch_model_entry(fetch, model)
    if not listing.window and model.startswith(("gemini", "gemma") if is_hosted else "gemini"):
        entry = await fetch(f"/v1beta/models/{quote(model, safe='', errors='replace')}", None)
        listing = listing._replace(window=as_count(get_path(entry, "inputTokenLimit")))
    if listing.window or is_hosted:
        return listing
    fetch_ollama_listing = partial(_fetch_ollama_listing, load_options=load_options)
    for fetcher in (_fetch_llama_cpp_listing, _fetch_lm_studio_listing, fetch_ollama_listing):
        local_listing = await fetcher(fetch, model)
        if local_listing.window:
            parameter_count = local_listing.parameter_count or listing.parameter_count
            return local_listing._replace(is_sequential=True, parameter_count=parameter_count)
    return listing


async def _fetch_model_list(fetch: FetchJson) -> list[Any]:
    """Return the entries of every page. Only a server that paginates is sent a query."""
    entries: list[Any] = []
    path = "/v1/models"
    for _ in range(MAX_PAGE_COUNT):
        page = await fetch(path, None)
        entries += as_list(get_path(page, "data"))
        last_id = as_text(get_path(page, "last_id"))
        if not (get_path(page, "has_more") and last_id):
            break
        path = f"/v1/models?{urlencode({'after_id': last_id, 'limit': PAGE_SIZE}, errors='replace')}"
    return entries


async def _fetch_model_entry(fetch: FetchJson, model: str) -> ModelListing:
    entry = _find_model_entry(await _fetch_model_list(fetch), model)
    parameter_count = get_path(entry, "meta", "n_params")  # llama.cpp; it may exceed the maximum of a token count
    return ModelListing(
        window=_find_min_window(get_path(entry, *path) for path in _WINDOW_PATHS),
        is_sequential=get_path(entry, "owned_by") == "llamacpp" or bool(get_path(entry, "meta", "n_ctx")),
        parameter_count=parameter_count if type(parameter_count) is int and parameter_count > 0 else None,
    )


def _find_model_entry(entries: list[Any], model: str) -> Any:
    for name in (model, model.partition(":")[0]):  # OpenRouter accepts routing hints after a colon
        for entry in entries:
            if name in (get_path(entry, "id"), *as_list(get_path(entry, "aliases"))):
                return entry
    return entries[0] if len(entries) == 1 else None  # a server with one model may accept any name


async def _fetch_llama_cpp_listing(fetch: FetchJson, model: str) -> ModelListing:
    """Return the window from `/props`. A router has properties only for a loaded model, so this loads `model`."""
    properties = await fetch("/props", None)
    if get_path(properties, "role") == "router":
        await fetch("/tokenize", {"model": model, "content": ""})  # returns once the model is loaded
        properties = await fetch(f"/props?{urlencode({'model': model, 'autoload': 'false'}, errors='replace')}", None)
    return ModelListing(as_count(get_path(properties, "default_generation_settings", "n_ctx")))


async def _fetch_lm_studio_listing(fetch: FetchJson, model: str) -> ModelListing:
    entries = as_list(get_path(await fetch("/api/v1/models", None), "models"))
    instances = [
        (entry, instance)
        for entry in entries
        for instance in as_list(get_path(entry, "loaded_instances"))
        if model in (get_path(entry, "key"), get_path(instance, "id"))
    ]
    return ModelListing(
        window=_find_min_window(get_path(instance, "config", "context_length") for _, instance in instances),
        parameter_count=_parse_parameter_count(get_path(entry, "params_string") for entry, _ in instances),
    )


async def _fetch_ollama_listing(fetch: FetchJson, model: str, load_options: LoadOptions) -> ModelListing:
    """Load `model` as a request with `load_options` would, and return the window that it then has.

    A model that is already loaded may have another client's `num_ctx`, which the next request would reset.
    """
    if not isinstance(get_path(await fetch("/api/ps", None), "models"), list):
        return ModelListing()
    await fetch("/api/generate", {"model": model} | parse_json(load_options.fields))  # no prompt, so no output
    return await _fetch_loaded_ollama_listing(fetch, model)


async def _fetch_loaded_ollama_listing(fetch: FetchJson, model: str) -> ModelListing:
    entries = as_list(get_path(await fetch("/api/ps", None), "models"))
    entries = [entry for entry in entries if get_path(entry, "name") in (model, f"{model}:latest")]
    return ModelListing(
        window=_find_min_window(get_path(entry, "context_length") for entry in entries),
        is_sequential=True,
        parameter_count=_parse_parameter_count(get_path(entry, "details", "parameter_size") for entry in entries),
        is_from_ollama=True,
    )


def _parse_parameter_count(sizes: Iterable[Any]) -> int | None:
    matches = filter(None, (_PARAMETER_SIZE.match(as_text(size)) for size in sizes))
    return next((round(float(match[1]) * _SIZE_MULTIPLIERS[match[2].upper()]) for match in matches), None)


def _find_min_window(values: Iterable[Any]) -> int | None:
    return min(filter(None, map(as_count, values)), default=None)
