"""Applies an owner's limits to each request that carries the server's API key, and charges the owner for it.

This wraps the `Transport`, below the request loop and its error boundary. Retries, internal tool rounds, summaries
and cache refreshes therefore all pass through it, and no mode or fallback skips it.
"""

import asyncio
import contextlib
import math
import time
from collections import deque
from collections.abc import Mapping
from fnmatch import fnmatchcase
from urllib.parse import parse_qs

from multidict import CIMultiDict

from trimtab.errors import CallError
from trimtab.formats.base import ApiFormat
from trimtab.formats.billing import BillingFields, parse_billing_fields
from trimtab.formats.envelope import parse_envelope
from trimtab.formats.framing import get_event_data
from trimtab.formats.items import ParsedResponse, Usage
from trimtab.history.reader import RawRequest
from trimtab.prompts.prompt import Call
from trimtab.runtime.core import Runtime
from trimtab.runtime.ownership import run_scan
from trimtab.runtime.spending import Reservation
from trimtab.runtime.transport import Route, Transport, UpstreamResponse
from trimtab.settings import OwnerLimits, Price
from trimtab.signals.trace import CallTrace
from trimtab.text.display import sanitize_label
from trimtab.tokens.catalogue import MAX_NAME_LENGTH
from trimtab.tokens.prices import compute_cost, is_price_estimated
from trimtab.tokens.sizes import Feature, measure_items, measure_text
from trimtab.upstreams import PURPOSE_HEADER

USAGE_WAIT_SECONDS = 1  # for which an abandoned response is still read, since its usage comes last
ASSUMED_TOKENS_PER_SECOND = 100  # of a response with no usage, whose reasoning may be invisible
ASSUMED_HISTORY_TOKENS = 100_000  # of a history that the provider holds
SIGNATURE_BYTES_PER_TOKEN = 6
UNKNOWN_TIER_MULTIPLIER = 2  # for a service tier that has no listed rates
MAX_MODEL_COUNT = 32

# A reservation assumes these.
BYTES_PER_TOKEN = 3
MAX_PROMPT_TOKENS = 1_000_000
DEFAULT_OUTPUT_TOKENS = 32_000


async def create_metered_transport(
    runtime: Runtime, call: Call, route: Route, transport: Transport
) -> MeteredTransport:
    """Return the transport for all requests of `call`. Raise `CallError` if its owner's limits forbid it."""
    await runtime.apply_external_changes()  # a refused call must see that a limit was raised
    api_format = call.api_format
    prefix = runtime.history_cache.find_shared_prefix(RawRequest(api_format, call.grant.scope, call.body))
    known_elements = prefix.history.envelope.elements[: prefix.element_count] if prefix else []
    envelope = await run_scan(lambda body: parse_envelope(body, api_format.history_field, known_elements), call.body)
    fields = parse_billing_fields(envelope, api_format)
    query_models = parse_qs(route.url.partition("?")[2]).get("model", [])
    models = dict.fromkeys(filter(None, (call.deployment, *query_models, *fields.models)))
    if len(models) + len(fields.tool_models) > MAX_MODEL_COUNT:
        raise CallError(400, "trimtab_too_many_models", f"A request may name at most {MAX_MODEL_COUNT} models.")
    metered_transport = MeteredTransport(runtime, call, fields._replace(models=list(models) or [""]), transport)
    metered_transport.check_limits()
    return metered_transport


class MeteredTransport:
    def __init__(self, runtime: Runtime, call: Call, fields: BillingFields, transport: Transport) -> None:
        self.runtime = runtime
        self.call = call
        self.fields = fields
        self._owner = call.grant.owner
        self._transport = transport

    @property
    def _limits(self) -> OwnerLimits:
        return self.runtime.settings.resolve_owner_limits(self._owner)

    @property
    def has_reached_cap(self) -> bool:
        return self.runtime.spending.has_reached_cap(self._owner, self._limits.spending_cap)

    def check_limits(self) -> None:
        """Raise `CallError` if the call names a forbidden model, or if it cannot be paid for under the cap."""
        patterns, cap = self._limits.allowed_models, self._limits.spending_cap
        for model in (*self.fields.models, *self.fields.tool_models):
            label = f"the model `{sanitize_label(model)}`" if model else "a request with no `model`"
            if patterns is not None and not any(fnmatchcase(model, pattern) for pattern in patterns):
                allowed = ", ".join(patterns) or "none"
                message = f"The owner `{self._owner}` may not use {label} on this Trimtab server. Allowed: {allowed}."
                raise CallError(400, "trimtab_model_not_allowed", message)
            if cap is not None and ((price := self._find_price(model)) is None or is_price_estimated(price)):
                message = (
                    f"The owner `{self._owner}` has a spending cap, and Trimtab knows no price for {label}. "
                    "The operator can set its `price` under `[models]`."
                )
                raise CallError(400, "trimtab_price_unknown", message)
        if cap is not None and self.fields.deferring_field:
            message = (
                f"The owner `{self._owner}` has a spending cap, so `{self.fields.deferring_field}` is not allowed: "
                "such a response reports no usage."
            )
            raise CallError(400, "trimtab_not_metered", message)
        self.runtime.spending.check_cap(self._owner, cap)

    async def send_request(
        self, method: str, route: Route, headers: CIMultiDict[str], body: bytes | None
    ) -> UpstreamResponse:
        if body is None or headers.get(PURPOSE_HEADER) == "discovery":  # a caller cannot set that header
            return await self._transport.send_request(method, route, headers, body)
        history_tokens = ASSUMED_HISTORY_TOKENS if self.fields.has_server_side_history else 0
        prompt_tokens = min(history_tokens + len(body) // BYTES_PER_TOKEN, MAX_PROMPT_TOKENS)
        max_usage = Usage(prompt_tokens, 0, self.fields.output_limit or DEFAULT_OUTPUT_TOKENS, prompt_tokens)
        ledger = self.runtime.spending
        reservation = await ledger.reserve_dollars(self._owner, self.compute_cost(max_usage), self._limits.spending_cap)
        meter = _RequestMeter(self, body, reservation)
        try:
            upstream = await self._transport.send_request(method, route, headers, body)
        except asyncio.CancelledError:  # the provider may have begun to generate
            ledger.start_settlement(meter.settle_with_estimate())
            raise
        except Exception:
            ledger.settle_reservation(reservation, 0)
            raise
        if upstream.status >= 300:
            ledger.settle_reservation(reservation, 0)
            return upstream
        return _MeteredResponse(upstream, meter, self)

    def compute_cost(self, usage: Usage, response_model: str = "") -> float:
        """Return the dollars for `usage`, at the price of the most expensive model that may have caused it."""
        if usage.cost_dollars is not None:
            return usage.cost_dollars
        cost = max(self._apply_price(self._find_price(model, response_model), usage) for model in self.fields.models)
        return cost + sum(self._apply_price(self._find_price(model), each) for model, each in usage.advisor_usages)

    def _apply_price(self, price: Price | None, usage: Usage) -> float:
        cost = compute_cost(price, usage, self.call.time)
        if cost is not None:
            return cost
        return UNKNOWN_TIER_MULTIPLIER * (compute_cost(price, usage._replace(service_tiers=()), self.call.time) or 0)

    def _find_price(self, model: str, response_model: str = "") -> Price | None:
        rules = self.runtime.settings.resolve_rules(model, self.call.grant.scope, None)
        names = (name[:MAX_NAME_LENGTH] for name in (response_model, model) if name)
        return rules.price or self.runtime.prices.find_price(self.call.upstream, *names)


class _RequestMeter:
    """Replaces the reservation of one request with its cost."""

    def __init__(self, transport: MeteredTransport, body: bytes, reservation: Reservation) -> None:
        self.response = ParsedResponse(text_chunks=deque(), reasoning_chunks=deque())  # these keep all output
        self._transport = transport
        self._body = body
        self._reservation = reservation
        self._start_time = time.monotonic()

    def settle_usage(self, usage: Usage | None) -> None:
        cost = self._transport.compute_cost(usage, self.response.model) if usage else 0
        self._transport.runtime.spending.settle_reservation(self._reservation, cost)

    async def settle_with_estimate(self) -> None:
        usage = Usage(len(self._body) // BYTES_PER_TOKEN, 0, 0)
        with CallTrace().error_boundary("spending"):
            usage = await asyncio.to_thread(self._estimate_usage, time.monotonic() - self._start_time)
        self.settle_usage(usage)

    def _estimate_usage(self, duration_seconds: float) -> Usage:
        """Complete the usage that was reported, if any. A prompt with no reported usage counts as uncached."""
        response, transport = self.response, self._transport
        usage = response.usage or Usage(0, 0, 0)
        visible_tokens = measure_text("".join([*response.text_chunks, *response.reasoning_chunks]))[Feature.TOKENS]
        timed_tokens = min(duration_seconds * ASSUMED_TOKENS_PER_SECOND, transport.fields.output_limit or math.inf)
        return usage._replace(
            prompt_tokens=usage.prompt_tokens or _estimate_prompt_tokens(self._body, transport.call.api_format),
            output_tokens=round(max(usage.output_tokens, visible_tokens, timed_tokens)),
            cost_dollars=None,
        )


def _estimate_prompt_tokens(body: bytes, api_format: ApiFormat) -> int:
    envelope = parse_envelope(body, api_format.history_field, [])
    size = measure_items(api_format.parse_item(body[start:end]) for start, end in envelope.elements)
    other_fields = envelope.replace_fields({api_format.history_field: b"[]"}) if envelope.elements else body
    size += measure_text(other_fields.decode(errors="replace"))
    signature_tokens = size[Feature.SIGNATURE_BYTES] / SIGNATURE_BYTES_PER_TOKEN
    history_tokens = ASSUMED_HISTORY_TOKENS if parse_billing_fields(envelope, api_format).has_server_side_history else 0
    return int(size[Feature.TOKENS] + size[Feature.ATTACHMENT_TOKENS] + signature_tokens + history_tokens)


class _MeteredResponse:
    """A successful `UpstreamResponse` that reads the usage from the bytes that pass through it."""

    def __init__(self, upstream: UpstreamResponse, meter: _RequestMeter, transport: MeteredTransport) -> None:
        self._upstream = upstream
        self._meter = meter
        self._ledger = transport.runtime.spending
        self._api_format, framing = transport.call.api_format, transport.call.framing
        media_type = upstream.headers.get("Content-Type", "").partition(";")[0].strip().lower()
        self._decoder = framing.create_decoder() if framing.is_stream(media_type) else None
        self._whole_body = bytearray()
        self._has_ended = False
        self._is_settling = False

    @property
    def status(self) -> int:
        return self._upstream.status

    @property
    def headers(self) -> Mapping[str, str]:
        return self._upstream.headers

    @property
    def is_at_eof(self) -> bool:
        return self._upstream.is_at_eof

    async def read_chunk(self) -> bytes:
        chunk = await self._upstream.read_chunk()
        if not self._has_ended:
            self._has_ended = not chunk
            with CallTrace().error_boundary("spending"):
                self._parse_chunk(chunk)
        if self._has_ended:
            self.close()  # now, so that the caller's next request sees the cost
        return chunk

    def close(self) -> None:
        if self._is_settling:
            return
        self._is_settling = True
        if self._has_ended and self._is_usage_final():
            self._upstream.close()
            self._meter.settle_usage(self._meter.response.usage)
        else:
            self._ledger.start_settlement(self._settle_after_wait())

    def _parse_chunk(self, chunk: bytes) -> None:
        if self._decoder:
            for data in filter(None, map(get_event_data, self._decoder.feed(chunk))):
                self._api_format.parse_response(self._meter.response, data)
        elif chunk:
            self._whole_body += chunk
        else:
            self._api_format.parse_response(self._meter.response, bytes(self._whole_body))

    def _is_usage_final(self) -> bool:
        """An error before any output is a rejection, which costs only what it reports."""
        response = self._meter.response
        if response.has_failed:
            return not response.has_output
        return bool(response.usage and response.usage.prompt_tokens) and (response.is_complete or not self._decoder)

    async def _settle_after_wait(self) -> None:
        with contextlib.closing(self._upstream), contextlib.suppress(CallError, TimeoutError):
            async with asyncio.timeout(USAGE_WAIT_SECONDS):
                while not self._has_ended:
                    await self.read_chunk()
        if self._is_usage_final():
            self._meter.settle_usage(self._meter.response.usage)
        else:
            await self._meter.settle_with_estimate()
