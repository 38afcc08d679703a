"""The one exception of the library, and how other exceptions become text."""


class ExploreError(Exception):
    """A refusal. The message names the cause and the fix."""


def describe(error: BaseException, limit: int = 300) -> str:
    """An exception as one line: its type and its first paragraph."""
    text = " ".join(str(error).strip().split("\n\n")[0].split())
    if len(text) > limit:
        text = text[: limit - 1] + "…"
    return text if isinstance(error, ExploreError) else f"{type(error).__name__}: {text}"
