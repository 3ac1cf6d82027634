"""Joining a trainer: the set-up of a run, its recorder and checkpoints, and one module for each kind of trainer."""
