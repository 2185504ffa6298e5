"""A substitute for the Docker engine, for machines that cannot run one.

Buildah builds the real Dockerfile, on the base that `.ci/build-base-image` creates. Docker Compose resolves the real
compose files. Each replica runs in its image, with its own network namespace and a new address on a bridge, and a DNS
server answers at Docker's address. nginx and PostgreSQL are the programs on PATH, not their images.
"""

import asyncio
import contextlib
import itertools
import json
import os
import shutil
import signal
import socket
import struct
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from aiohttp import web

from tests.support import postgres

REPOSITORY = Path(__file__).parents[2]
CACHE_DIRECTORY = REPOSITORY / ".cache"
BUILDAH = [
    *("buildah", "--storage-driver", "overlay"),
    *("--root", str(CACHE_DIRECTORY / "images"), "--runroot", str(CACHE_DIRECTORY / "images-run")),
]
SUBNET_PREFIX = "10.77.0."
HOST_ADDRESS = f"{SUBNET_PREFIX}1"
DNS_ADDRESS = ("127.0.0.11", 53)
START_TIMEOUT_SECONDS = 180
POLL_SECONDS = 0.1
DOCKER_CLIENT = """#!{python} -I
import http.client, json, sys
connection = http.client.HTTPConnection("127.0.0.1", {port})
connection.request("POST", "/", json.dumps(sys.argv[1:]))
sys.exit(connection.getresponse().status != 200)
"""


def run_program(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout[-2000:] + result.stderr[-2000:]
    return result.stdout.strip()


def run_buildah(*arguments):
    return run_program(*BUILDAH, *arguments)


def create_base_image():
    container = run_buildah("from", "scratch")
    run_buildah("add", container, CACHE_DIRECTORY / "base-image", "/")
    variables = ("PATH=/opt/python/bin:/usr/sbin:/usr/bin", "PIP_CERT=/etc/ssl/certs/ca-certificates.crt")
    run_buildah("config", *(f"--env={variable}" for variable in variables), container)
    run_buildah("commit", "--rm", container, "python:3.14-slim")


def build_image(tag, context, *options):
    run_buildah("build", "--isolation=chroot", "--format=docker", "--pull-never", f"--tag={tag}", *options, context)
    return tag


def resolve_compose_files(config_directory, filenames, variables):
    """Return the services that Docker Compose derives from the files, the `.env` beside them and `variables`."""
    options = [f"--file={config_directory / name}" for name in filenames]
    env = {"PATH": os.environ["PATH"], **variables}
    return json.loads(run_program("docker-compose", *options, "config", "--format=json", env=env))["services"]


@contextlib.contextmanager
def enter_private_network():
    """Move this thread, and the processes that it starts, to a network with only loopback and a bridge."""
    with Path("/proc/thread-self/ns/net").open() as original_namespace:
        os.unshare(os.CLONE_NEWNET)
        try:
            run_ip_commands(
                "link set lo up", "link add bridge0 up type bridge", f"address add {HOST_ADDRESS}/24 dev bridge0"
            )
            run_ip_commands("link set bridge0 address 02:00:00:00:00:01")  # or it would change with the bridge's ports
            yield
        finally:
            os.setns(original_namespace, os.CLONE_NEWNET)


def run_ip_commands(*commands, namespace=None):
    run_program("ip", *(["-netns", namespace] if namespace else []), "-batch", "-", input="\n".join(commands))


@contextlib.contextmanager
def run_postgres(environment):
    """Run PostgreSQL as its image does with `environment`."""
    user, password = environment["POSTGRES_USER"], environment["POSTGRES_PASSWORD"]
    with postgres.run_server() as server:
        server.execute(f"CREATE USER {user} PASSWORD '{password}'")
        server.execute(f"CREATE DATABASE {user} OWNER {user}")
        server.run_program("pg_ctl", "-D", server.directory, "stop")
        with (server.directory / "pg_hba.conf").open("a") as rules:
            rules.write(f"host all all {HOST_ADDRESS}/24 scram-sha-256\n")
        server.host, server.port = "0.0.0.0", 5432
        server.start()
        yield server


class DnsServer(asyncio.DatagramProtocol):
    def __init__(self, containers):
        self._containers = containers

    def connection_made(self, transport):
        self._transport = transport

    def datagram_received(self, query, client_address):
        question = query[12 : query.index(b"\0", 12) + 5]
        container = self._containers.get(question[1 : 1 + question[0]].decode())
        answer = b""
        if container and question.endswith(b"\0\1\0\1"):  # an A record
            answer = struct.pack("!HHHIH", 0xC00C, 1, 1, 600, 4) + socket.inet_aton(container.address)
        header = struct.pack("!HHHHH", 0x8180 if container else 0x8183, 1, bool(answer), 0, 0)
        self._transport.sendto(query[:2] + header + question + answer, client_address)


@dataclass
class Container:
    id: str
    address: str
    command_prefix: list[str]
    config: dict  # the image's
    process: asyncio.subprocess.Process | None = None

    async def execute_command(self, *command):
        """Return the exit status and the output of `command`, as `docker exec` would."""
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        process = await asyncio.create_subprocess_exec(*self.command_prefix, *command, **streams)
        output, _ = await process.communicate()
        return process.returncode, output.decode().strip()

    def send_signal(self, number):
        """Signal the entry point, which is the first descendant that is not Buildah."""
        process_id = self.process.pid
        while b"buildah" in Path(f"/proc/{process_id}/cmdline").read_bytes():
            paths = Path(f"/proc/{process_id}/task").glob("*/children")
            if not (child_ids := " ".join(path.read_text() for path in paths).split()):
                break
            process_id = int(child_ids[0])
        os.kill(process_id, number)


class Engine:
    """Runs the replicas and the balancer of `services`. `docker compose build` replaces `image` with `next_image`."""

    def __init__(self, directory, services, image):
        self.directory = directory
        self.services = services
        self.image = self.next_image = image
        self.containers = {}
        self._address_numbers = itertools.count(2)

    @contextlib.asynccontextmanager
    async def run_services(self):
        async with contextlib.AsyncExitStack() as stack:
            self.postgres = stack.enter_context(run_postgres(self.services["postgres"]["environment"]))
            loop = asyncio.get_running_loop()
            dns_transport, _ = await loop.create_datagram_endpoint(lambda: DnsServer(self.containers), DNS_ADDRESS)
            stack.callback(dns_transport.close)
            for name in ("one", "two"):
                stack.push_async_callback(self.stop_replica, name, signal.SIGKILL)
                await self.start_replica(name)
            await asyncio.gather(*map(self.wait_until_healthy, self.containers))
            await stack.enter_async_context(self._run_balancer())
            yield self

    async def start_replica(self, name):
        service = self.services[name]
        options = ("--pull-never", f"--add-host=postgres:{HOST_ADDRESS}")
        container_id = await asyncio.to_thread(run_buildah, "from", *options, self.image)
        number = next(self._address_numbers)
        address, namespace = f"{SUBNET_PREFIX}{number}", f"trimtab-test-{os.getpid()}-{name}"
        run_ip_commands(
            f"netns add {namespace}", f"link add {name} up master bridge0 type veth peer eth0 netns {namespace}"
        )
        run_ip_commands("link set lo up", "link set eth0 up", f"address add {address}/24 dev eth0", namespace=namespace)
        command_prefix = [
            *("nsenter", f"--net=/run/netns/{namespace}", *BUILDAH, "run", "--isolation=chroot"),
            f"--workingdir={service['working_dir']}",
            *(f"--env={key}={value}" for key, value in service["environment"].items() if value is not None),
            *(f"--volume={self._get_volume(container_id, mount)}:{mount['target']}" for mount in service["volumes"]),
            *(container_id, "--"),
        ]
        config = json.loads(run_buildah("inspect", container_id))["Docker"]["config"]
        self.containers[name] = container = Container(container_id, address, command_prefix, config)
        with (self.directory / "replicas.log").open("ab") as log:
            container.process = await asyncio.create_subprocess_exec(
                *command_prefix, *config["Entrypoint"], *config["Cmd"], stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )

    def _get_volume(self, container_id, mount):
        """As in Docker, a new volume starts as a copy of the image's directory."""
        path = self.directory / "volumes" / mount["source"]
        if not path.exists():
            path.parent.mkdir(exist_ok=True)
            image_path = Path(run_buildah("mount", container_id) + mount["target"])
            run_program("cp", "--archive", image_path, path)
        return path

    async def wait_until_healthy(self, name):
        container = self.containers[name]
        async with asyncio.timeout(START_TIMEOUT_SECONDS):
            while True:
                assert container.process.returncode is None, (self.directory / "replicas.log").read_text()[-2000:]
                with contextlib.suppress(OSError):
                    _, writer = await asyncio.open_connection(container.address, 8787)
                    writer.close()
                    break
                await asyncio.sleep(POLL_SECONDS)
        _, health_command = container.config["Healthcheck"]["Test"]
        assert await container.execute_command("sh", "-c", health_command) == (0, "")

    async def stop_replica(self, name, signal_number=signal.SIGTERM):
        """Return its exit status. Its name resolves until it has exited, and its address then stops answering."""
        if not (container := self.containers.get(name)):
            return None
        if container.process.returncode is None:
            container.send_signal(signal_number)
        exit_status = await container.process.wait()
        del self.containers[name]
        run_ip_commands(f"link delete {name}", f"netns delete trimtab-test-{os.getpid()}-{name}")
        await asyncio.to_thread(run_buildah, "rm", container.id)
        return exit_status

    @contextlib.asynccontextmanager
    async def _run_balancer(self):
        root = self.directory / "balancer"
        for mount in self.services["balancer"]["volumes"]:
            target = Path(f"{root}{mount['target']}")
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(mount["source"], target)
        (root / "var/tmp/nginx").mkdir(parents=True)
        directives = f"daemon off; user root; pid {root}/nginx.pid;"
        process = await asyncio.create_subprocess_exec(
            "nginx", "-e", "stderr", "-p", root, "-c", root / "etc/nginx/nginx.conf", "-g", directives
        )
        try:
            while not (root / "nginx.pid").exists():
                assert process.returncode is None
                await asyncio.sleep(POLL_SECONDS)
            yield
        finally:
            with contextlib.suppress(ProcessLookupError):
                process.terminate()
            await process.wait()

    async def handle_docker_command(self, request):
        """Perform the `docker compose` commands of config/upgrade.sh."""
        plugin, subcommand, *arguments = await request.json()
        assert plugin == "compose"
        await asyncio.to_thread(run_program, "docker-compose", subcommand, *arguments, "--help")  # checks the flags
        if subcommand == "build":
            self.image = self.next_image
            return web.Response()
        assert subcommand == "up"
        assert {"--detach", "--no-deps"} <= set(arguments)
        names = [name for name in arguments if name in self.services]
        if "--no-recreate" not in arguments:
            assert set(await asyncio.gather(*map(self.stop_replica, names))) == {0}
            for name in names:
                await self.start_replica(name)
        if "--wait" in arguments:
            await asyncio.gather(*map(self.wait_until_healthy, names))
        return web.Response()

    def install_docker_client(self, server_url):
        """Return a directory with a `docker` program that sends its arguments to `server_url`."""
        path = self.directory / "bin/docker"
        path.parent.mkdir()
        path.write_text(DOCKER_CLIENT.format(python=sys.executable, port=server_url.rpartition(":")[2]))
        path.chmod(0o755)
        return path.parent
