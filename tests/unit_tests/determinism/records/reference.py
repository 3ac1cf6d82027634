"""The digests as docs/formats.md defines them, in plain Python."""

import hashlib

import torch

M = 2**64


def splitmix(n):
    z = (n + 1) * 0x9E3779B97F4A7C15 % M
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % M
    z = (z ^ z >> 27) * 0x94D049BB133111EB % M
    return z ^ z >> 31


def tensor_digest(tensor, offset=0):
    data = (
        bytes(tensor.detach().cpu().flatten().clone().view(torch.uint8).tolist()) if tensor.numel() else b""
    )
    width = min(tensor.element_size(), 4)
    total = 0
    for start in range(0, len(data), width):
        row, column = divmod((offset * tensor.element_size() + start) // width, 4096)
        word = int.from_bytes(data[start : start + width], "little", signed=True)
        total += word * (splitmix(2 * row + 1) | 1) * (splitmix(2 * column) | 1)
    return total % M


def state_digest(tensors):
    """`tensors` maps "name/role" to a whole tensor."""
    total = 0
    for label, tensor in tensors.items():
        key = int.from_bytes(hashlib.sha256(label.encode()).digest()[:8], "little") | 1
        total += key * tensor_digest(tensor)
    return f"{total % M:016x}"
