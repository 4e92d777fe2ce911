"""The example's one effect. A file stands in for GitHub."""

from quiesce import Config, tool


@tool(meta={"external": True})
def post_comment(issue: str, text: str, config: Config) -> str:
    """Post a comment on an issue."""
    with (config.root / "comments.txt").open("a") as comments:
        comments.write(f"#{issue}: {text}\n")
    return "posted"
