"""What a person sees while a run goes on: a bar on a terminal, and plain lines elsewhere."""

import sys
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

SHOWN = {
    "charts/return_mean_100": "return",
    "losses/policy_loss": "policy",
    "losses/value_loss": "value",
    "losses/entropy": "entropy",
}


class Progress:
    def __init__(self, quiet: bool) -> None:
        self.quiet, self.due = quiet, 0.0
        self._bar: Any = None

    def say(self, message: str) -> None:
        if self._bar is not None:
            self._bar.write(message, file=sys.stdout)
        elif not self.quiet:
            print(message, flush=True)

    def show(self, step: int, total: int, latest: Callable[[], dict[str, Any]]) -> None:
        if self.quiet:
            self.due = float("inf")
            return
        metrics = latest()
        speed = metrics["charts/SPS"]
        figures = [f"{label} {metrics[name]:.4g}" for name, label in SHOWN.items() if metrics.get(name) is not None]
        left = timedelta(seconds=round(max(0, total - step) / max(speed, 1e-3)))
        text = ", ".join([f"{speed:,.0f} steps/s", *figures, f"{left} left"])
        if sys.stderr.isatty():
            if self._bar is None:
                from tqdm import tqdm

                layout = "{percentage:3.0f}%|{bar:10}| {n_fmt} steps, {desc}"
                self._bar = tqdm(total=total, unit_scale=True, bar_format=layout, dynamic_ncols=True)
            self._bar.n = min(step, total)
            self._bar.set_description_str(text)
        else:
            print(f"step {step:,}/{total:,}: {text}", flush=True)
        self.due = time.perf_counter() + (2.0 if self._bar is None else 0.1)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None
