"""The tables of rules. The check, `doctor` and the docs all read the same rows. Nothing here imports torch
until ranks compare their settings.
"""
