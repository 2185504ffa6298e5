"""Times every interface except the model call, over a small store and a large one.

    python -m tests.bench.interfaces DIRECTORY

The stores have 1,000 and 100,000 calls; 10,000 is assumed to be typical. They are filled from the conversations in
DIRECTORY, as in the `dashboard` benchmark. That is slow, so --stores keeps them. Only copies are measured and modified.
The table has the milliseconds of the first use, and the median of the later ones.
"""

import asyncio
import contextlib
import itertools
import json
import os
import random
import re
import resource
import shlex
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import aiohttp
import click
from aiohttp import web
from mcp import Client, StdioServerParameters

from tests.bench.datasets import directory_argument, load_turns, parse_turn
from tests.bench.player import fill_store
from tests.support.histories import TOOLS, make_assistant_message, make_user_message
from tests.support.provider import serve_handler
from tests.support.proxy import TRIMTAB_EXECUTABLE, serve_in_subprocess
from tests.support.recall import make_recall_message
from trimtab.cli import main as root_command
from trimtab.dashboard.app import PAGES
from trimtab.settings.source import SettingsSource
from trimtab.text.terms import split_words


class StoreSize(NamedTuple):
    call_count: int
    longest_call_count: int  # of one conversation


STORE_SIZES = {"small": StoreSize(1000, 200), "large": StoreSize(100_000, 2000)}
PARTS = ("help", "commands", "server", "mcp", "maintenance")
PROJECT = "p0"
QUERY_COUNT = 40
RECALL_TURN_COUNT = 200  # in the conversation that calls the recall tool

# Each placeholder is a value that differs between stores or between runs.
COMMANDS = """
completion bash
setup --json
doctor
status
status --json
status --line
status --conversation {conversation}
repeats
show {handle}
recall {handle}
recall {words} --conversation {conversation}
recall {words} --project {project}
recall {words}
recall /import.[a-z]+/ --project {project}
recall --mode touched --project {project}
memory save Always use port {number} for job{number}. --project {project}
memory list --project {project}
memory search port --project {project}
memory export memories.json --project {project}
memory import memories.json --project copy{number}
memory forget {memory}
memory workers
memory topics list --project {project}
memory topics show {topic} --project {project}
memory topics rename {topic} Name{number} --project {project}
memory topics split {topic} --project {project}
memory topics merge {topic} {last_topic} --project {project}
memory graph --project {project}
compact --conversation {conversation}
mode manual --conversation {conversation}
url --project {project}
keys create --project {project}
keys list
keys revoke {key}
index
dashboard --print-url
run -- true
"""
MAINTENANCE_COMMANDS = """
replay --demo --json
bundle bundle{number}.zip
store backup backup.db
store restore backup.db --data-dir restored
store prune --days 80
store erase {owner} --yes
"""
SINGLE_RUN_COMMANDS = ("replay", "store")  # they are slow, or leave nothing for a second run to do
PLACEHOLDER = re.compile(r"{(\w+)}")


class InterfaceBenchmark:
    """Times the interfaces of the store in `directory`, with a provider that responds immediately."""

    def __init__(self, directory, turns, run_count, uses_cpu_time):
        self.seconds_by_name = defaultdict(list)
        self._directory = directory
        self._turns = turns
        self._run_count = run_count
        self._uses_cpu_time = uses_cpu_time
        self._queries = generate_queries(turns)
        self._queued_messages = []  # the provider's next responses
        self._arrival_times = []  # of the provider's requests
        self._unique_numbers = itertools.count()

    async def run_parts(self, parts):
        methods = {
            "help": self._time_help,
            "commands": lambda: self._time_commands(COMMANDS),
            "server": self._time_server,
            "mcp": self._time_mcp,
            "maintenance": lambda: self._time_commands(MAINTENANCE_COMMANDS),
        }
        async with serve_handler(self._handle_request) as upstream:
            self._write_config(upstream)
            await self._run_trimtab("index")
            for part in PARTS:
                if part in parts:
                    await methods[part]()

    def _write_config(self, upstream):
        os.environ |= dict.fromkeys(("HOME", "XDG_CONFIG_HOME", "XDG_CACHE_HOME"), str(self._directory))
        lines = [f'data_dir = "{self._directory / "data"}"', f'upstream = "{upstream}"', "[upstreams]"]
        lines += [f'{name} = "{upstream}"' for name in ("ollama", "llamacpp", "vllm", "lmstudio")]
        config_path = SettingsSource().path
        config_path.parent.mkdir(parents=True)
        config_path.write_text("\n".join(lines))

    async def _handle_request(self, request):
        self._arrival_times.append(time.perf_counter())
        await request.read()
        if request.method == "GET":
            return web.json_response({"data": [{"id": "m", "max_model_len": 32_768}]})
        message = self._queued_messages.pop(0) if self._queued_messages else make_assistant_message("Done.")
        return web.json_response({"choices": [{"message": message, "finish_reason": "stop"}]})

    @contextlib.contextmanager
    def _time_block(self, name, get_time=time.perf_counter):
        start_time = get_time()
        yield
        self.seconds_by_name[name].append(get_time() - start_time)

    async def _run_process(self, *command):
        process = await asyncio.create_subprocess_exec(
            *command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.PIPE, cwd=self._directory
        )
        stdout, stderr = await process.communicate()
        if process.returncode:
            raise click.ClickException(f"{shlex.join(command)} failed: {(stderr or stdout).decode()}")
        return stdout.decode().strip()

    async def _run_trimtab(self, *arguments):
        return await self._run_process(TRIMTAB_EXECUTABLE, *arguments)

    async def _time_process(self, name, *command):
        with self._time_block(name, get_child_cpu_seconds if self._uses_cpu_time else time.perf_counter):
            await self._run_process(*command)

    async def _query_project(self, *arguments):
        return json.loads(await self._run_trimtab(*arguments, "--project", PROJECT, "--json"))

    async def _resolve_placeholder(self, name):
        """Return the value of the placeholder `name`, creating the object that it names if necessary."""
        match name:
            case "key" | "owner":
                key = await self._run_trimtab("keys", "create", "--owner", "ann")
                return key if name == "key" else "ann"
            case "memory":
                return (await self._query_project("memory", "list"))[0]["id"]
            case "topic" | "last_topic":
                topics = await self._query_project("memory", "topics", "list")
                return topics[0 if name == "topic" else -1]["id"]
            case "conversation" | "handle":
                return (await self._query_project("status"))["latest_calls"][0][name]
            case "number":
                return next(self._unique_numbers)
        return {"words": self._queries[0], "project": PROJECT}[name]

    async def _time_commands(self, commands):
        for command in commands.strip().splitlines():
            label = PLACEHOLDER.sub(lambda match: match[1].upper(), command)
            for _ in range(1 if command.startswith(SINGLE_RUN_COMMANDS) else self._run_count):
                names = dict.fromkeys(PLACEHOLDER.findall(command))
                values = {name: await self._resolve_placeholder(name) for name in names}
                arguments = [argument.format(**values) for argument in command.split()]
                await self._time_process(f"`trimtab {label}`", TRIMTAB_EXECUTABLE, *arguments)

    async def _time_help(self):
        for _ in range(self._run_count):
            await self._time_process("Python alone", sys.executable, "-c", "")
            for module in ("trimtab.cli", "trimtab.server.serve"):
                await self._time_process(f"`import {module}`", sys.executable, "-c", f"import {module}")
            for path in iter_group_paths(root_command):
                label = " ".join(["trimtab", *path, "--help"])
                await self._time_process(f"`{label}`", TRIMTAB_EXECUTABLE, *path, "--help")

    async def _time_server(self):
        async with aiohttp.ClientSession(raise_for_status=True) as http, contextlib.AsyncExitStack() as stack:
            for _ in range(self._run_count):
                await stack.aclose()
                with self._time_block("`trimtab serve`, until it listens"):
                    proxy = await stack.enter_async_context(serve_in_subprocess(self._directory / "data", http))
            for _ in range(self._run_count):
                await self._time_process(
                    "`trimtab run -- true`, beside `serve`", TRIMTAB_EXECUTABLE, "run", "--", "true"
                )
            await self._time_routes(proxy)
            await self._time_recall_tool(proxy)

    async def _time_routes(self, proxy):
        token = (await self._run_trimtab("dashboard", "--print-url")).partition("token=")[2]
        headers = {"Authorization": f"Bearer {token}"}

        async def send_request(path, **fields):
            params = {"project": f"local/{PROJECT}"} if path.endswith(("memory", "topics", "graph")) else None
            async with proxy.http.request(
                "POST" if fields else "GET", proxy.url + path, params=params, headers=headers, json=fields or None
            ) as response:
                return await (response.content.readline() if path == "/api/events" else response.read())

        async def time_route(route, run_count, path_id=None, **fields):
            for _ in range(run_count):
                with self._time_block(f"`{route}`"):
                    await send_request(route.format(id=path_id), **fields)

        conversations = json.loads(await send_request("/api/conversations"))["conversations"]
        conversation = max(conversations, key=lambda row: row["calls"])["conversation"]
        call = json.loads(await send_request(f"/api/conversations/{conversation}"))["latest"]
        await self._resolve_placeholder("topic")  # otherwise the first request would start a process to build topics
        for page in PAGES:
            await time_route(f"/api{page or '/overview'}", 2 * self._run_count, get_page_id(page, call))
        for route in ("/api/events", "/metrics", "/healthz", "/readyz"):
            await time_route(route, 2 * self._run_count)

        rows = json.loads(await send_request(f"/api/calls/{call['id']}"))["rows"]
        for action, fields in {
            "pin": {"message": rows[-1]["received"][0]["link"]},
            "compact": {},
            "rewind": {},
            "mode": {"mode": "manual"},
            "save_memory": {"project": f"local/{PROJECT}", "text": "Never deploy on Fridays."},
        }.items():
            await time_route(f"/api/actions/{action}", self._run_count, call=call["id"], **fields)
        await time_route("/api/actions/delete_conversation", 1, id=conversation)
        await time_route("/api/bundle", 1)

    async def _time_recall_tool(self, proxy):
        """Measure from the model's tool call until the provider receives the result."""
        history = [make_user_message("The task."), *parse_turn(b",".join(self._turns[:RECALL_TURN_COUNT]))]
        headers = {"x-trimtab-key": await self._run_trimtab("keys", "create", "--project", PROJECT)}
        for scope in ("conversation", "project"):
            for query in self._queries:
                self._queued_messages = [make_recall_message(query=query, scope=scope)]
                new_messages = [make_assistant_message("So."), make_user_message(f"{next(self._unique_numbers)}.")]
                await proxy.send_chat([*history, *new_messages], headers=headers, tools=TOOLS)
                call_time, result_time = self._arrival_times[-2:]
                self.seconds_by_name[f"The recall tool, over a {scope}"].append(result_time - call_time)

    async def _time_mcp(self):
        arguments = ["mcp", "--project", PROJECT]
        server = StdioServerParameters(command=TRIMTAB_EXECUTABLE, args=arguments, env=dict(os.environ))

        async def call_tool(name, **arguments):
            with self._time_block(f"MCP `{name}`"):
                result = await client.call_tool(name, arguments)
            assert not result.is_error, result
            return result.content[0].text

        async with contextlib.AsyncExitStack() as stack:
            for _ in range(self._run_count):
                await stack.aclose()
                with self._time_block("`trimtab mcp`, until it lists its tools"):
                    client = await stack.enter_async_context(Client(server))
                    await client.list_tools()
            await asyncio.sleep(2)  # no model calls a tool sooner
            for query in self._queries:
                await call_tool("recall", query=query)
            for index in range(2 * self._run_count):
                await call_tool("memory_save", text=f"Always call task{index} first.")
                await call_tool("memory_list")
                await call_tool("memory_search", query="task")
                await call_tool("memory_import", exported=await call_tool("memory_export"))


def get_page_id(page, call):
    """Return the value of `{id}` in the dashboard route `page` that leads to the record `call`, or None."""
    ids = {"conversations": call["conversation"], "calls": call["id"], "messages": call["handle"]}
    return ids.get(page.removeprefix("/").partition("/")[0])


def generate_queries(turns):
    """Return runs of 2 to 10 consecutive words from `turns`."""
    word_lists = []
    for turn in turns[::5]:
        contents = (message.get("content") for message in parse_turn(turn))
        words = split_words(" ".join(content[:3000] for content in contents if isinstance(content, str)))
        if len(words) > 30:
            word_lists.append(words)
    rng = random.Random(0)
    starts = [(words, rng.randrange(len(words) - 10)) for words in rng.choices(word_lists, k=QUERY_COUNT)]
    return [" ".join(words[start : start + rng.randint(2, 10)]) for words, start in starts]


def get_child_cpu_seconds():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def iter_group_paths(group, path=()):
    """Yield the command path of `group` and of each group in it."""
    yield path
    for name in group.list_commands(None):
        if isinstance(command := group.get_command(None, name), click.Group):
            yield from iter_group_paths(command, (*path, name))


def format_cells(seconds):
    first, *later = (value * 1000 for value in seconds)
    return f"{first:,.0f} | " + (f"{statistics.median(later):,.0f}" if later else "")


@click.command(help=__doc__)
@directory_argument
@click.option(
    "--stores", "stores_directory", type=click.Path(path_type=Path), help="Keep the stores `small` and `large` here."
)
@click.option("--store", "store_names", type=click.Choice(STORE_SIZES), multiple=True, default=tuple(STORE_SIZES))
@click.option("--part", "parts", type=click.Choice(PARTS), multiple=True, default=PARTS)
@click.option("--runs", "run_count", default=4, help="How many times to run each command.")
@click.option("--cpu", "uses_cpu_time", is_flag=True, help="Report the CPU time of commands, for a busy machine.")
def main(directory, stores_directory, store_names, parts, run_count, uses_cpu_time):
    turns = load_turns(directory)
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has its bytecode
    for name in [name for name in os.environ if name.startswith("TRIMTAB_")]:
        del os.environ[name]
    results = []
    for name in store_names:
        with tempfile.TemporaryDirectory() as temporary_directory:
            store_directory = Path(stores_directory or temporary_directory, name)
            if not store_directory.exists():
                asyncio.run(fill_store(store_directory, turns, *STORE_SIZES[name]))
            shutil.copytree(store_directory, Path(temporary_directory, "data"))
            os.sync()  # otherwise the first fsync would wait for the whole copy
            benchmark = InterfaceBenchmark(Path(temporary_directory), turns, run_count, uses_cpu_time)
            asyncio.run(benchmark.run_parts(parts))
        results.append(benchmark.seconds_by_name)
    columns = (f" {STORE_SIZES[name].call_count:,} calls: first | Later |" for name in store_names)
    click.echo("| Interface |" + "".join(columns))
    click.echo("|---|" + "--:|--:|" * len(store_names))
    for name in results[0]:
        click.echo(f"| {name} | {' | '.join(format_cells(result[name]) for result in results)} |")


if __name__ == "__main__":
    main()
