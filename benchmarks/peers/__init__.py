"""What a2c-vec is measured against.

A peer's `train(workload, keep_going, **settings)` calls `keep_going(steps so far)` after every update and stops
when it returns False. A peer that learns returns its greedy policy, so that tests can hold it to learning.
"""
