"""One module for each trainer, which translates its calls into the moments of a run."""
