"""Measures how `trimtab store prune` affects a live proxy: `python -m tests.bench.prune DATA_DIRECTORY DAYS`.

It deletes data from the SQLite store in DATA_DIRECTORY, so give it a copy.
"""

import asyncio
import statistics
import sys
import time
from collections import Counter
from pathlib import Path

import aiohttp

from tests.support.histories import make_user_message
from tests.support.provider import MockProvider, serve_handler
from tests.support.proxy import TRIMTAB_EXECUTABLE, serve_in_subprocess

SAMPLE_INTERVAL_SECONDS = 0.1
SAMPLES_PER_RUN = 50


def measure_megabytes(directory):
    return sum(path.stat().st_size for path in directory.glob("trimtab.db*")) // 10**6


async def start_command(directory, *arguments, trailing=()):
    return await asyncio.create_subprocess_exec(TRIMTAB_EXECUTABLE, *arguments, "--data-dir", directory, *trailing)


async def measure_prune(directory, days):
    async with (
        aiohttp.ClientSession() as http,
        serve_handler(MockProvider().handle) as provider_url,
        serve_in_subprocess(directory, http, "--upstream", provider_url, "--summariser", "off") as proxy,
    ):
        await proxy.send_chat([make_user_message("Warm up.")])
        sizes, latencies, outcomes, runs = [measure_megabytes(directory)], [], Counter(), []
        start_time = time.monotonic()
        prune = await start_command(directory, "store", "prune", "--days", days)
        while prune.returncode is None:
            if len(latencies) % SAMPLES_PER_RUN == 0:
                runs.append(await start_command(directory, "run", "--upstream", provider_url, trailing=["--", "true"]))
            call_time = time.monotonic()
            response = await proxy.send_chat([make_user_message(f"Call {len(latencies)}.")])
            latencies.append(1000 * (time.monotonic() - call_time))
            health = await (await http.get(f"{proxy.url}/healthz")).json()
            outcomes.update([f"call {response.status}", f"store {health['store']}"])
            sizes.append(measure_megabytes(directory))
            await asyncio.sleep(SAMPLE_INTERVAL_SECONDS)
        print(f"prune: {time.monotonic() - start_time:.0f} s, exit status {prune.returncode}")
        outcomes.update([f"run exit {await run.wait()}" for run in runs])
    print(dict(outcomes))
    print(f"call latency: median {statistics.median(latencies):.0f} ms, max {max(latencies):.0f} ms")
    print(f"files: {sizes[0]} MB before, {max(sizes)} MB at most, {measure_megabytes(directory)} MB after")


if __name__ == "__main__":
    asyncio.run(measure_prune(Path(sys.argv[1]), sys.argv[2]))
