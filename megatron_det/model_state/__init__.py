"""A model's and optimizer's tensors, by global name and index."""
