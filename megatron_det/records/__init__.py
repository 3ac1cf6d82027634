"""Run records: writing, reading and comparing them. docs/run-record.md has the format."""
