"""Record a PyTorch function once and replay it without Python. See docs/capture.md."""

from a2c_runtime.capture.captured import Capturer

__all__ = ["Capturer"]
