"""What the algorithm in a2c_vec.py stands on: capture, spaces, envs, run folders and logs."""

import os

# Both libraries read these when first imported, and report home otherwise.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
