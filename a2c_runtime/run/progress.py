"""What a person sees while a run goes on: a bar on a terminal, and plain lines elsewhere."""

import shutil
import sys
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

SHOWN = {  # each metric's label, and the one for a narrow terminal
    "charts/return_mean_100": ("return", "return"),
    "losses/policy_loss": ("policy", "pg"),
    "losses/value_loss": ("value", "vf"),
    "losses/entropy": ("entropy", "ent"),
}
NARROW = 125  # columns


class Progress:
    def __init__(self) -> None:
        self.quiet, self.due = False, 0.0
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
        seconds_left = round(max(0, total - step) / max(speed, 1e-3))
        shown = [(*labels, metrics[name]) for name, labels in SHOWN.items() if metrics.get(name) is not None]
        figures = (f"{label} {value:.4g}" for label, _, value in shown)
        text = ", ".join([f"{speed:,.0f} steps/s", *figures, f"{timedelta(seconds=seconds_left)} left"])
        if sys.stderr.isatty():
            from tqdm import tqdm

            if self._bar is None:
                self._bar = tqdm(total=total, unit_scale=True, bar_format="{desc}", dynamic_ncols=True)
            self._bar.bar_format = "{percentage:3.0f}%|{bar:10}| {n_fmt} steps, {desc}"
            if shutil.get_terminal_size().columns < NARROW:
                figures = (f"{label} {value:{'.4g' if label == 'return' else '.2g'}}" for _, label, value in shown)
                text = " ".join(
                    [f"{tqdm.format_sizeof(speed)}/s", f"{tqdm.format_interval(seconds_left)} left", *figures]
                )
                self._bar.bar_format = "{percentage:3.0f}%|{bar:5}| {desc}"
            self._bar.n = min(step, total)
            self._bar.set_description_str(text)
        else:
            print(f"step {step:,}/{total:,}: {text}", flush=True)
        self.due = time.perf_counter() + (2.0 if self._bar is None else 0.1)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None
