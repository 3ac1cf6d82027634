"""`diff --html`: a comparison as one page. It has no script and loads nothing, so any artifact viewer shows it."""

from megatron_det.report.page import render, write_report

__all__ = ["render", "write_report"]
