"""Tests mirror the package. Helpers that several share are imported as `tests.<name>`."""
