"""Model calls in an API that Trimtab does not parse."""

import asyncio
import json

import pytest

from tests.support.api_formats import GEMINI
from tests.support.commands import run_command
from tests.support.histories import make_user_message
from trimtab import create_async_http_client, create_http_client
from trimtab.formats.registry import find_relayed_endpoint
from trimtab.store.erasure import delete_project, prune_conversations
from trimtab.store.relayed_calls import RelayedCall, count_relayed_calls, save_relayed_calls
from trimtab.store.statistics import ALL_CALLS, CallFilter


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("/model/amazon.nova-pro-v1%3A0/converse-stream", "/converse-stream"),
        ("/api/generate", "/api/generate"),
        ("/v1/completions/", "/completions"),
        ("/v1/publishers/mistralai/models/m:rawPredict", ":rawPredict"),
        ("/v1/embeddings", None),
        ("/api/show", None),
        ("/v1/runs/1/cancel", None),
    ],
)
def test_a_model_call_is_recognized_by_the_end_of_its_path(path, expected):
    assert find_relayed_endpoint(path) == expected


async def test_relayed_calls_are_in_the_status_and_the_dashboard(start_proxy, provider, admin):
    provider.routes |= {"/api/generate": {"response": "A"}, "/model/secret-model/converse": {}}
    proxy = await start_proxy()
    for path in ("/api/generate", "/model/secret-model/converse", "/api/generate", "/v1/embeddings"):
        await proxy.post({"prompt": "Hi"}, path)
    await proxy.send_chat([make_user_message("Hi")])
    report = await proxy.wait_for_totals(1)
    assert report["calls"] == 1
    assert report["relayed"] == [
        {"upstream": "default", "endpoint": "/api/generate", "calls": 2},
        {"upstream": "default", "endpoint": "/converse", "calls": 1},
    ]
    assert "secret-model" not in json.dumps(report)
    assert "not trimmed: 2 calls to default /api/generate, 1 call to" in proxy.run_cli("status").stdout
    assert 'trimtab_relayed_calls_total{endpoint="/api/generate",upstream="default"} 2' in await proxy.fetch_metrics()
    assert (await admin.get("overview"))["relayed"] == report["relayed"]
    async with admin.http.get(f"{admin.url}/dashboard", headers=admin.headers) as response:
        assert "<td>/converse</td>" in await response.text()


async def test_a_call_with_server_side_history_is_counted_as_not_trimmed(start_proxy):
    proxy = await start_proxy()
    for fields in ({}, {"cachedContent": "cachedContents/1"}):
        await proxy.send_history(GEMINI, [make_user_message("Hi")], **fields)
    report = await proxy.wait_for_totals(2)
    assert report["relayed"] == [{"upstream": "default", "endpoint": "(server-side history)", "calls": 1}]


async def test_the_in_process_clients_count_relayed_calls(provider, tmp_path):
    def send_requests():
        with create_http_client(data_dir=tmp_path) as client:
            for path in ("/v1/completions", "/v1/embeddings"):
                client.post(provider.url + path, json={"prompt": "Hi"})
            client.get(f"{provider.url}/v1/completions")

    await asyncio.to_thread(send_requests)
    async with create_async_http_client(data_dir=tmp_path) as client:
        await client.post(f"{provider.url}/v1/completions", json={"prompt": "Hi"})
    assert len(provider.other_requests) == 4
    report = json.loads(run_command("status", "--json", "--data-dir", tmp_path).stdout)
    assert report["relayed"] == [{"upstream": "127.0.0.1", "endpoint": "/completions", "calls": 2}]


async def test_relayed_calls_are_filtered_and_deleted_like_others(start_proxy):
    def list_endpoints(database, call_filter=ALL_CALLS):
        rows = database.query(lambda connection: count_relayed_calls(connection, call_filter))
        return [row["endpoint"] for row in rows]

    records = [
        RelayedCall(1, "ann/shop", "run1", "default", "/chat"),
        RelayedCall(4e9, "bob/shop", None, "default", "/converse"),
    ]
    with (await start_proxy()).open_store() as database:
        with database.write() as connection:
            save_relayed_calls(connection, records)
        assert list_endpoints(database, CallFilter(runs=["run1"])) == ["/chat"]
        assert list_endpoints(database, CallFilter(conversation="1234")) == []
        assert list_endpoints(database.restrict_to_owner("bob")) == ["/converse"]
        prune_conversations(database, days=1)
        assert list_endpoints(database) == ["/converse"]
        delete_project(database, "bob/shop")
        assert list_endpoints(database) == []
