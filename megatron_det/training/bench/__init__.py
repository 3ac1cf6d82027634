"""`bench step`: what each guarantee adds to the time and memory of a training step."""
