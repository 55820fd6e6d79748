"""`python -m examples.edits NAME` prints the flags for that edit."""

import sys

from examples.edits import FLAGS

print(FLAGS[sys.argv[1]])
