"""The built image, the compose files, nginx and the rolling upgrade. See `container_engine` for what is simulated."""

import asyncio
import contextlib
import itertools
import json
import os
import shutil
import ssl
import subprocess
from collections import Counter

import aiohttp
import pytest
import trustme
from aiohttp.test_utils import RawTestServer

from tests.real import container_engine
from tests.real.container_engine import HOST_ADDRESS, REPOSITORY, Engine, build_image
from tests.support.api_formats import encode_chunk
from tests.support.histories import list_request_histories, make_session, make_user_message
from tests.support.provider import MockProvider, serve_handler, start_stream
from tests.support.proxy import CHAT_PATH, wait_until
from trimtab.store.schema import REVISION

pytestmark = pytest.mark.container

RELEASED_COMMIT = "1393f77"
PROVIDER_PORT = 9000
WINDOW = 8192
CLIENT_COUNT = 4  # of each kind
CHUNK_COUNT = 10
CHUNK_INTERVAL_SECONDS = 0.2
CALL_INTERVAL_SECONDS = 0.2
NEXT_MIGRATION = f"""
from alembic import op
revision, down_revision = "9999", "{REVISION}"
def upgrade():
    op.execute("ALTER TABLE calls ADD COLUMN extra TEXT")
    op.execute("SELECT pg_sleep(7)")  # longer than the replicas wait for a lock
    op.execute("ALTER TABLE keys ADD COLUMN extra TEXT")
"""


@pytest.fixture(scope="module")
def image():
    container_engine.create_base_image()
    yield build_image("trimtab", REPOSITORY, "--build-arg=EXTRAS=embed,otel")
    container_engine.run_buildah("rmi", "--all", "--force")


def derive_image(tag, context, base_image, *commands):
    lines = [
        f"FROM {base_image}",
        "USER root",
        "COPY . /src",
        *(f"RUN {command}" for command in commands),
        "USER 10001",
    ]
    (context / "Dockerfile").write_text("\n".join(lines))
    return build_image(tag, context)


def build_released_image(image, context):
    if subprocess.run(["git", "archive", "--output", context / "src.tar", RELEASED_COMMIT], cwd=REPOSITORY).returncode:
        pytest.skip(f"This clone lacks the commit {RELEASED_COMMIT}.")
    install = "pip --python /opt/trimtab uninstall --yes trimtab && pip --python /opt/trimtab install /src/release"
    return derive_image("released", context, image, f"tar -xf /src/src.tar --one-top-level=/src/release && {install}")


def build_next_image(image, context):
    (context / "9999_next.py").write_text(NEXT_MIGRATION)
    command = """cd /opt/trimtab/lib/*/site-packages/trimtab/store && cp /src/9999_next.py migrations/versions"""
    return derive_image("next", context, image, f"""{command} && echo 'REVISION = "9999"' >> schema.py""")


class Deployment:
    """The services of the compose files in front of a mock provider, and a client for the balancer."""

    def __init__(self, directory, uses_tls=False):
        self.directory = directory
        self.config_directory = shutil.copytree(REPOSITORY / "config", directory / "config")
        self.provider = MockProvider(window=WINDOW)
        self.stream_counts = Counter()
        self.url, self.tls_context = "http://127.0.0.1:8787", ssl.create_default_context()
        variables = {"POSTGRES_PASSWORD": "made-up", "TRIMTAB_WINDOW": WINDOW}
        variables["TRIMTAB_UPSTREAM"] = f"http://{HOST_ADDRESS}:{PROVIDER_PORT}"
        self.compose_files = ["compose.yaml"]
        if uses_tls:
            authority = trustme.CA()
            authority.configure_trust(self.tls_context)
            certificate = authority.issue_cert("127.0.0.1")
            variables |= {"TLS_CERTIFICATE": directory / "chain.pem", "TLS_KEY": directory / "key.pem"}
            certificate.cert_chain_pems[0].write_to_path(variables["TLS_CERTIFICATE"])
            certificate.private_key_pem.write_to_path(variables["TLS_KEY"])
            self.url = "https://127.0.0.1:8443"
            self.compose_files.append("compose.tls.yaml")
        (self.config_directory / ".env").write_text("".join(f"{name}={value}\n" for name, value in variables.items()))

    @contextlib.asynccontextmanager
    async def run(self, image, **shell_variables):
        services = container_engine.resolve_compose_files(self.config_directory, self.compose_files, shell_variables)
        self.engine = Engine(self.directory, services, image)
        async with contextlib.AsyncExitStack() as stack:
            stack.enter_context(container_engine.enter_private_network())
            await stack.enter_async_context(
                RawTestServer(self._handle_upstream_request, host=HOST_ADDRESS, port=PROVIDER_PORT)
            )
            await stack.enter_async_context(self.engine.run_services())
            connector = aiohttp.TCPConnector(ssl=self.tls_context)
            self.http = await stack.enter_async_context(aiohttp.ClientSession(self.url, connector=connector))
            self.key = await self.run_command("one", "keys", "create", "--owner", "member")
            yield self

    async def run_command(self, replica, *arguments):
        exit_status, output = await self.engine.containers[replica].execute_command("trimtab", *arguments)
        assert exit_status == 0, output
        return output

    async def _handle_upstream_request(self, request):
        if not (stream_id := request.headers.get("x-stream-id")):
            return await self.provider.handle(request)
        self.stream_counts[stream_id] += 1
        await request.read()
        response = await start_stream(request)
        for _ in range(CHUNK_COUNT):
            await response.write(encode_chunk({"content": "word "}))
            await asyncio.sleep(CHUNK_INTERVAL_SECONDS)
        await response.write(encode_chunk({}, "stop"))
        return response

    async def send_chat(self, messages, client_id=0, headers=None, **fields):
        """Return the status and the body. The balancer chooses a replica by `client_id`."""
        headers = {"x-trimtab-key": self.key, "Authorization": f"Bearer client-{client_id}", **(headers or {})}
        body = {"model": "m", "messages": messages, **fields}
        try:
            async with self.http.post(CHAT_PATH, json=body, headers=headers) as response:
                return response.status, await response.text()
        except aiohttp.ClientError as error:
            return None, repr(error)

    async def send_plain_calls(self, client_id, outcomes, stop_event):
        """Continue conversations that outgrow the window, so that the replicas share their trims."""
        for index in itertools.count():
            session = make_session(60)
            session[1] = make_user_message(f"Task {index} of client {client_id}.")
            for history in list_request_histories(session):
                status, text = await self.send_chat(history, client_id)
                outcomes["plain" if status == 200 else f"{status} {text}"] += 1
                if stop_event.is_set():
                    return
                await asyncio.sleep(CALL_INTERVAL_SECONDS)

    async def send_streamed_calls(self, client_id, outcomes, stop_event):
        for index in itertools.count():
            stream_id = f"{client_id}-{index}"
            messages, headers = [make_user_message(f"Stream {stream_id}.")], {"x-stream-id": stream_id}
            status, text = await self.send_chat(messages, client_id, headers, stream=True)
            outcomes["streamed" if text.count("word ") == CHUNK_COUNT else f"{status} {text}"] += 1
            if stop_event.is_set():
                return

    async def run_upgrade_script(self):
        async with serve_handler(self.engine.handle_docker_command) as url:
            env = {"PATH": f"{self.engine.install_docker_client(url)}:{os.defpath}"}
            script = await asyncio.create_subprocess_exec(self.config_directory / "upgrade.sh", env=env)
            assert await script.wait() == 0

    def query_store(self, query):
        return self.engine.postgres.execute(query, "trimtab")[0][0]


@pytest.mark.parametrize("direction", ["from the release", "to a later version, with TLS"])
async def test_a_rolling_upgrade_across_a_migration_fails_no_call(image, tmp_path, direction):
    context = tmp_path / "context"
    context.mkdir()
    if direction == "from the release":
        old_image, new_image, expected_revisions = build_released_image(image, context), image, ["0006", REVISION]
    else:
        old_image, new_image, expected_revisions = image, build_next_image(image, context), [REVISION, "9999"]
    outcomes, stop_event = Counter(), asyncio.Event()
    async with Deployment(tmp_path, uses_tls="TLS" in direction).run(old_image) as deployment:
        revisions = [deployment.query_store("SELECT * FROM alembic_version")]
        deployment.engine.next_image = new_image
        async with asyncio.TaskGroup() as clients:
            for client_id in range(CLIENT_COUNT):
                clients.create_task(deployment.send_plain_calls(client_id, outcomes, stop_event))
                clients.create_task(deployment.send_streamed_calls(CLIENT_COUNT + client_id, outcomes, stop_event))
            await wait_until(lambda: outcomes["streamed"] >= CLIENT_COUNT, timeout_seconds=120)
            await deployment.run_upgrade_script()
            stop_event.set()
        print(dict(outcomes))
        assert outcomes.keys() == {"plain", "streamed"}
        assert [*revisions, deployment.query_store("SELECT * FROM alembic_version")] == expected_revisions
        assert set(deployment.stream_counts.values()) == {1}
        assert [request.validation_error for request in deployment.provider.calls if request.validation_error] == []
        await wait_until(lambda: deployment.query_store("SELECT count(*) FROM calls") == outcomes.total(), 120)
        assert deployment.query_store("SELECT count(*) FROM calls WHERE action = 'trim'") > 0
        # A trim during the migration cannot be committed in time, which is recorded as the fault `store`.
        assert deployment.query_store("SELECT count(*) FROM calls WHERE fault != 'store'") == 0


async def test_the_documented_operations_work_in_the_containers(image, tmp_path):
    async with Deployment(tmp_path, uses_tls=True).run(image, TRIMTAB_RATE_LIMIT="2") as deployment:
        engine, http, volumes = deployment.engine, deployment.http, tmp_path / "volumes"
        statuses = [(await deployment.send_chat([make_user_message("Hello.")]))[0] for _ in range(6)]
        assert (statuses[0], statuses[-1]) == (200, 429)

        for arguments in (["store", "backup", "copy.db"], ["store", "backup"], ["bundle"], ["doctor"]):
            await deployment.run_command("one", *arguments)
        assert sorted(path.suffix for path in (volumes / "backups").iterdir()) == [".db", ".db", ".zip"]

        admin_key = await deployment.run_command("one", "keys", "create", "--admin", "--name", "operator")
        headers = {"Authorization": f"Bearer {admin_key}"}
        async with http.post("/api/actions/settings", data={"preset": "thrifty"}, headers=headers) as response:
            assert response.status == 200, await response.text()
        assert "thrifty" in (volumes / "settings/config.toml").read_text()
        for replica in engine.containers:
            findings = json.loads(await deployment.run_command(replica, "doctor", "--json"))
            assert findings[0]["text"] == "/data/.config/trimtab/config.toml"

        websocket_headers = {"x-trimtab-key": await deployment.run_command("one", "keys", "create")}
        async with http.ws_connect("/v1/responses", headers=websocket_headers) as websocket:
            await websocket.send_json({"type": "response.create", "model": "m", "input": "Hello."})
            assert (await websocket.receive_json())["type"] == "response.created"

        one = engine.containers["one"]
        assert await one.execute_command("python", "-c", "import onnxruntime, opentelemetry.sdk, tokenizers") == (0, "")
        variables = ["TRIMTAB_LEND=openai", "TRIMTAB_KEY_OPENAI=sigv4:us-east-1"]
        _, output = await one.execute_command("env", *variables, "trimtab", "serve", "--port", "0")
        assert "--build-arg EXTRAS=bedrock" in output
