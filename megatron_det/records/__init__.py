"""Run records: writing, reading and comparing them. docs/formats.md has the format."""
