"""Calling a function again under stress, and comparing the bytes."""
