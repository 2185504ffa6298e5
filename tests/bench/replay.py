"""Measures what reaches the model, and what it costs, through Trimtab, any peers and three baselines.

    python -m tests.bench.replay DIRECTORY --peer 'NAME=COMMAND {port} {upstream}' --plot FILE.svg

DIRECTORY holds whole conversations, each a Chat Completions body in .json or .json.xz. Every call is sent over HTTP to
a strict provider with its own tokenizer, a hard window and a prefix cache that never expires. With no proxy there is
no window. Halving keeps the first user message, drops the oldest turns down to half of the window whenever it is full,
and is given exact counts. The agent alone keeps only that message and the newest turn once the prompt fills 90% of the
window. Its summary is free and empty, which understates its bill and overstates its losses.
The responses are recorded, so no recall tool is called. A proxy that requests a summary
pays for it, and gets filler text.

\b
Refused       Calls for which the agent got an error. All the text that they required counts as missed.
Bill          In millions of uncached tokens. A cache read costs 0.1, a Messages cache write 1.25, a summary's output 5.
Names, lines  Of those that the model's next tool calls took from the history, the share absent from the prompt.
User          The share of the lines in user messages that is absent from the prompt.
Count error   x-trimtab-tokens-sent against the provider's count, at the 99th percentile.

The first table and the plot give the mean share over the calls that required any text. The second table pools the
text of all calls, as `trimtab replay` does, so a call that writes a whole file weighs far more than a short one.
"""

import asyncio
import copy
from pathlib import Path
from statistics import fmean
from typing import NamedTuple, get_args

import click
import numpy as np

from tests.bench.contenders import (
    AGENT_ALONE,
    HALVING,
    NO_PROXY,
    api_format_option,
    make_trimtab_contender,
    only_option,
    peer_option,
    select_contenders,
)
from tests.bench.datasets import directory_argument, load_conversations
from tests.bench.reporting import Point, format_table, render_scatter_plot
from tests.bench.trial import TOKEN_PATTERN, Trial, start_trial
from tests.support.histories import generate_prose, make_system_message
from tests.support.provider import count_text_tokens, get_text
from tests.support.tools import make_server_tools
from trimtab.formats.registry import CHAT
from trimtab.replay.losses import LOSS_KINDS, MIN_LINE_LENGTH, USER_LINE_SAMPLE_INTERVAL, find_required_text
from trimtab.replay.recording import Recording
from trimtab.settings import Preset

HEADER = "", "Refused", "Cache hits", "Bill", "Names", "Lines", "User", "Count error"
MAX_PLOTTED_FAILURE_RATE = 0.1  # above this, a low bill only shows that few calls were answered


class ScriptedCall(NamedTuple):
    history_length: int
    required_text: tuple  # a collection of strings for each of LOSS_KINDS


class Script(NamedTuple):
    messages: list[dict]
    tools: list[dict]
    calls: list[ScriptedCall]


class Loss(NamedTuple):
    missed_count: int
    required_count: int


class Result(NamedTuple):
    trial: Trial
    losses_by_kind: dict[str, list[Loss]]  # one for each call that required text of that kind


def build_script(body, min_system_tokens, server_count=0):
    messages = pad_system_prompt(body["messages"], min_system_tokens)
    server_tools = [tool for index in range(server_count) for tool in make_server_tools(f"mcp__port{index}__")]
    tools = [*body.get("tools", []), *server_tools]
    for message in messages:
        if message.get("tool_calls") and get_text(message).isspace():
            message["content"] = ""  # Messages rejects a blank text block
    recording = Recording("", CHAT, messages, [None] * len(messages), tools=tools)
    recorded_calls = [call for call in recording.iter_calls(0) if call.response_items]
    required_texts = find_required_text(recording, recorded_calls)
    calls = []
    for index, (call, required_text) in enumerate(zip(recorded_calls, required_texts, strict=True)):
        is_sampled = index % USER_LINE_SAMPLE_INTERVAL == 0
        user_lines = extract_user_lines(messages[: call.history_length]) if is_sampled else ()
        calls.append(ScriptedCall(call.history_length, required_text._replace(user=user_lines)))
    return Script(messages, tools, calls)


def extract_user_lines(history):
    """Include the agent's notices, since excluding them would rely on Trimtab's own classification."""
    texts = (get_text(message) for message in history if message["role"] == "user")
    lines = (line.strip() for text in texts for line in text.splitlines())
    return {line for line in lines if len(line) >= MIN_LINE_LENGTH}


def pad_system_prompt(messages, min_tokens):
    system_count = 1 if messages[0]["role"] == "system" else 0
    system_prompt = "".join(map(get_text, messages[:system_count]))
    filler = generate_prose(200) + "\n"
    missing_tokens = min_tokens - count_text_tokens(system_prompt, TOKEN_PATTERN)
    filler_count = missing_tokens // count_text_tokens(filler, TOKEN_PATTERN)
    if filler_count <= 0:
        return messages
    return [make_system_message(filler * filler_count + system_prompt), *messages[system_count:]]


async def measure_contender(contender, scripts, api_format, window, binds_thinking):
    losses_by_kind = {kind: [] for kind in LOSS_KINDS}
    async with start_trial(contender, api_format, window, binds_thinking) as trial:
        for script in scripts:
            trial.start_conversation(script.tools)
            messages = copy.deepcopy(script.messages)
            for history_length, required_text in script.calls:
                prompt = await trial.send_history(messages[:history_length], messages[history_length])
                for kind, texts in zip(LOSS_KINDS, required_text, strict=True):
                    if texts:
                        losses_by_kind[kind].append(Loss(sum(text not in prompt for text in texts), len(texts)))
    return Result(trial, losses_by_kind)


def compute_mean_loss(losses):
    return fmean(loss.missed_count / loss.required_count for loss in losses) if losses else 0


def compute_pooled_loss(losses):
    return sum(loss.missed_count for loss in losses) / sum(loss.required_count for loss in losses) if losses else 0


def format_row(trial, losses_by_kind):
    return [
        f"{NO_PROXY.name}, no window" if trial.contender is NO_PROXY else trial.contender.name,
        f"{trial.failed_count:,}",
        f"{trial.cached_tokens / (trial.prompt_tokens or 1):.1%}",
        f"{trial.cost:.2f}",
        *(f"{compute_mean_loss(losses):.1%}" for losses in losses_by_kind.values()),
        f"{np.percentile(trial.count_errors, 99):.1%}" if trial.count_errors else "",
    ]


def format_pooled_row(trial, losses_by_kind):
    return [trial.contender.name, *(f"{compute_pooled_loss(losses):.1%}" for losses in losses_by_kind.values())]


def render_plot(results):
    points_by_kind = {"names": [], "lines": []}
    omissions = []
    for trial, losses_by_kind in results:
        name = trial.contender.name
        failure_rate = trial.failed_count / trial.call_count
        if trial.contender is NO_PROXY:
            omissions.append(f"no window (a bill of {trial.cost:.1f})")
        elif failure_rate > MAX_PLOTTED_FAILURE_RATE:
            omissions.append(f"{name} ({failure_rate:.0%} of calls refused)")
        else:
            for kind, points in points_by_kind.items():
                percentage = 100 * compute_mean_loss(losses_by_kind[kind])
                points.append(Point(name, trial.cost, percentage, is_highlighted=name.startswith("Trimtab")))
    panels = {f"{kind.title()} missed by the average call, %": points for kind, points in points_by_kind.items()}
    caption = f"Not shown: {', '.join(omissions)}." if omissions else ""
    return render_scatter_plot(panels, "Bill, millions of tokens", caption)


@click.command(help=__doc__)
@directory_argument
@api_format_option
@click.option("--window", default=32_768, type=click.IntRange(1024))
@click.option(
    "--preset", "presets", multiple=True, type=click.Choice(get_args(Preset)), default=("balanced", "thrifty")
)
@click.option("--system", "min_system_tokens", default=0, help="Pad each system prompt to this many tokens.")
@click.option("--servers", "server_count", default=0, help="Declare this many MCP servers of 60 unused tools.")
@click.option(
    "--binds/--no-binds", "binds_thinking", default=True, help="Whether Messages binds thinking to its history."
)
@peer_option
@only_option
@click.option(
    "--plot", "plot_path", type=click.Path(dir_okay=False, path_type=Path), help="Plot bill against loss, as SVG."
)
def main(
    directory,
    api_format,
    window,
    presets,
    min_system_tokens,
    server_count,
    binds_thinking,
    peers,
    selected_names,
    plot_path,
):
    variants = [*map(make_trimtab_contender, presets), make_trimtab_contender(has_summaries=False)]
    contenders = select_contenders([NO_PROXY, HALVING, AGENT_ALONE, *variants, *peers], selected_names)
    scripts = [build_script(body, min_system_tokens, server_count) for body in load_conversations(directory)]
    results = []
    for contender in contenders:
        result = asyncio.run(measure_contender(contender, scripts, api_format, window, binds_thinking))
        results.append(result)
        click.echo(f"{contender.name}: {result.trial.call_count:,} calls.", err=True)
        for reason, count in result.trial.rejection_counts.most_common():
            click.echo(f"  The provider rejected {count:,}: {reason}", err=True)
    click.echo(format_table(HEADER, [format_row(*result) for result in results]))
    click.echo()
    click.echo(format_table(("Pooled", "Names", "Lines", "User"), [format_pooled_row(*result) for result in results]))
    if plot_path:
        plot_path.write_text(render_plot(results))


if __name__ == "__main__":
    main()
