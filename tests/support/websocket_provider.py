"""Serves a mock provider's Responses API over WebSocket as well as over HTTP."""

import contextlib
import json
from dataclasses import dataclass, field
from types import SimpleNamespace

from aiohttp import web

from tests.support.provider import MockProvider, UpstreamRequest, serve_handler
from tests.support.stored_responses import StoredResponses

NOT_FOUND_ERROR = {"type": "invalid_request_error", "code": "previous_response_not_found", "message": "Not found."}


@dataclass
class WebSocketProvider:
    """A response that is not stored can be continued only on its connection, and only until the next request."""

    provider: MockProvider
    api_format: StoredResponses
    url: str = ""
    handshakes: list = field(default_factory=list)  # the headers of each
    websockets: list = field(default_factory=list)
    queued_handlers: list = field(default_factory=list)  # each takes a WebSocket, and answers one request on it
    not_found_count: int = 0

    async def handle_request(self, http_request):
        if "Upgrade" not in http_request.headers:
            return await self.provider.handle(http_request)
        self.handshakes.append(http_request.headers)
        websocket = web.WebSocketResponse(max_msg_size=0)
        websocket.headers["x-reasoning-included"] = "true"
        await websocket.prepare(http_request)
        self.websockets.append(websocket)
        conversations = self.api_format.conversations
        unstored = {}  # the history of the latest response, by its id
        async for message in websocket:
            if self.queued_handlers:
                await self.queued_handlers.pop(0)(websocket)
                continue
            conversations |= unstored
            events = await self._generate_events(http_request, message.data.encode())
            for response_id in unstored:
                del conversations[response_id]
            response = events[-1].get("response")
            unstored = {response["id"]: conversations.pop(response["id"])} if response and not response["store"] else {}
            for event in events:
                await websocket.send_json(event)
        return websocket

    async def _generate_events(self, http_request, raw):
        request = UpstreamRequest("WEBSOCKET", http_request.path, http_request.headers, raw, api_format=self.api_format)
        assert request.body["type"] == "response.create"
        previous_id = request.body.get("previous_response_id")
        if previous_id not in (None, *self.api_format.conversations):
            self.not_found_count += 1
            return [{"type": "error", "status": 400, "error": NOT_FOUND_ERROR}]
        self.provider.calls.append(request)
        request.body["stream"] = True
        response = await self.provider.complete(SimpleNamespace(path=http_request.path), request)
        if response.status != 200:
            return [{"type": "error", "status": response.status} | json.loads(response.body)]
        lines = response.body.splitlines()
        return [json.loads(line.removeprefix(b"data: ")) for line in lines if line.startswith(b"data: ")]


@contextlib.asynccontextmanager
async def serve_websocket_provider(provider, api_format):
    websocket_provider = WebSocketProvider(provider, api_format)
    async with serve_handler(websocket_provider.handle_request, handler_cancellation=True) as websocket_provider.url:
        yield websocket_provider
