"""Runs the commands, and checks the examples and the links, in the README and the docs."""

import asyncio
import contextlib
import json
import os
import re
import shlex
import shutil
import tomllib
from pathlib import Path
from types import SimpleNamespace

import click
import pytest

from tests.support.commands import run_command
from tests.support.histories import make_session, make_user_message
from tests.support.proxy import serve_in_subprocess
from trimtab.admin.config import validate_settings
from trimtab.cli import main
from trimtab.replay import demo
from trimtab.settings.source import SettingsSource

REPOSITORY = Path(__file__).parent.parent
README = REPOSITORY / "README.md"
DOCS_PAGES = sorted(REPOSITORY.glob("docs/*.md"))
LOCAL_UPSTREAMS = ("ollama", "llamacpp", "vllm", "lmstudio")

CODE_BLOCK = re.compile(r"^(`{3,})(?P<language>\w*)\n(?P<text>.*?)^\1$", re.DOTALL | re.MULTILINE)
COMMAND_LINE = re.compile(r"^(?:\w+=\S+ )*(?:uv run |docker (?:compose )?exec \w+ |.* -- )?trimtab (.+)", re.MULTILINE)
PARSE_ONLY_COMMAND = re.compile(r"^run |^mcp|postgresql://")  # it needs an agent or a database server


def list_code_blocks(page, language):
    return [match["text"] for match in CODE_BLOCK.finditer(page.read_text()) if match["language"] == language]


def read_prose(page):
    return CODE_BLOCK.sub("", page.read_text())


def list_commands(page):
    """Return the arguments of each `trimtab` command in the shell blocks of `page`."""
    lines = COMMAND_LINE.findall("".join(list_code_blocks(page, "sh")).replace("\\\n", ""))
    return [shlex.split(line, comments=True) for line in lines]


def list_anchors(page):
    """Return the anchors that GitHub derives from the headings of `page`."""
    headings = re.findall(r"^#+ (.+)", read_prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def parametrize_pages(predicate):
    pages = [page for page in (README, *DOCS_PAGES) if predicate(page)]
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


def resolve_command(arguments):
    """Return the subcommand that `arguments` start with, and the remaining arguments."""
    command = main
    while isinstance(command, click.Group) and arguments and not arguments[0].startswith("-"):
        command = command.commands[arguments[0]]
        arguments = arguments[1:]
    return command, arguments


def check_command(*arguments):
    """Run a command that must succeed, and return its output."""
    result = run_command(*arguments)
    assert result.exit_code == 0, f"trimtab {shlex.join(arguments)}\n{result.output}"
    return result.stdout


def query_json(*arguments):
    return json.loads(check_command(*arguments, "--json"))


def substitute_placeholders(arguments):
    """Replace the example ids in `arguments` with ids from the store, and create the log files that they name."""
    line = shlex.join(arguments)
    if re.search(r"\bh:|--conversation", line):
        conversation = query_json("status")["latest_calls"][0]["conversation"]
        handles = [call["handle"] for call in query_json("status", "--conversation", conversation)["latest_calls"]]
        line = re.sub(r"\bh:[0-9a-f]{8}", lambda _: handles.pop(), line)
        line = re.sub(r"(?<=--conversation )\w+", conversation, line)
    if " t:" in line:
        topic_ids = [topic["id"] for topic in query_json("memory", "topics", "list")]
        line = re.sub(r"\bt:\w+", lambda _: topic_ids.pop(0), line)
    line = re.sub(r"\bm:\w+", lambda _: query_json("memory", "list")[-1]["id"], line)
    line = re.sub(r"(?<=revoke )ID", lambda _: query_json("keys", "list")[0]["id"], line)

    arguments = shlex.split(line)
    for index, argument in enumerate(arguments):
        if arguments[0] == "replay" and argument.endswith((".json", ".jsonl")):
            log_path = Path(argument.replace("*", "log")).expanduser()
            log_path.parent.mkdir(parents=True, exist_ok=True)
            log_path.write_text(json.dumps({"messages": make_session(1)}))
            arguments[index] = str(log_path)
    return arguments


@pytest.fixture(scope="module")
def demo_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("demo")
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(demo, "ENTITIES", demo.ENTITIES[:6])  # enough for every query in the pages
        asyncio.run(demo.populate_demo_store(str(directory)))
    return directory


@pytest.fixture
def data_directory(demo_directory, provider, tmp_path, monkeypatch):
    """Set up a user with a copy of the demo's store, its project `shop`, and the mock as every local upstream."""

    def raise_keyboard_interrupt(_seconds):
        raise KeyboardInterrupt

    async def skip_demo_store(directory):
        await asyncio.to_thread(Path(directory).mkdir, parents=True)

    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("PATH", os.defpath)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("trimtab.cli.options.get_project_name", lambda _root: demo.SHOP_PROJECT)
    monkeypatch.setattr("trimtab.cli.status.time", SimpleNamespace(sleep=raise_keyboard_interrupt))  # ends --watch
    monkeypatch.setattr(demo, "ENTITIES", demo.ENTITIES[:1])  # tests/cli/test_replay.py replays the whole demo
    monkeypatch.setattr(demo, "populate_demo_store", skip_demo_store)  # `demo_directory` has already run it
    source = SettingsSource()
    source.path.parent.mkdir(parents=True)
    source.path.write_text("[upstreams]\n" + "".join(f'{name} = "{provider.url}"\n' for name in LOCAL_UPSTREAMS))
    return shutil.copytree(demo_directory, source.load().data_directory)


@pytest.mark.sqlite
@parametrize_pages(list_commands)
async def test_commands_succeed_in_the_order_of_their_page(page, data_directory, http):
    async with contextlib.AsyncExitStack() as stack:
        proxy = None
        for arguments in list_commands(page):
            if PARSE_ONLY_COMMAND.search(" ".join(arguments)):
                command, remaining_arguments = resolve_command(arguments)
                command.make_context(arguments[0], remaining_arguments)
            elif arguments[0] == "serve":
                proxy = await stack.enter_async_context(serve_in_subprocess(data_directory, http, *arguments[1:]))
                assert (await proxy.send_chat([make_user_message("Hello.")])).status == 200
            else:
                if arguments == ["dashboard"] and not proxy:  # with no server, it would serve until Ctrl-C
                    proxy = await stack.enter_async_context(serve_in_subprocess(data_directory, http))
                await asyncio.to_thread(check_command, *substitute_placeholders(arguments))


@parametrize_pages(lambda page: "`trimtab " in read_prose(page))
def test_commands_and_flags_in_the_prose_exist(page):
    for mention in re.findall(r"`trimtab ([^`]+)`", read_prose(page)):
        command, arguments = resolve_command(mention.partition(" -- ")[0].split())
        known_flags = {flag for parameter in command.get_params(click.Context(command)) for flag in parameter.opts}
        assert {argument for argument in arguments if argument.startswith("--")} <= known_flags, mention


@parametrize_pages(lambda page: list_code_blocks(page, "toml") or list_code_blocks(page, "json"))
def test_example_files_are_valid(page, tmp_path, monkeypatch):
    monkeypatch.setenv("TRIMTAB_KEY_LITELLM", "made-up")
    for text in list_code_blocks(page, "json"):
        if "memories" in json.loads(text):
            path = tmp_path / "memories.json"
            path.write_text(text)
            assert "Added 1 " in check_command("memory", "import", str(path), "--project", "shop")
    for text in list_code_blocks(page, "toml"):
        assert tomllib.loads(text)
        if page.name != "clients.md":  # its examples are the agents' config files
            path = tmp_path / "config.toml"
            path.write_text(text)
            validate_settings(SettingsSource(str(path)).load())


@parametrize_pages(lambda page: "](" in read_prose(page))
def test_relative_links_resolve(page):
    for link in re.findall(r"]\((?!https?:)([^)\s]+)\)", read_prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in list_anchors(target), link


def test_readme_links_to_every_page():
    assert [page.name for page in DOCS_PAGES if f"](docs/{page.name})" not in README.read_text()] == []
