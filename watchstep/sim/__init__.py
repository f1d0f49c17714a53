"""The simulators that host the task. None imports another."""
