"""Relays a paid request that is not a model call, such as for embeddings, under its owner's limits."""

import contextlib

from aiohttp import web

from trimtab.prompts.prompt import Call
from trimtab.runtime.core import Runtime
from trimtab.runtime.headers import build_upstream_headers, filter_forwarded_headers
from trimtab.runtime.metering import create_metered_transport
from trimtab.runtime.transport import Route, Transport


async def relay_metered_request(
    runtime: Runtime, transport: Transport, request: web.BaseRequest, route: Route, call: Call
) -> web.StreamResponse:
    """Send `call.body` as JSON, so that the upstream parses the same fields as were checked."""
    transport = await create_metered_transport(runtime, call, route, transport)
    headers = build_upstream_headers(request.headers, route.credentials, "content-length", "content-encoding")
    headers.update({"Content-Type": "application/json", "Accept-Encoding": "identity"})
    with contextlib.closing(await transport.send_request("POST", route, headers, call.body)) as upstream:
        chunks = []
        while chunk := await upstream.read_chunk():
            chunks.append(chunk)
    response_headers = filter_forwarded_headers(upstream.headers, "content-length", "content-encoding")
    response_headers["x-trimtab-action"] = "pass"
    return web.Response(status=upstream.status, headers=response_headers, body=b"".join(chunks))
