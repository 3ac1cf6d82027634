"""The CPU layer, which lets Megatron train without a GPU. None of it is installed when a GPU is in use."""
