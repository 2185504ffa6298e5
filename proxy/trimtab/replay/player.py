"""Replays recordings through the real request loop, on a temporary store, under each variant of the settings."""

import asyncio
import contextlib
import logging
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from msgspec.structs import replace

from trimtab.errors import CallError, TrimtabError
from trimtab.formats.items import ParsedResponse
from trimtab.prompts.prompt import Call, Prompt
from trimtab.replay.losses import LOSS_KINDS, LossCounter
from trimtab.replay.refreshes import iter_refreshes
from trimtab.replay.scenario import BilledRequest, Scenario
from trimtab.replay.summaries import SummaryTransport
from trimtab.runtime.core import Runtime
from trimtab.runtime.exchange import ClientRequest, Exchange, ProxyChannel
from trimtab.runtime.handler import CallHandler
from trimtab.runtime.transport import Route, Transport
from trimtab.settings import Preset, Price, Rules, Settings
from trimtab.signals.trace import CallTrace
from trimtab.store.database import Database
from trimtab.store.factory import open_store
from trimtab.store.statistics import CallFilter, compute_totals, summarize_cache_misses
from trimtab.store.writer import MAX_PENDING_WRITES
from trimtab.tokens.prices import compute_cost, is_price_estimated
from trimtab.types import Grant
from trimtab.upstreams import parse_upstream

type Variant = Callable[[Rules], Rules]  # maps a scenario's rules to those that it is replayed with

SIMULATED_UPSTREAM = parse_upstream("simulated", "http://simulated.invalid")
SIMULATED_REQUEST = ClientRequest(Route(SIMULATED_UPSTREAM, SIMULATED_UPSTREAM.root_url), {}, b"")
UNIT_PRICE = Price(input=1, output=0, cache_read=0.1)  # one dollar is a million uncached prompt tokens
CALLS_PER_FLUSH = MAX_PENDING_WRITES // 50  # a replay makes calls faster than any agent, and could fill the queue
MAX_PROJECT_NAME_LENGTH = 100

UNTRIMMED = "untrimmed"
PRESETS: tuple[Preset, ...] = ("full", "balanced", "thrifty")


class Player:
    """Passes calls to the request loop without HTTP."""

    def __init__(self, runtime: Runtime, database: Database) -> None:
        self.runtime = runtime
        self.database = database
        self._call_count = 0

    async def play_call(self, call: Call, exchange: Exchange, transport: Transport | None = None) -> CallHandler:
        """Handle `call`, and return the handler, which has its final state and prompt.

        `transport` answers any summary request that the call makes, before this returns.
        """
        channel = ProxyChannel(SIMULATED_REQUEST, transport, None, lambda: True) if transport else None
        handler = CallHandler(self.runtime, call, exchange, CallTrace(), channel)
        await handler.handle_call()
        if handler.state and (task := self.runtime.summaries.get_pending_task(handler.state.history.conversation)):
            await asyncio.wait([task])
        self._call_count += 1
        if self._call_count % CALLS_PER_FLUSH == 0:
            await self.flush()
        return handler

    async def flush(self) -> None:
        await self.runtime.writer.flush()


@contextlib.contextmanager
def open_player(settings: Settings) -> Iterator[Player]:
    """Yield a player on the store in `settings.data_dir`, or on a temporary store if that is not set."""
    with contextlib.ExitStack() as stack:
        logging.disable(logging.WARNING)  # simulated calls must not appear in the log
        stack.callback(logging.disable, logging.NOTSET)
        settings = replace(settings, otlp_endpoint=None)  # nor in traces
        if not settings.data_dir:
            data_directory = stack.enter_context(tempfile.TemporaryDirectory(prefix="trimtab-"))
            settings = replace(settings, data_dir=data_directory)
        database = stack.enter_context(contextlib.closing(open_store(settings)))
        runtime = stack.enter_context(contextlib.closing(Runtime(settings, database)))
        yield Player(runtime, database)


class ScenarioPlayer:
    """Plays the calls of one scenario in order, with the summary requests and the cache refreshes that they cause."""

    def __init__(self, player: Player, scenario: Scenario, project: str, **call_fields: Any) -> None:
        """`call_fields` are further fields of each `Call`."""
        recording = scenario.recording
        self.provider = scenario.create_provider()
        self.static_fields = recording.build_static_fields(scenario.window.tokens)
        self._player = player
        self._scenario = scenario
        self._create_call = partial(
            Call, recording.api_format, upstream=SIMULATED_UPSTREAM, grant=Grant(project=project), **call_fields
        )
        self._transport = SummaryTransport(recording.api_format, self.provider) if scenario.requests_summaries else None
        self._last_handler: CallHandler | None = None

    async def play_call(self, index: int) -> Prompt:
        """Play the pause before the call at `index`, and then that call. Return the prompt that it sent."""
        recording, recorded_call = self._scenario.recording, self._scenario.recorded_calls[index]
        self._play_pause(recorded_call.time)
        self.provider.recorded_call, self.provider.call_size = recorded_call, self._scenario.call_sizes[index]
        body = recording.build_request(self.static_fields, recorded_call.history_length)
        call = self._create_call(body=body, time=recorded_call.time)
        try:
            self._last_handler = await self._player.play_call(call, self.provider, self._transport)
        except CallError as error:
            raise TrimtabError(f"{recording.name} cannot be played. {error}") from error
        assert self._last_handler.prompt
        return self._last_handler.prompt

    def _play_pause(self, end_time: float) -> None:
        handler = self._last_handler
        if not (handler and handler.state and handler.prompt):
            return
        response = self.provider.create_last_response()
        for refresh_time, usage in iter_refreshes(handler.state, handler.prompt, response, end_time):
            self._player.runtime.signals.record_refresh(
                handler.state, refresh_time, 0, ParsedResponse(200, usage=usage)
            )
            self.provider.refresh_cache(refresh_time)


def list_variants(scenarios: list[Scenario]) -> dict[str, Variant]:
    """Return the variants by name: no trimming, each preset, and the user's own limits if any are set."""
    variants: dict[str, Variant] = {UNTRIMMED: partial(replace, mode="shadow")}
    for preset in PRESETS:
        variants[preset] = partial(replace, mode="auto", preset=preset, budget=None, threshold=None)
    if any(scenario.rules.budget or scenario.rules.threshold for scenario in scenarios):
        variants["your settings"] = partial(replace, mode="auto")
    return variants


async def play_variant(
    scenarios: list[Scenario], variant: Variant, report_progress: Callable[[int], object]
) -> dict[str, Any]:
    """Replay `scenarios` under `variant`, and return the totals. This calls no model and fetches nothing.

    `report_progress` gets the number of calls that have finished since it was last called.
    """
    scenarios_by_project = {
        f"{number} {scenario.recording.name}"[:MAX_PROJECT_NAME_LENGTH]: scenario
        for number, scenario in enumerate(scenarios, start=1)
    }
    rules_by_project = {project: variant(scenario.rules) for project, scenario in scenarios_by_project.items()}
    loss_counts = Counter[str]()
    with open_player(Settings(projects=rules_by_project)) as player:
        player.runtime.recall.indexer.close()  # recall within one conversation needs no stored index
        player.runtime.prefetch_jobs.close()  # there is no pause between calls for them to use
        for project, scenario in scenarios_by_project.items():
            scenario_player, loss_counter = ScenarioPlayer(player, scenario, project), LossCounter()
            for index, required_text in enumerate(scenario.required_texts):
                loss_counts.update(loss_counter.count_losses(await scenario_player.play_call(index), required_text))
                report_progress(1)
        await player.flush()
        with player.database.read() as connection:
            totals = compute_totals(connection, CallFilter())
            cache_misses = summarize_cache_misses(connection)
    losses = {
        kind: {"needed": loss_counts[f"{kind}_needed"], "lost": loss_counts[f"{kind}_lost"]} for kind in LOSS_KINDS
    }
    for key, value in _sum_requests(scenarios, Scenario.list_abandoned_requests).items():
        totals[key] = (totals[key] or 0) + value
    return totals | {"misses": cache_misses, "lost": losses}


def compute_agent_totals(scenarios: list[Scenario]) -> dict[str, Any]:
    """Return the totals of the agent alone, at the prices of `scenarios`. Its compactions count as summaries."""
    totals = _sum_requests(scenarios, Scenario.list_agent_requests)
    requests = [request for scenario in scenarios for request in scenario.list_agent_requests()]
    return totals | {"estimated_requests": sum(request.is_estimated for request in requests)}


def _sum_requests(
    scenarios: list[Scenario], list_requests: Callable[[Scenario], list[BilledRequest]]
) -> dict[str, Any]:
    """Return the totals of the requests of each scenario, under the keys of `compute_totals`."""
    priced_requests = [(scenario.rules.price, request) for scenario in scenarios for request in list_requests(scenario)]
    requests = [request for _, request in priced_requests]
    costs = [compute_cost(price, request.usage, request.time) or 0 for price, request in priced_requests]
    return {
        "calls": sum(not request.is_compaction for request in requests),
        "summaries": sum(request.is_compaction for request in requests),
        "prompt_tokens": sum(request.usage.prompt_tokens for request in requests),
        "cached_tokens": sum(request.usage.cached_tokens for request in requests),
        "written_tokens": sum(request.usage.cache_write_tokens for request in requests),
        "output_tokens": sum(request.usage.output_tokens for request in requests),
        "cost": sum(costs),
        "summary_cost": sum(cost for cost, request in zip(costs, requests, strict=True) if request.is_compaction),
        "calls_with_estimated_cost": sum(is_price_estimated(price) for price, _ in priced_requests),
    }
