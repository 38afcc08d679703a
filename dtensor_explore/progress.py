"""A progress bar that appears only once work has proved slow."""

import time
from typing import Any, Self

_PATIENCE_SECONDS = 1.5


class Progress:
    enabled = True  # off in a sweep's workers

    def __init__(self, label: str, total: float) -> None:
        self._label, self._total = label, total
        self._done = 0.0
        self._due = time.monotonic() + _PATIENCE_SECONDS if self.enabled else float("inf")
        self._bar: Any = None

    def advance(self, amount: float) -> None:
        self._done = min(self._total, self._done + amount)
        if self._bar is None and time.monotonic() > self._due:
            self._bar = self._open()
        if self._bar is not None:
            self._bar.update(self._done - self._bar.n)

    def reach(self, position: float) -> None:
        self.advance(position - self._done)

    def _open(self) -> Any:
        from tqdm.auto import tqdm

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
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()
