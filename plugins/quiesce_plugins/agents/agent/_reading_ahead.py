"""The agent's side of `prefetch = true`."""

from quiesce.contracts.forks import FORK_OPTION
from quiesce.contracts.messages import Message
from quiesce.contracts.prefetch import READ_AHEAD, Prefetcher
from quiesce.shared.read_ahead import with_reads
from quiesce.shared.refusals import start_of

from ._speakers import Speaker


async def read_ahead(prefetcher: Prefetcher | None, speaker: Speaker, messages: list[Message], step: int) -> None:
    """The log keeps the reads apart from the results, so that only the model is shown them."""
    if prefetcher is None:
        return
    reads = await prefetcher.read_ahead(speaker.turn, speaker.tools.offers, messages, f"step {step}")
    if reads:
        speaker.turn.log(READ_AHEAD, reads)
        messages[-1] = with_reads(messages[-1], reads)


async def learn(prefetcher: Prefetcher | None, speaker: Speaker, messages: list[Message], prompt: Message) -> None:
    if prefetcher and FORK_OPTION not in speaker.turn.options:  # or it would count the original's steps twice
        start = start_of(messages, prompt.content).message
        await prefetcher.learn(speaker.turn, speaker.tools.offers, speaker.agent.instructions, messages, start)
