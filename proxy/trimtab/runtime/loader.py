"""Gathers everything that the engine needs to know about a call into a `RequestState`."""

import asyncio
import contextlib
import os
import secrets
from concurrent.futures import wait
from dataclasses import dataclass, replace

import msgspec

from trimtab.engine.state import RequestState
from trimtab.engine.structured_output import is_auxiliary_output
from trimtab.engine.summary_eligibility import should_defer_to_agent
from trimtab.executor import DaemonThreadExecutor
from trimtab.formats.items import Item
from trimtab.formats.listings import DEFAULT_LOAD_OPTIONS, FetchJson, LoadOptions, ModelListing
from trimtab.handles import redact_keys
from trimtab.history.hashing import SlotNotLoadedError
from trimtab.history.reader import History, RawRequest, parse_unmeasured_history
from trimtab.prompts.prompt import Call
from trimtab.runtime.core import Runtime
from trimtab.runtime.repetition import find_repeated_prefix
from trimtab.settings import Rules
from trimtab.signals.monitor import CallMonitor
from trimtab.signals.trace import CallTrace
from trimtab.store.checkpoints import get_profile_key
from trimtab.text.display import sanitize_label
from trimtab.text.notices import is_auxiliary_prompt
from trimtab.tokens.catalogue import get_catalogue_window
from trimtab.tokens.profile import Window
from trimtab.tokens.sizes import SizeVector, measure_items

MAX_INLINE_PARSE_BYTES = 48 << 10  # more new bytes than this are parsed off the event loop
MAX_MEASURING_THREADS = min(os.process_cpu_count() or 1, 4)
BYTES_PER_THREAD = 128 << 10
MIN_PARALLEL_ITEM_BYTES = 1000  # for a smaller message, most of the work holds the GIL
MAX_PROBE_OUTPUT_TOKENS = 8  # a request for no more output is a probe or a classifier


@dataclass
class StateLoader:
    runtime: Runtime
    trace: CallTrace
    fetch_json: FetchJson
    call: Call  # updated as the loader learns more, so that a fallback has the latest version
    model_name: str = ""
    load_options: LoadOptions = DEFAULT_LOAD_OPTIONS

    async def load_state(self) -> RequestState:
        runtime = self.runtime
        history = await runtime.conversations.identify_history(await self._parse_history(), self.call)
        runtime.checkpoints.archive_history(self.call, history)
        await runtime.apply_external_changes()
        output_limit = history.options.output_limit
        is_probe = output_limit is not None and output_limit <= MAX_PROBE_OUTPUT_TOKENS
        is_template = len(history.items) == 1 and is_auxiliary_prompt(history.items[0].message_text)
        self.call = replace(
            self.call,
            is_auxiliary=self.call.is_auxiliary or is_auxiliary_output(history) or is_probe or is_template,
            mode=self.call.mode or runtime.controls.get_mode(history),
        )
        rules, window = await self.resolve_rules(history)
        defers_to_agent = should_defer_to_agent(self.call, runtime.settings, rules)
        if defers_to_agent:
            rules = rules.merge(Rules(mode="manual"))
        branch_history = None if rules.mode == "shadow" else await self._load_branch_history(history)
        active_history = branch_history or history

        call = self.call
        model_key = self._get_model_key()
        checkpoint = await runtime.checkpoints.load_checkpoint(active_history)
        predecessor = None
        if rules.recall != "off" and rules.mode != "shadow":
            with self.trace.error_boundary("recall"):
                predecessor = await runtime.continuations.find_predecessor(call, active_history)
        profile, calibration = await runtime.models.load_model(model_key)
        profile = profile.expire_limits(window, call.time)
        if call.is_token_count:
            output_limit = profile.output_limit
        elif not call.is_auxiliary:
            profile = msgspec.structs.replace(profile, output_limit=output_limit)
        state = RequestState(
            call=call,
            history=active_history,
            received_history=history if branch_history else None,
            rules=rules,
            pruning=runtime.settings.pruning,
            defers_to_agent=defers_to_agent,
            model_key=model_key,
            profile=profile,
            calibration=calibration,
            known_window=window,
            output_limit=output_limit,
            request_token_limit=runtime.request_limits.get((model_key, call.credential_hash)),
            change_level=profile.get_change_level(history.conversation, call.time),
            checkpoint=checkpoint,
            predecessor=predecessor,
        )
        runtime.models.publish_state(state)
        return self._add_commands(state)

    async def resolve_rules(self, history: History) -> tuple[Rules, Window | None]:
        """Return the settings for this call, and its configured or listed window."""
        call = self.call
        self.model_name = sanitize_label(history.options.model or call.deployment)
        rules = self.runtime.settings.resolve_rules(self.model_name, call.grant.scope, call.mode)
        self.load_options = call.api_format.parse_load_options(history.envelope)
        if rules.window and rules.window <= (self.load_options.window or rules.window):
            return rules, Window(rules.window, "setting")
        if not (history.envelope.elements or history.has_server_side_items):
            return rules, None  # such a request unloads a model from Ollama, and discovery would first load it
        if call.is_subscription and not self.runtime.settings.subscription_summaries:  # discovery would use its login
            return rules, get_catalogue_window(call.upstream, self.model_name)
        with self.trace.error_boundary("window"):
            discovery = self.runtime.discovery
            return rules, await discovery.get_window(call.upstream, self.model_name, self.fetch_json, self.load_options)
        return rules, None

    async def get_listing(self) -> ModelListing:
        discovery = self.runtime.discovery
        return await discovery.get_listing(self.call.upstream, self.model_name, self.fetch_json, self.load_options)

    async def parse_unmeasured_history(self) -> History:
        """Parse the request with no cache and no tokenizer, for use after one of those has failed."""
        return await asyncio.to_thread(parse_unmeasured_history, self._get_raw_request())

    async def _parse_history(self) -> History:
        parser, request = self.runtime.history_parser, self._get_raw_request()
        prefix = self.runtime.history_cache.find_shared_prefix(request)
        known_bytes = prefix.byte_count + len(prefix.history.options.schemas) if prefix else 0
        history = None
        if len(request.body) - known_bytes <= MAX_INLINE_PARSE_BYTES:
            with contextlib.suppress(SlotNotLoadedError):
                history = parser.parse_history(request, prefix, load_slot=None)
        if history is None:
            load_slot = self.runtime.checkpoints.load_slot
            history = await asyncio.to_thread(parser.parse_history, request, prefix, load_slot, _measure_in_parallel)
        self.runtime.history_cache.add_history(history)
        self.trace.end_step("read")
        return history

    async def _load_branch_history(self, history: History) -> History | None:
        """Return `history` without the messages that a fork or a rewind omits, or None if there are none."""
        is_main_request = not (self.call.is_auxiliary or self.call.is_token_count)
        view = await self.runtime.controls.resolve_branch_view(history, is_main_request=is_main_request)
        if view is None:
            return None
        self.call = replace(self.call, body=view.body, branch_view=view.description)
        branch_history = replace(await self._parse_history(), conversation=history.conversation)
        self.runtime.checkpoints.archive_history(self.call, branch_history)
        return branch_history

    def _add_commands(self, state: RequestState) -> RequestState:
        if state.call.is_auxiliary or state.is_passthrough:
            return state
        commands = tuple(self.runtime.controls.list_commands(state.histories))
        if not commands:
            return state
        has_compact_command = any(command.kind == "compact" for command in commands)
        return replace(state, commands=commands, forced_trim="compact" if has_compact_command else None)

    def _get_raw_request(self) -> RawRequest:
        call = self.call
        upstream_url = redact_keys(call.upstream.api_url)
        is_run = call.grant.run is not None
        return RawRequest(
            call.api_format, call.grant.scope, call.body, upstream_url, call.end_user_headers, is_run, call.deployment
        )

    def _get_model_key(self) -> str:
        """Two deployments of one model may have different windows, so the deployment is part of the key."""
        name = f"{self.call.upstream.api_url} {self.model_name}"
        deployment = sanitize_label(self.call.deployment)
        if deployment not in ("", self.model_name):
            name += f" {deployment}"
        return get_profile_key(self.call.grant.owner, redact_keys(name))


def _measure_in_parallel(items: list[Item]) -> SizeVector:
    """Measure many large messages on several threads, since the tokenizer releases the GIL."""
    large_items = [item for item in items if len(item.raw) >= MIN_PARALLEL_ITEM_BYTES]
    thread_count = min(sum(len(item.raw) for item in large_items) // BYTES_PER_THREAD, MAX_MEASURING_THREADS)
    if thread_count > 1:
        executor = DaemonThreadExecutor("trimtab-measure")
        wait([executor.submit(measure_items, large_items[index::thread_count]) for index in range(thread_count)])
    return measure_items(items)  # the size of each large item is now cached


def add_signal_inputs(state: RequestState, monitor: CallMonitor) -> RequestState:
    """Give the engine what the previous calls showed: the state of the prompt cache, and any mitigation that is due."""
    return replace(
        state,
        cache_timing=monitor.cache_timing,
        repeated_prefix=find_repeated_prefix(monitor),
        forced_trim="compact" if monitor.mitigation == "trim" else state.forced_trim,
        cache_salt=secrets.token_hex(4) if monitor.mitigation == "reset" else None,
    )
