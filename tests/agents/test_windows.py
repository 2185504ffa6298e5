"""The parts of the support for Windows that do not depend on running there."""

import subprocess
import sys

import pytest

from trimtab.agents.windows import resolve_windows_command
from trimtab.errors import TrimtabError

PROMPT = 'say "hi" & echo %PATH% | more\nnext line'
# The significant lines of what npm generates for a script and for an executable.
SCRIPT_SHIM = 'SET "_prog=node"\r\ntitle %COMSPEC% & "%_prog%"  "%dp0%\\node_modules\\agent\\cli.js" %*\r\n'
EXECUTABLE_SHIM = 'CALL :find_dp0\r\n"%dp0%\\node_modules\\agent\\agent.exe"   %*\r\n'
IMPORT_ALL_MODULES = """
import importlib, pkgutil, sys
import aiohttp.web, click, mcp.server, numpy, sqlalchemy  # these select their imports by platform
sys.modules |= dict.fromkeys(["fcntl", "grp", "pty", "pwd", "resource", "termios", "tty"])
import trimtab
for module in pkgutil.walk_packages(trimtab.__path__, "trimtab."):
    try:
        if ".migrations." not in module.name:
            importlib.import_module(module.name)
    except ModuleNotFoundError as error:
        assert error.name not in sys.stdlib_module_names, module.name
"""


@pytest.fixture
def install_program(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))

    def install_program(name, text=""):
        path = tmp_path / name
        path.write_text(text)
        path.chmod(0o700)
        return str(path)

    return install_program


def test_the_target_of_an_npm_shim_is_started_without_cmd(install_program, tmp_path):
    node = install_program("node.exe")
    package = tmp_path / "node_modules/agent"
    install_program("script.cmd", SCRIPT_SHIM)
    install_program("native.CMD", EXECUTABLE_SHIM)
    assert resolve_windows_command(["script.cmd", PROMPT]) == [node, str(package / "cli.js"), PROMPT]
    assert resolve_windows_command(["native.CMD", PROMPT]) == [str(package / "agent.exe"), PROMPT]
    assert resolve_windows_command(["node.exe", PROMPT]) == [node, PROMPT]


@pytest.mark.parametrize("text", ["agent.exe %*", f"@SET MODE=1\r\n{SCRIPT_SHIM}", SCRIPT_SHIM.replace("=node", "=sh")])
def test_another_batch_file_gets_only_arguments_that_cmd_does_not_interpret(install_program, text):
    install_program("node.exe")
    path = install_program("agent.bat", text)
    assert resolve_windows_command(["agent.bat", "-p", "two words"]) == [path, "-p", "two words"]
    for character in '"%!^&|<>()\n':
        with pytest.raises(TrimtabError, match=r"cmd\.exe would interpret"):
            resolve_windows_command(["agent.bat", f"a{character}b"])


def test_no_module_imports_one_that_exists_only_on_posix():
    subprocess.run([sys.executable, "-c", IMPORT_ALL_MODULES], check=True)
