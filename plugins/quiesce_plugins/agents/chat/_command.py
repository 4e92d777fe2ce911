"""A conversation at the terminal."""

import os
import secrets
import sys
from contextlib import closing, suppress
from pathlib import Path
from typing import Annotated

import typer

from quiesce import InvalidInput, Kernel, admin
from quiesce.cli import ConfigOption, ContextOption, open_kernel, synchronous
from quiesce.contracts.messages import Image, Text
from quiesce.contracts.names import agent_handler, agents_among
from quiesce.shared.documents import read_attachment
from quiesce.shared.terminal import Screen, follow_turn

from ._conversation import Conversation

_ATTACH = "/attach "


@synchronous
async def chat(
    session: Annotated[str | None, typer.Option(help="The session to attach to. By default, a new one.")] = None,
    agent: Annotated[str | None, typer.Option(help="By default, the session's last agent, or default.")] = None,
    scope: Annotated[str | None, typer.Option(help="Whom the session serves.")] = None,
    config: ConfigOption = None,
    context: ContextOption = None,
) -> None:
    """Talk with an agent. "/attach FILE" adds a file to the next message. Ctrl-C cancels a turn, and Ctrl-D leaves."""
    if not (sys.stdin.isatty() and sys.stdout.isatty()):
        raise InvalidInput("chat needs a terminal: in a pipe, use `quiesce run -`")
    from ._prompt import open_prompt

    async with open_kernel(config, role="caller") as kernel:
        screen = Screen()
        conversation = Conversation(kernel, session or f"chat-{secrets.token_hex(4)}", screen)
        await conversation.catch_up()
        handler = await _handler(kernel, agent or conversation.agent)
        screen.line(f"{handler} in session {conversation.session}. Ctrl-C cancels a turn, Ctrl-D leaves.", "dim")
        prompt = open_prompt(conversation.said, conversation.totals)
        attached: list[Text | Image] = []
        while True:
            try:
                text = await prompt.prompt_async()
            except KeyboardInterrupt:
                continue
            except EOFError:
                break
            if not text.strip():
                continue
            if text.startswith(_ATTACH):
                attached += _attach(text.removeprefix(_ATTACH), screen)
                continue
            message = [Text(text), *attached] if attached else text
            attached = []
            await conversation.catch_up()  # someone else may have spoken meanwhile
            try:
                with closing(screen), suppress(typer.Exit):  # it has said why the turn failed or waits
                    await follow_turn(
                        kernel,
                        handler,
                        message,
                        session=conversation.session,
                        scope=scope,
                        context=context,
                        watch=conversation.watch,
                    )
            except InvalidInput as error:
                screen.line(str(error), "red")
            await conversation.catch_up()
            screen.line("")
        screen.line(f"To go on: quiesce chat --session {conversation.session}", "dim")


def _attach(typed: str, screen: Screen) -> list[Text | Image]:
    path = Path(os.path.expanduser(typed.strip().strip("'\"")))  # a terminal quotes a file that is dropped on it
    try:
        block = read_attachment(path)
    except InvalidInput as error:
        screen.line(str(error), "red")
        return []
    screen.line(f"{path.name} goes with your next message.", "dim")
    return [block]


async def _handler(kernel: Kernel, agent: str) -> str:
    handlers = await admin.handlers(kernel)
    if agent_handler(agent) not in handlers:
        agents = agents_among(handlers)
        raise InvalidInput(f'there is no agent "{agent}". Give --agent one of: {", ".join(agents)}.')
    return agent_handler(agent)
