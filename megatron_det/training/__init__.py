"""The built-in trainer, the wrapper for users' scripts, and the launcher."""
