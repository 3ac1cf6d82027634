import torch


@torch.compile
def doubled(x):
    return x + x


@torch.compile
def copied(x):
    return x.clone()


@torch.compile
def scattered(x, index):
    return x.index_add(0, index, x)
