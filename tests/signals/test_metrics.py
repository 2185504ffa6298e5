import asyncio
import contextlib
import random

import pytest
import sqlalchemy as sql
from prometheus_client.parser import text_string_to_metric_families

from tests.support.histories import list_request_histories, make_session, make_user_message
from tests.support.provider import make_error_response
from tests.support.proxy import serve_in_process, wait_until
from trimtab.store.counters import load_counters
from trimtab.store.database import count_rows
from trimtab.store.erasure import delete_project, erase_owner, prune_conversations
from trimtab.store.schema import calls


def parse_samples(metrics_text):
    return [sample for family in text_string_to_metric_families(metrics_text) for sample in family.samples]


def sum_samples(samples, name, **labels):
    return sum(sample.value for sample in samples if sample.name == name and labels.items() <= sample.labels.items())


async def test_the_metrics_match_the_status_after_a_restart(start_proxy, provider):
    histories = list_request_histories(make_session(13, line_count=60))
    for indexes in (range(8), range(8, 14)):
        proxy = await start_proxy(window=8000, price={"input": 4, "output": 20, "cache_read": 0.4})
        for index in indexes:
            provider.model = (lambda _request: make_error_response(500, "Failed.")) if 3 < index < 7 else None
            await proxy.send_chat(histories[index], stream=True)
            if index % 5 == 0:
                await proxy.fetch_metrics()
    samples, totals = parse_samples(await proxy.fetch_metrics()), await proxy.wait_for_totals(14)
    for name in ("calls", "errors", "alerts", "prompt_tokens", "cached_tokens", "output_tokens", "untrimmed_tokens"):
        assert sum_samples(samples, f"trimtab_{name}_total") == totals[name], name
    assert sum_samples(samples, "trimtab_calls_total", action="trim") == totals["trims"] > 0
    assert sum_samples(samples, "trimtab_cost_dollars_total") == pytest.approx(totals["cost"])
    assert sum_samples(samples, "trimtab_baseline_cost_dollars_total") == pytest.approx(totals["baseline_cost"])
    assert sum_samples(samples, "trimtab_saved_dollars") == pytest.approx(totals["saved"])
    assert sum_samples(samples, "trimtab_cache_missed_tokens_total", cause="trim") == totals["misses"][0]["tokens"]
    assert sum_samples(samples, "trimtab_call_seconds_bucket", le="+Inf") == 14
    assert sum_samples(samples, "trimtab_health", score="overall") == totals["latest_calls"][0]["health"]
    status = proxy.run_cli("status").stdout
    assert f"{totals['prompt_tokens']:,} prompt tokens" in status
    assert "Trimtab trimmed" in status
    assert "3 of the last 7 calls failed (status 500)." in status
    assert "Expected" in proxy.run_cli("status", "--conversation", totals["recent"][0]["conversation"][:6]).stdout


async def test_the_cardinality_of_the_model_label_is_bounded(start_proxy, monkeypatch):
    monkeypatch.setattr("trimtab.store.counters.MAX_MODEL_COUNT", 24)
    proxy = await start_proxy()
    for index in range(27):
        await proxy.send_chat([make_user_message("Hello.")], model=f'm{index}"\\\n}}')
    samples = parse_samples(await proxy.fetch_metrics())
    assert len({sample.labels["model"] for sample in samples if "model" in sample.labels}) == 25
    assert sum_samples(samples, "trimtab_calls_total") == 27


async def test_the_metrics_require_a_key_beyond_loopback(start_proxy, http, get_project_headers):
    proxy = await start_proxy(host="0.0.0.0")
    key = get_project_headers(proxy, "shop")["x-trimtab-key"]
    assert (await http.get(f"{proxy.url}/metrics")).status == 401
    assert (await http.get(f"{proxy.url}/p/{key}/metrics")).status == 200


def read_counters(metrics_text):
    return {
        (sample.name, *sorted(sample.labels.items())): sample.value
        for family in text_string_to_metric_families(metrics_text)
        if family.type in ("counter", "histogram")
        for sample in family.samples
    }


async def scrape_metrics(proxy, headers):
    async with proxy.http.get(f"{proxy.url}/metrics", headers=headers) as response:
        assert response.status == 200
        return await response.text()


async def test_no_counter_decreases_and_each_call_is_counted_once(provider, http, tmp_path, monkeypatch):
    """Two servers share the store. Each step is a call, which may fail, a deletion or a scrape of either one."""
    monkeypatch.setattr("trimtab.store.counters.MAX_RECORDS_PER_TRANSACTION", 2)
    generator = random.Random(0)
    settings = {"upstream": provider.url, "price": {"input": 4.1, "output": 20.3}}
    async with contextlib.AsyncExitStack() as stack:
        proxies = [await stack.enter_async_context(serve_in_process(tmp_path, http, **settings)) for _ in range(2)]
        database = stack.enter_context(proxies[0].open_store())
        admin_headers = proxies[0].create_key("--admin")
        deletions = [
            lambda _owner: prune_conversations(database, -1),
            lambda owner: delete_project(database, f"{owner}/default"),
            lambda owner: erase_owner(database, owner),
        ]
        previous_counters, call_count = {}, 0
        for step in range(12):
            owner = generator.choice(["ann", "bob"])
            headers = proxies[0].create_key("--owner", owner)
            for _ in range(generator.randint(1, 4)):
                provider.queue_error(404, "No such model.", generator.random() < 0.3)
                history, model = [make_user_message(f"Hello {call_count}.")], generator.choice("abc")
                await generator.choice(proxies).send_chat(history, headers=headers, model=model)
                call_count += 1
            await wait_until(lambda expected=call_count: count_all_calls(database) == expected)
            generator.choice(deletions)(owner)
            if step % 3:
                metrics_text = await scrape_metrics(generator.choice(proxies), admin_headers)
                counters = read_counters(metrics_text)
                assert {key: value for key, value in previous_counters.items() if counters[key] < value} == {}
                assert sum_samples(parse_samples(metrics_text), "trimtab_calls_total") == call_count
                previous_counters = counters


def count_all_calls(database):
    """Return the number of calls that were ever stored, without updating the counters."""
    with database.snapshot() as connection:
        counted = sum(value for key, value in load_counters(connection, None).items() if key.statistic == "calls")
        watermark = connection.scalar(sql.text("SELECT last_id FROM counter_watermarks WHERE table_name = 'calls'"))
        return counted + count_rows(connection, calls, calls.c.id > (watermark or 0))


async def test_the_metrics_show_each_owners_spending_and_cap(start_proxy, monkeypatch):
    monkeypatch.setenv("TRIMTAB_KEY_DEFAULT", "sk-team")
    proxy = await start_proxy(lend=["default"], spending_cap=20, price={"input": 0, "output": 1e6})
    ann_headers, bob_headers = (proxy.create_key("--owner", owner) for owner in ("ann", "bob"))
    await proxy.send_chat([make_user_message("Hello.")], headers=ann_headers)
    samples = parse_samples(await scrape_metrics(proxy, proxy.create_key("--admin")))
    assert sum_samples(samples, "trimtab_spent_dollars", owner="ann") == 7
    assert sum_samples(samples, "trimtab_spending_cap_dollars", owner="ann") == 20
    assert '"ann"' not in await scrape_metrics(proxy, bob_headers)


@pytest.mark.postgres
async def test_an_outage_of_the_store_is_reported_with_any_kind_of_key(start_proxy, postgres_server):
    proxy = await start_proxy(host="0.0.0.0")
    used_keys = [proxy.create_key("--admin"), proxy.create_key("--owner", "ann")]
    unused_keys = [proxy.create_key("--admin"), proxy.create_key("--owner", "ann")]
    await proxy.send_chat([make_user_message("Hello.")], headers=used_keys[1])
    counters = read_counters(await scrape_metrics(proxy, used_keys[0]))
    postgres_server.stop()
    try:
        for headers in used_keys + unused_keys:
            samples = parse_samples(await scrape_metrics(proxy, headers))
            assert [(sample.name, sample.value) for sample in samples] == [("trimtab_store_up", 0)]
    finally:
        postgres_server.start()
    async with asyncio.timeout(20):
        while "trimtab_store_up 0" in (metrics_text := await scrape_metrics(proxy, used_keys[0])):
            pass
    assert read_counters(metrics_text) == counters


@pytest.mark.postgres
async def test_a_replica_that_has_had_no_call_reports_an_outage(start_proxy, postgres_server, http):
    proxy = await start_proxy()
    postgres_server.stop()
    try:
        async with asyncio.timeout(20):
            while (await (await http.get(f"{proxy.url}/healthz")).json())["store"] != "away":
                pass
    finally:
        postgres_server.start()
