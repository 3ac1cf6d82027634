"""Judging a job and a machine before anything is launched."""
