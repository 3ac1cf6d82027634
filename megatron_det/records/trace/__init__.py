"""Digests of every module's tensors, and finding where two runs began to differ. See docs/debugging.md.

`tracer`, `calls` and `log` record, with torch. The other modules read, with numpy alone.
"""
