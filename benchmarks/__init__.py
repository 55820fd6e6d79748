"""Speed and learning benchmarks of a2c-vec beside its peers: `python -m benchmarks --help`."""

import a2c_runtime  # noqa: F401  turns the dependencies' telemetry off, in every contender's process too
