"""Patches and readers for the private and changing parts of torch."""
