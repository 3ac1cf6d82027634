"""Starting processes: the ranks of a job, and the independent launches of `verify` and `test`."""
