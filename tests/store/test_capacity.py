"""The store's size and growth in `status`, `doctor` and the log."""

import json
from types import SimpleNamespace

import pytest

from tests.support.histories import make_user_message
from tests.support.proxy import build_settings, wait_until
from trimtab.store.capacity import DAY_SECONDS, measure_capacity
from trimtab.store.database import StoreSize

GB = 10**9


@pytest.fixture
async def proxy(start_proxy, clock):
    """A store with 7 calls from the last week and 3 older ones."""
    proxy = await start_proxy()
    for age_days in (30, 20, 10, 6, 5, 4, 3, 2, 1, 0):
        clock.offset_seconds = -age_days * DAY_SECONDS
        await proxy.send_chat([make_user_message(f"Sent {age_days} days ago.")])
    await proxy.fetch_records()
    return proxy


@pytest.mark.parametrize(
    ("settings", "expected_days", "is_low"),
    [
        ({"max_store_gb": 100}, 90, False),
        ({"max_store_gb": 20}, 10, True),
        ({"max_store_gb": 20, "retention_days": 15}, None, False),
        ({"max_store_gb": 20, "retention_days": 25}, 10, True),
        ({"max_store_gb": 5, "retention_days": 1}, None, True),
    ],
)
async def test_the_projection_follows_the_recent_calls_and_the_retention(
    proxy, monkeypatch, settings, expected_days, is_low
):
    monkeypatch.setattr("shutil.disk_usage", lambda _path: SimpleNamespace(free=1000 * GB))
    with proxy.open_store() as database:
        monkeypatch.setattr(database, "get_size", lambda: StoreSize(12 * GB, free_bytes=2 * GB))
        report = measure_capacity(database, build_settings(proxy.data_directory, **settings))
    assert (report.daily_growth_bytes, report.days_until_full, report.is_low) == (GB, expected_days, is_low)


@pytest.mark.sqlite
async def test_status_and_doctor_warn_when_the_disk_is_nearly_full(proxy, monkeypatch):
    for free_bytes, expected_level in ((1000 * GB, "ok"), (1000, "warning")):
        monkeypatch.setattr("shutil.disk_usage", lambda _path, free=free_bytes: SimpleNamespace(free=free))
        findings = json.loads(proxy.run_cli("doctor", "--json").stdout)
        assert [finding["level"] for finding in findings if finding["check"] == "disk"] == [expected_level]
        status = proxy.run_cli("status").stdout
        assert "growing by about" in status
        assert ("store prune" in status) == (expected_level == "warning")
    assert json.loads(proxy.run_cli("status", "--json").stdout)["store"]["days_until_full"] == 0
    assert json.loads(proxy.run_cli("status", "--json", "--owner", "local").stdout)["store"] is None


async def test_a_server_logs_the_warning_and_deletes_nothing(proxy, start_proxy, monkeypatch, caplog):
    monkeypatch.setattr("trimtab.runtime.maintenance.MAINTENANCE_INTERVAL_SECONDS", 0.01)
    proxy = await start_proxy(max_store_gb=0.0001)
    await wait_until(lambda: "The store is nearly full" in caplog.text)
    assert len(await proxy.fetch_records()) == 10
