"""Strings that show themselves in a notebook, and helpers that format messages."""

import html
import linecache
import re
from collections.abc import Sequence
from typing import Any


class Text(str):
    """Shows as plain text with its line breaks, without quotes. Backticks mark code."""

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))

    def _repr_html_(self) -> str | None:
        # The backticks stay, since <code> looks like the rest of a <pre>.
        text = re.sub(r"`[^`\n]+`", r"<code>\g<0></code>", html.escape(self))
        style = "white-space: pre-wrap; word-break: normal; overflow-wrap: anywhere"
        return f'<pre class="tex2jax_ignore" style="{style}">{text}</pre>'


class Markdown(Text):
    """Shows as rendered Markdown."""

    def _repr_html_(self) -> None:
        return None

    def _repr_markdown_(self) -> str:
        return str(self)


class Code(Markdown):
    """Python source, which shows as a highlighted cell."""

    def _repr_markdown_(self) -> str:
        fence = "`" * max(3, 1 + max(map(len, re.findall("`+", self)), default=0))
        return f"{fence}python\n{self}\n{fence}"


def shorten(text: str, limit: int) -> str:
    return text if len(text) <= limit else text[: limit - 1] + "…"


def stable_text(text: str) -> str:
    """The text without the addresses of objects, and with its sets of strings in order."""

    def in_order(found: re.Match[str]) -> str:
        return "{" + ", ".join(sorted(found[1].split(", "))) + "}"

    text = re.sub(r" at 0x[0-9a-fA-F]+", "", text)
    return re.sub(r"\{('[^']*'(?:, '[^']*')+)\}", in_order, text)


def code_span(text: str, limit: int = 400) -> str:
    """A Markdown code span on one line, inside which any text stays text."""
    text = shorten(" ".join(str(text).split()), limit)
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if "`" in text else f"`{text}`"


def bullets(heading: str, items: Sequence[str], most: int) -> list[str]:
    """The lines of a Markdown bullet with at most so many items under it; none without items."""
    lines = [f"  - {item}" for item in items[:most]]
    if len(items) > most:
        lines.append(f"  - and {len(items) - most:,} more")
    return [f"- {heading}", *lines] if items else []


def show_number(value: object, digits: int = 6) -> str:
    """One element of an array, briefly."""
    value = value.item() if hasattr(value, "item") else value
    if isinstance(value, complex):
        return f"{value.real:.{digits}g}{value.imag:+.{digits}g}j"
    return f"{value + 0.0:.{digits}g}" if isinstance(value, float) else str(value)


def quote_site(site: str) -> str:
    """Words to append to a sentence, such as " at train.py:7 (`loss.backward()`)"."""
    if not site:
        return ""
    filename, _, line = site.rpartition(":")
    linecache.checkcache(filename)  # the file may have been edited since it was last quoted
    source = linecache.getline(filename, int(line)).strip()[:100]
    return f" at {site} (`{source}`)" if source else f" at {site}"
