"""Transformer Engine without a GPU: its real Python layer, over torch versions of its compiled functions.

The stand-ins follow each function's documented behaviour and the calling conventions of version 2.21. They do not
give the bits of the real kernels, and say nothing of whether those repeat.
"""
