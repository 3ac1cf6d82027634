"""Telling a change of rounding from a bug: the probe of a launch of `compare`, and the judgement of what it wrote."""
