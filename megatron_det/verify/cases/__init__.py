"""Launching functional cases, and judging them against their golden values. See docs/ci.md."""
