"""The CPU skeleton: explicit vectors within a task, and OpenMP threads across tasks."""
