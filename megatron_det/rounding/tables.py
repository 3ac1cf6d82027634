"""What the first version hands to later launches, by global index: its initial weights and its routers' logits."""

import hashlib
import os
from pathlib import Path

import numpy as np
import torch
from torch import Tensor


class Tables:
    """Files of float32 that all ranks of one machine share. `folder` is the first version's."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def _path(self, name: object) -> Path:
        return self._folder / f"{hashlib.sha256(repr(name).encode()).hexdigest()[:24]}.float32"

    def write(self, name: object, numbers: Tensor, values: Tensor) -> None:
        if not numbers.numel():
            return
        self._folder.mkdir(parents=True, exist_ok=True)
        with open(self._path(name), "a+b") as file:
            os.posix_fallocate(file.fileno(), 0, 4 * (int(numbers.max()) + 1))  # it never shortens the file
            table = np.memmap(file, np.float32, "r+")
            table[numbers.numpy()] = values.detach().reshape(-1).float().cpu().numpy()

    def read(self, name: object, numbers: Tensor, like: Tensor) -> Tensor | None:
        """None if the first version wrote no such elements."""
        path = self._path(name)
        if not (numbers.numel() and path.exists() and 4 * int(numbers.max()) < path.stat().st_size):
            return None
        values = np.memmap(path, np.float32, "r")[numbers.numpy()]
        return torch.from_numpy(values).to(like).view(like.shape)
