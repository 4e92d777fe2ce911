"""A Telegram front end: chat with an agent, and answer its approvals with buttons."""

import json
import logging
from collections.abc import AsyncIterator
from contextlib import aclosing, suppress
from typing import Any

import anyio
import msgspec

from quiesce import (
    CallError,
    Committed,
    Event,
    Failed,
    InvalidInput,
    Kernel,
    LedgerError,
    Plugin,
    Tool,
    Trigger,
    Turn,
    lifespan,
    on,
    settings,
)
from quiesce.contracts.control import Approvals, Question
from quiesce.lowlevel import read_variable

from ._bot import Bot, pieces

_SEND = "telegram:send"


@settings
class Settings(msgspec.Struct):
    token_env: str | None = None
    agent: str = "default"
    chats: list[int] = []
    approvers: list[int] = []
    base_url: str = "https://api.telegram.org"


@lifespan
async def start(plugin: Plugin, kernel: Kernel, own: Settings, approvals: Approvals) -> AsyncIterator[None]:
    if own.token_env is None or kernel.role != "worker":
        yield
        return
    token = read_variable(own.token_env)
    if not token:
        raise InvalidInput(f"set {own.token_env} to the bot's token")

    async def send(turn: Turn, args: dict[str, Any]) -> None:
        await bot.call("sendMessage", **args)  # with no parse_mode, so text stays text

    @on("telegram.answer.*", session="telegram-out-{tokens.2}")
    async def answer(turn: Turn, event: Event) -> None:
        ending: Any = event.data_as(Committed | Failed)  # type: ignore[arg-type]
        text = "Sorry, that did not work."
        if isinstance(ending, Committed):
            text = "\n\n".join([ending.result["text"], *ending.result.get("left_out", ())])
        chat = int(event.subject.rpartition(".")[2])
        if chat in own.chats:
            await _say(turn, chat, text)

    @on("approvals.requested", session="telegram-approvals-{data.id}")
    async def notify(turn: Turn, event: Event) -> None:
        question = event.data_as(Question)
        if question.kind == "approval":
            buttons = [{"text": word, "callback_data": f"{word}:{question.id}"} for word in ("Approve", "Deny")]
            text = f"Allow {question.tool} {json.dumps(question.args, ensure_ascii=False)}?"
            await _ask_each(turn, own.approvers, text, buttons)

    async with aclosing(Bot(own.base_url, token, own.token_env)) as bot:
        plugin.mount(Tool(_SEND, send, "Sends a message.", kind="telegram", meta={"external": True}))
        chat = "telegram-{data.chat}"
        prompt = {"prompt": "{data.text}", "trusted": True}
        plugin.mount(
            Trigger(
                "telegram.chat",
                "telegram.message",
                f"agent:{own.agent}",
                chat,
                chat,
                "telegram.answer.{data.chat}",
                prompt,
            )
        )
        plugin.mount(answer)
        plugin.mount(notify)
        plugin.spawn(_Poller(plugin, bot, kernel, approvals, own).run)
        yield


async def _say(turn: Turn, chat: int, text: str, **on_the_last: Any) -> None:
    parts = list(pieces(text))
    for number, part in enumerate(parts, 1):
        await turn.call(_SEND, {"chat_id": chat, "text": part, **(on_the_last if number == len(parts) else {})})


async def _ask_each(turn: Turn, approvers: list[int], text: str, buttons: list[dict[str, str]]) -> None:
    """One may have blocked the bot. It is a dead letter only if nobody could be asked."""
    failures = []
    for approver in approvers:
        try:
            await _say(turn, approver, text, reply_markup={"inline_keyboard": [buttons]})
        except CallError as error:
            logging.getLogger("quiesce").warning("the approver %d could not be asked: %s", approver, error)
            failures.append(error)
    if failures and len(failures) == len(approvers):
        raise failures[0]


class _Poller:
    def __init__(self, plugin: Plugin, bot: Bot, kernel: Kernel, approvals: Approvals, own: Settings) -> None:
        self._plugin = plugin
        self._bot = bot
        self._kernel = kernel
        self._approvals = approvals
        self._own = own

    async def run(self) -> None:
        offset = 0
        pause = 0.1
        while True:
            try:
                for update in await self._bot.call("getUpdates", offset=offset, timeout=25):
                    await self._take(update)
                    # Telegram forgets it with the next request, once it is durable here.
                    offset = update["update_id"] + 1
                pause = 0.1
                await self._plugin.report("polling", None)
            except (CallError, LedgerError) as error:
                await self._plugin.report("polling", str(error))
                pause = min(pause * 2, 60)
                await anyio.sleep(pause)

    async def _take(self, update: dict[str, Any]) -> None:
        message = update.get("message", {})
        press = update.get("callback_query")
        if "text" in message and message["chat"]["id"] in self._own.chats:
            data = {"chat": message["chat"]["id"], "text": message["text"]}
            await self._kernel.emit("telegram.message", data, id=f"telegram:{update['update_id']}")
        elif press and press["from"]["id"] in self._own.approvers:
            word, _, id = press.get("data", "").partition(":")
            try:
                await self._approvals.answer(id, word == "Approve", by=f"telegram:{press['from']['id']}")
            except InvalidInput:
                word = "This is no longer open."
            with suppress(CallError):  # a press that is too old cannot be acknowledged
                await self._bot.call("answerCallbackQuery", callback_query_id=press["id"], text=word)
