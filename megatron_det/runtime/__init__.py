"""One run, from configure to close."""
