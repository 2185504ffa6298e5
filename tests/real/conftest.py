import shutil
import socket
import subprocess
import time
import urllib.error
import urllib.request
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.real.gguf_model import build_model

CACHE_DIRECTORY = Path(__file__).parents[2] / ".cache"
MODEL_PATH = CACHE_DIRECTORY / "smol.gguf"
LOG_PATH = CACHE_DIRECTORY / "llama.log"
TRAINED_WINDOW = 8192  # llama.cpp limits the window to this
STARTUP_TIMEOUT_SECONDS = 120
POLL_INTERVAL_SECONDS = 0.2


@pytest.fixture(scope="session")
def llama_url():
    with run_llama_server(window=2048) as url:
        yield url


@contextmanager
def run_llama_server(window):
    """Run a real llama.cpp server with a window of `window` tokens, and yield its URL."""
    executable = shutil.which("llama-server")
    if executable is None:
        pytest.fail("llama-server is not on PATH. .ci/run shows how to install it.")
    CACHE_DIRECTORY.mkdir(exist_ok=True)
    if not MODEL_PATH.exists():
        build_model(MODEL_PATH)
    port = find_free_port()
    url = f"http://127.0.0.1:{port}"
    command = [executable, "-m", MODEL_PATH, "--alias", "smol", "-c", str(window), "-np", "1", "--port", str(port)]
    if window > TRAINED_WINDOW:
        command += ["--override-kv", f"llama.context_length=int:{window}"]
    with LOG_PATH.open("wb") as log, subprocess.Popen([*command, "--offline"], stdout=log, stderr=log) as process:
        try:
            wait_until_healthy(f"{url}/health", process, LOG_PATH)
            yield url
        finally:
            process.kill()


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_until_healthy(url, process, log_path):
    deadline = time.monotonic() + STARTUP_TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        assert process.poll() is None, f"The server exited with status {process.returncode}. See {log_path}."
        try:
            with urllib.request.urlopen(url):
                return
        except urllib.error.HTTPError as error:  # 503 while the model loads
            error.close()
        except OSError:  # not listening yet
            pass
        time.sleep(POLL_INTERVAL_SECONDS)
    pytest.fail(f"The server did not start within {STARTUP_TIMEOUT_SECONDS} seconds. See {log_path}.")
