"""A progress bar that appears once work has proved slow, and only where someone can watch it."""

import html
import sys
import time
from typing import Any, Self

from . import interrupts

_PATIENCE_SECONDS = 1.5
_REDRAW_SECONDS = 0.2


def _in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return hasattr(ipython and ipython.get_ipython(), "kernel")


class _NotebookBar:
    """Plain HTML that is emptied at the end. A widget would leave a dead model in the file."""

    def __init__(self, label: str, total: float) -> None:
        from IPython.display import display

        self._label = html.escape(label)
        self._total = total
        self.n = 0.0
        self._handle = display({}, raw=True, display_id=True)

    def refresh(self) -> None:
        bar = f'<progress value="{self.n:.3f}" max="{self._total}"></progress>'
        text = f'<span class="tex2jax_ignore">{self._label}</span> {bar} {self.n / self._total:.0%}'
        self._handle.update({"text/html": text}, raw=True)

    def close(self) -> None:
        self._handle.update({}, raw=True)


class Progress:
    """Counts work up to a total. Only the outermost of several that are open shows a bar."""

    enabled = True  # off in a sweep's workers, and inside another Progress

    def __init__(self, label: str, total: float) -> None:
        self._label, self._total = label, total
        self._done = 0.0
        has_audience = _in_notebook() or (sys.stderr and sys.stderr.isatty())
        watched = Progress.enabled and total and has_audience
        self._due = time.monotonic() + _PATIENCE_SECONDS if watched else float("inf")
        self._bar: Any = None

    def advance(self, amount: float) -> None:
        interrupts.raise_if_pending()
        self._done = min(self._total, self._done + amount)
        if time.monotonic() > self._due:
            self._due = time.monotonic() + _REDRAW_SECONDS
            if self._bar is None:
                self._bar = self._open()
            self._bar.n = self._done
            self._bar.refresh()

    def reach(self, position: float) -> None:
        self.advance(position - self._done)

    def _open(self) -> Any:
        if _in_notebook():
            return _NotebookBar(self._label, self._total)
        from tqdm import tqdm

        # tqdm's monitor thread would outlive the call.
        bar = type("Bar", (tqdm,), {"monitor_interval": 0})
        return bar(
            total=self._total,
            initial=self._done,
            desc=self._label,
            leave=False,
            bar_format="{l_bar}{bar}| [{elapsed}<{remaining}]",
        )

    def __enter__(self) -> Self:
        self._was_enabled, Progress.enabled = Progress.enabled, False
        return self

    def __exit__(self, *_: object) -> None:
        Progress.enabled = self._was_enabled
        if self._bar is not None:
            self._bar.close()
