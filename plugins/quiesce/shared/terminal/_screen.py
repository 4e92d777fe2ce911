"""A conversation, drawn for a person at a terminal."""

from typing import TYPE_CHECKING, Any

from quiesce import Committed, Output, Started, Update
from quiesce.cli import harmless
from quiesce.contracts import outputs
from quiesce.lowlevel import dump_json

if TYPE_CHECKING:
    from rich.console import RenderableType
    from rich.live import Live


class Screen:
    """Streams Markdown, and shows calls as they run. Use it as `watch`, and `close` it if the turn is left."""

    def __init__(self) -> None:
        from rich.console import Console

        self._console = Console(highlight=False, markup=False, emoji=False)
        self._live: Live | None = None
        self._text = ""  # still streaming
        self._last = ""  # the text that was finished last
        self._calls: dict[str, str | None] = {}  # each one's name, until its result is shown
        self._before_calls: list[str] = []  # the texts that led to them
        self._repeats: list[str] = []  # those that this attempt is about to say again

    def __call__(self, update: Update) -> None:
        match update:
            case Output(kind=outputs.TEXT, data=str(text)) if text in self._repeats:
                self._repeats.remove(text)
            case Output(kind=outputs.TEXT, data=str(text)):
                self._stream(text)
            case Output(kind=outputs.TOOL_CALL, data={"id": id, "name": name} as call):
                if id not in self._calls:  # a resumed turn says its calls again
                    self._calls[id] = name
                    self._before_calls.append(self._text)
                    self.brief(f"[{name}] {dump_json(call.get('arguments', {})).decode()}", "cyan")
            case Output(kind=outputs.TOOL_RESULT, data={"call_id": id, "content": content} as result):
                name = self._calls.get(id)
                if name:
                    self._calls[id] = None
                    self._result(name, content, bool(result.get("is_error")))
            case Output(kind=outputs.RETRACT):
                self.line("[retracted]", "yellow")
            case Started(attempt=attempt) if attempt > 1:
                self._repeats = [*self._before_calls]
                if not any(self._calls.values()):
                    self.line(f"[attempt {attempt}]", "yellow")
            case Output() | Started():
                pass
            case _:
                self.close()
                answer = update.result if isinstance(update, Committed) else None
                if isinstance(answer, dict) and not self._last.endswith(text := str(answer.get("text", ""))):
                    self.markdown(text)  # live output may be lost, and the ending is not
                for notice in answer.get("left_out", ()) if isinstance(answer, dict) else ():
                    self.line(notice, "yellow")
                self._last = ""
                self._calls = {}
                self._before_calls = []
                self._repeats = []

    def line(self, text: str, style: str = "") -> None:
        self.close()
        self._console.print(harmless(text), style=style, soft_wrap=True)

    def brief(self, text: str, style: str = "") -> None:
        """As much as fits on one line."""
        self.close()
        self._console.print(harmless(text[:2000].replace("\n", " ")), style=style, no_wrap=True, overflow="ellipsis")

    def markdown(self, text: str) -> None:
        self.close()
        self._console.print(_markdown(text))

    def close(self) -> None:
        """Finish the text that is streaming."""
        if self._live:
            self._live.stop()
            self._live = None
            self._last = self._text
            self._text = ""
            self._console.print(_markdown(self._last))

    def _result(self, name: str, content: Any, failed: bool) -> None:
        parts = [{"text": content}] if isinstance(content, str) else content
        text = " ".join(part.get("text", f"[{part.get('name', 'image')}]") for part in parts)
        self.brief(f"  {name} {'failed' if failed else 'gave'}: {text}", "red" if failed else "dim")

    def _stream(self, text: str) -> None:
        from rich.live import Live

        self._text += text
        if not self._live:
            self._live = Live(console=self._console, get_renderable=self._tail, transient=True, refresh_per_second=10)
            self._live.start(refresh=True)

    def _tail(self) -> "RenderableType":
        """A terminal cannot redraw what has scrolled away, so only the end shows until the text is whole."""
        from rich.segment import SegmentLines

        lines = self._console.render_lines(_markdown(self._text), pad=False)
        return SegmentLines(lines[-max(self._console.height - 3, 1) :], new_lines=True)


def _markdown(text: str) -> "RenderableType":
    from markdown_it import MarkdownIt
    from rich.markdown import Markdown

    shown = Markdown("", hyperlinks=False)  # a link shows where it leads
    # rich's own parser would drop whatever looks like HTML.
    shown.parsed = MarkdownIt("commonmark", {"html": False}).enable(["strikethrough", "table"]).parse(harmless(text))
    return shown
