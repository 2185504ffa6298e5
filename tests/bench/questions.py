"""Measures how much of a question's labelled evidence is in the prompt when it is asked after a long chat.

    python -m tests.bench.questions LOCOMO --peer 'NAME=COMMAND {port} {upstream}'

LOCOMO is the data of Maharana et al. (2024), or its directory. It is not part of this repository. Each chat is sent
call by call, as in the `replay` benchmark, and each question is then sent as the next message. The bill covers only
the chats, in millions of uncached tokens.
"""

import asyncio
from statistics import fmean

import click

from tests.bench.contenders import HALVING, make_trimtab_contender, only_option, peer_option, select_contenders
from tests.bench.datasets import load_locomo, locomo_argument, stride_option
from tests.bench.reporting import format_table
from tests.bench.trial import start_trial
from tests.support.api_formats import CHAT
from tests.support.histories import (
    list_request_histories,
    make_assistant_message,
    make_system_message,
    make_user_message,
)

SYSTEM_MESSAGE = make_system_message("You are talking with an old friend.")


async def measure_contender(contender, chats, window):
    """Return the table row for `contender`."""
    evidence_shares = []
    chat_cost = 0
    async with start_trial(contender, CHAT, window) as trial:
        for chat in chats:
            trial.start_conversation()
            messages = [SYSTEM_MESSAGE, *chat.messages]
            responses = [*messages, make_assistant_message("I see.")]
            initial_cost = trial.cost
            for history in list_request_histories(messages):
                await trial.send_history(history, responses[len(history)])
            chat_cost += trial.cost - initial_cost
            for question in chat.questions:
                history = [*messages, make_user_message(question.text)]
                prompt = await trial.send_history(history, make_assistant_message("Let me think."))
                evidence_shares.append(question.score_text(prompt))
    click.echo(f"{contender.name}: {len(evidence_shares):,} questions, in {trial.call_count:,} calls.", err=True)
    return contender.name, f"{trial.failed_count:,}", f"{fmean(evidence_shares):.1%}", f"{chat_cost:.3f}"


@click.command(help=__doc__)
@locomo_argument
@click.option("--window", default=8192, type=click.IntRange(1024))
@stride_option
@peer_option
@only_option
def main(locomo, window, stride, peers, selected_names):
    contenders = select_contenders([HALVING, make_trimtab_contender(), *peers], selected_names)
    chats = load_locomo(locomo, stride)
    rows = [asyncio.run(measure_contender(contender, chats, window)) for contender in contenders]
    click.echo(format_table(("", "Refused", "Evidence in the prompt", "Bill for the chat"), rows))


if __name__ == "__main__":
    main()
