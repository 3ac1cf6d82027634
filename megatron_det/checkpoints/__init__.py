"""Saving, loading, and what a resume checks."""
