"""Exports Prometheus metrics. They come from the store, so every replica reports the same values."""

import contextlib
import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import sqlalchemy as sql
from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric

from trimtab.errors import StoreError
from trimtab.settings import Settings
from trimtab.signals.health import ALERT_KINDS
from trimtab.store.counters import HISTOGRAM_BOUNDS_MS, OTHER_MODEL, load_counters, update_counters
from trimtab.store.database import Database
from trimtab.store.schema import SCORES, STAGES
from trimtab.store.spending import load_spending_by_owner
from trimtab.store.statistics import CallFilter, list_latest_values

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
MODEL_LABELS = ("upstream", "model")
RELAYED_LABELS = ("upstream", "endpoint")
HEALTH_SAMPLE_SIZE = 1000  # the latest calls, among which each model's last one is found

type LabelValues = tuple[str, ...]


class _Metric(NamedTuple):
    name: str
    statistic: str
    description: str


COUNTERS = (
    _Metric("errors", "errors", "Calls that ended in an error"),
    _Metric("retries", "retries", "Retries that the client did not see"),
    _Metric("faults", "faults", "Calls that fell back after an internal error"),
    _Metric("recall_calls", "recall_calls", "Calls of the recall tool"),
    _Metric("mitigations", "mitigations", "Trims and cache resets triggered by an alert"),
    _Metric("calls_without_usage", "calls_without_usage", "Responses that reported no usage"),
    _Metric("calls_without_price", "calls_without_price", "Calls at an unknown price, excluded from dollar totals"),
    _Metric("calls_with_estimated_cost", "calls_with_estimated_cost", "Calls at an estimated price"),
    _Metric("received_tokens", "tokens_received", "Trimtab's token count of the requests that it received"),
    _Metric("sent_tokens", "tokens_sent", "Trimtab's token count of the prompts that it sent"),
    _Metric("recalled_tokens", "tokens_recalled", "Tokens that recall injected"),
    _Metric("prompt_tokens", "prompt_tokens", "Prompt tokens, as the provider reported them"),
    _Metric("cached_tokens", "cached_tokens", "Prompt tokens read from the provider's cache"),
    _Metric("written_tokens", "written_tokens", "Prompt tokens written to the provider's cache"),
    _Metric("output_tokens", "output_tokens", "Output tokens, as the provider reported them"),
    _Metric("expected_tokens", "expected_tokens", "Prompt tokens that the cache should have contained"),
    _Metric("untrimmed_tokens", "untrimmed_tokens", "Prompt tokens of the whole histories, even past the window"),
    _Metric("baseline_tokens", "baseline_tokens", "Prompt tokens of the agent alone (modelled)"),
    _Metric("calls_without_baseline", "calls_without_baseline", "Calls that are excluded from the saving"),
    _Metric("cost_dollars", "cost", "The cost of the calls, their summaries and their cache refreshes"),
    _Metric("summaries", "summaries", "Summaries that a conversation's own model wrote"),
    _Metric("failed_summaries", "failed_summaries", "Summary requests that gave no usable summary"),
    _Metric("summary_cost_dollars", "summary_cost", "The part of the cost that summary requests caused"),
    _Metric("untrimmed_cost_dollars", "untrimmed_cost", "The cost of the whole histories, even past the window"),
    _Metric("baseline_cost_dollars", "baseline_cost", "The cost of the agent alone (modelled)"),
    _Metric("refreshes", "refreshes", "Successful cache refreshes"),
    _Metric("refresh_cost_dollars", "refresh_cost", "The part of the cost that cache refreshes caused"),
    _Metric("refresh_saving_dollars", "refresh_saving", "The cost of the cache misses that refreshes prevented"),
)
HISTOGRAMS = (
    _Metric("call_seconds", "total_ms", "The duration of a call"),
    _Metric("first_token_seconds", "first_token_ms", "Time to first token"),
    _Metric("proxy_seconds", "proxy_ms", "Time spent in Trimtab for a call"),
)
AUXILIARY_COUNTERS = (
    _Metric("helper_calls", "helper_calls", "Calls to auxiliary models"),
    _Metric("helper_cost_dollars", "helper_cost", "Known cost of auxiliary models"),
)


def render_metrics(database: Database, settings: Settings, owner: str | None) -> bytes:
    """Return the metrics of `owner`, or of all owners if that is None, in the text format."""
    with contextlib.suppress(StoreError):  # a store that rejects writes still has its earlier totals
        update_counters(database)
    try:
        with database.read() as connection:
            collector = _Collector(connection, settings, owner)
    except StoreError:
        return render_outage_metrics()
    return generate_latest(collector)


def render_outage_metrics() -> bytes:
    """Omit all counters. A replica's last values may be lower than another's, which would look like a reset."""
    return generate_latest(_OutageCollector())


def _create_store_gauge(*, is_up: bool) -> Metric:
    return GaugeMetricFamily("trimtab_store_up", "Whether the store could be read", is_up)


class _OutageCollector:
    def collect(self) -> Iterator[Metric]:
        yield _create_store_gauge(is_up=False)


class _Collector:
    """The metrics of one scrape."""

    def __init__(self, connection: sql.Connection, settings: Settings, owner: str | None) -> None:
        self._settings = settings
        self._spending = load_spending_by_owner(connection, owner)
        columns = (*MODEL_LABELS, "pressure", "health", *(f"{score}_score" for score in SCORES))
        call_filter = CallFilter(owner=owner, excludes_auxiliary=True)
        self._latest_calls = list_latest_values(connection, call_filter, HEALTH_SAMPLE_SIZE, *columns)
        self._values = defaultdict[str, defaultdict[LabelValues, list[float]]](lambda: defaultdict(list))
        for key, value in load_counters(connection, owner).items():
            labels = (key.upstream, key.model, key.label) if key.label else (key.upstream, key.model)
            self._values[key.statistic][labels].append(value)

    def collect(self) -> Iterator[Metric]:
        yield _create_store_gauge(is_up=True)
        yield from self._collect_counters()
        yield from self._collect_durations()
        yield from self._collect_costs()
        yield from self._collect_spending()
        yield from self._collect_health()

    def _collect_counters(self) -> Iterator[Metric]:
        yield _create_counter("calls", "Calls, by Trimtab's action", self._sum_over_owners("actions"), "action")
        relayed = CounterMetricFamily("trimtab_relayed_calls", "Calls that cannot be trimmed", labels=RELAYED_LABELS)
        for (*_, label), call_count in self._sum_over_owners("relayed_calls").items():
            relayed.add_metric(label.rsplit(" ", 1), call_count)
        yield relayed
        zeros = dict.fromkeys(self._values["calls"], 0.0)
        for name, statistic, description in COUNTERS:
            values = self._sum_over_owners(statistic)
            yield _create_counter(name, description, values if name.endswith("_dollars") else zeros | values)
        for name, unit in (("cache_misses", "Calls"), ("cache_missed_tokens", "Tokens")):
            yield _create_counter(name, f"{unit} that missed the cache", self._sum_over_owners(name), "cause")
        no_alerts: dict[LabelValues, float] = {(*labels, kind): 0 for labels in zeros for kind in ALERT_KINDS}
        yield _create_counter("alerts", "Health alerts", no_alerts | self._sum_over_owners("alert_kinds"), "kind")

    def _collect_durations(self) -> Iterator[Metric]:
        seconds = {labels: total_ms / 1000 for labels, total_ms in self._sum_over_owners("generating_ms").items()}
        yield _create_counter("generating_seconds", "Time spent generating output tokens", seconds)
        stages = CounterMetricFamily("trimtab_stage_seconds", "Time spent in Trimtab, by stage", labels=["stage"])
        for stage in STAGES:
            stages.add_metric([stage], self._sum_all(f"{stage}_ms") / 1000)
        yield stages
        for name, column, description in HISTOGRAMS:
            family = HistogramMetricFamily(f"trimtab_{name}", description, labels=MODEL_LABELS)
            totals_ms = self._sum_over_owners(column)
            counts_by_bound = {
                str(bound / 1000): self._sum_over_owners(f"{column} {bound}") for bound in HISTOGRAM_BOUNDS_MS[column]
            }
            for labels, count in self._sum_over_owners(f"{column} count").items():
                buckets = [(bound, counts.get(labels, 0)) for bound, counts in counts_by_bound.items()]
                family.add_metric(labels, [*buckets, ("+Inf", count)], totals_ms.get(labels, 0) / 1000)
            yield family

    def _collect_costs(self) -> Iterator[Metric]:
        for name, statistic, description in AUXILIARY_COUNTERS:
            family = CounterMetricFamily(f"trimtab_{name}", description, labels=["helper"])
            for (*_, job), value in self._sum_over_owners(statistic).items():
                family.add_metric([job], value)
            yield family
        if self._values["saved"]:
            net_savings = self._sum_all("saved") - self._sum_all("helper_cost")
            description = "The saving against the agent alone (modelled), net of Trimtab's calls. A loss is negative"
            yield GaugeMetricFamily("trimtab_saved_dollars", description, net_savings)

    def _collect_spending(self) -> Iterator[Metric]:
        spent = GaugeMetricFamily("trimtab_spent_dollars", "Spent this month with the server's keys", labels=["owner"])
        caps = GaugeMetricFamily("trimtab_spending_cap_dollars", "The monthly spending cap", labels=["owner"])
        for owner, dollars in self._spending.items():
            spent.add_metric([owner], dollars)
            if (cap := self._settings.resolve_owner_limits(owner).spending_cap) is not None:
                caps.add_metric([owner], cap)
        yield spent
        yield caps

    def _collect_health(self) -> Iterator[Metric]:
        health = GaugeMetricFamily("trimtab_health", "The latest scores, from 0 to 1", labels=[*MODEL_LABELS, "score"])
        pressure = GaugeMetricFamily("trimtab_pressure", "The fraction of the window in use", labels=MODEL_LABELS)
        latest_by_model = {self._get_model_labels(call): call for call in reversed(self._latest_calls)}
        for labels, call in latest_by_model.items():
            if call["health"] is not None:
                health.add_metric([*labels, "overall"], call["health"])
                for score in SCORES:
                    health.add_metric([*labels, score], call[f"{score}_score"])
            if call["pressure"] is not None:
                pressure.add_metric(labels, call["pressure"])
        yield health
        yield pressure

    def _get_model_labels(self, call: dict[str, Any]) -> LabelValues:
        labels = (call["upstream"], call["model"])
        return labels if labels in self._values["calls"] else OTHER_MODEL

    def _sum_over_owners(self, statistic: str) -> dict[LabelValues, float]:
        """`fsum` does not depend on the order of the rows, so rounding cannot make a counter decrease."""
        return {labels: math.fsum(values) for labels, values in self._values[statistic].items()}

    def _sum_all(self, statistic: str) -> float:
        return math.fsum(self._sum_over_owners(statistic).values())


def _create_counter(name: str, description: str, values: dict[LabelValues, float], *extra_labels: str) -> Metric:
    family = CounterMetricFamily(f"trimtab_{name}", description, labels=[*MODEL_LABELS, *extra_labels])
    for labels, value in values.items():
        family.add_metric(labels, value)
    return family
