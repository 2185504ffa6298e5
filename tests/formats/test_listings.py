"""Reads a model's context window from each server's own listing."""

from urllib.parse import parse_qs, urlsplit

import pytest

from tests.support.ollama import MockOllama
from trimtab.formats.listings import MAX_PAGE_COUNT, fetch_listing, fetch_window


async def test_ollama_window_ignores_another_clients_num_ctx():
    server = MockOllama(default_window=4096, loaded_window=65_536)
    assert await fetch_window(server.fetch_json, "m", is_hosted=False) == 4096


async def test_llama_cpp_router_loads_the_model_before_reporting_its_window():
    loaded_models = []

    async def fetch_json(path, body):
        url = urlsplit(path)
        if path == "/tokenize":
            loaded_models.append(body["model"])
        elif path == "/props":
            return {"role": "router", "default_generation_settings": {"n_ctx": 0}}
        elif url.path == "/props" and parse_qs(url.query) == {"model": loaded_models, "autoload": ["false"]}:
            return {"default_generation_settings": {"n_ctx": 2048}}
        return None

    assert await fetch_window(fetch_json, "org/c++ coder:Q4&", is_hosted=False) == 2048


async def test_model_on_a_later_page_is_found():
    pages = {
        "/v1/models": {"data": [{"id": "a", "max_input_tokens": 1000}], "has_more": True, "last_id": "a"},
        "/v1/models?after_id=a&limit=1000": {"data": [{"id": "b", "max_input_tokens": 2000}], "last_id": "b"},
    }

    async def fetch_json(path, _body):
        return pages[path]

    assert await fetch_window(fetch_json, "b", is_hosted=True) == 2000
    assert await fetch_window(fetch_json, "c", is_hosted=True) is None


async def test_pagination_stops_at_max_page_count():
    paths = []

    async def fetch_json(path, _body):
        paths.append(path)
        return {"data": [{"id": "a"}], "has_more": True, "last_id": "a"}

    assert await fetch_window(fetch_json, "b", is_hosted=True) is None
    assert len(paths) == MAX_PAGE_COUNT


def make_lm_studio_routes(parameter_size):
    entry = {"key": "m", "params_string": parameter_size, "loaded_instances": [{"config": {"context_length": 4096}}]}
    return {"/api/v1/models": {"models": [entry]}}


@pytest.mark.parametrize(
    ("routes", "is_sequential", "parameter_count"),
    [
        ({"/v1/models": {"data": [{"id": "m", "max_model_len": 4096}]}}, False, None),
        ({"/v1/models": {"data": [{"id": "m", "meta": {"n_ctx": 4096, "n_params": 70 * 10**9}}]}}, True, 70 * 10**9),
        (
            {
                "/v1/models": {"data": [{"id": "m", "meta": {"n_params": 134_515_008}}]},
                "/props": {"default_generation_settings": {"n_ctx": 4096}},
            },
            True,
            134_515_008,
        ),
        (
            {"/api/ps": {"models": [{"name": "m", "context_length": 4096, "details": {"parameter_size": "134.52M"}}]}},
            True,
            134_520_000,
        ),
        (make_lm_studio_routes("30B-A3B"), True, 30 * 10**9),
        (make_lm_studio_routes("128x2.7B"), True, None),
        (make_lm_studio_routes(None), True, None),
    ],
)
async def test_listing_has_the_servers_concurrency_and_the_models_size(routes, is_sequential, parameter_count):
    async def fetch_json(path, _body):
        return routes.get(path)

    listing = await fetch_listing(fetch_json, "m", is_hosted=False)
    assert (listing.window, listing.is_sequential, listing.parameter_count) == (4096, is_sequential, parameter_count)


async def test_one_request_confirms_the_window_of_a_model_that_ollama_still_has_loaded():
    server = MockOllama(default_window=4096)
    listing = await fetch_listing(server.fetch_json, "m", is_hosted=False)
    server.request_count = 0
    assert await fetch_listing(server.fetch_json, "m", is_hosted=False, previous=listing) == listing
    assert server.request_count == 1

    for loaded_window in (None, 2048):  # after a restart, and with another client's `num_ctx`
        server.default_window, server.loaded_window = 8192, loaded_window
        assert (await fetch_listing(server.fetch_json, "m", is_hosted=False, previous=listing)).window == 8192
