"""The training kernels of `mamba_ssm`, which Megatron's Mamba mixer imports by these names."""

from typing import Any

import torch
from torch import Tensor, nn

from megatron_det.cpu.engine.extension import Extension, missing

_norms = Extension("mamba_ssm.ops.triton.layernorm_gated")
_scans = Extension("mamba_ssm.ops.triton.ssd_combined")
MODULES = _norms, _scans


@_norms.provides
class RMSNorm(nn.Module):
    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-5,
        group_size: int | None = None,
        norm_before_gate: bool = True,
        **placement: Any,
    ) -> None:
        super().__init__()
        self.eps, self.group_size, self.norm_before_gate = eps, group_size or hidden_size, norm_before_gate
        self.weight = nn.Parameter(torch.ones(hidden_size, **placement))

    def forward(self, x: Tensor, z: Tensor | None = None) -> Tensor:
        gate = 1 if z is None else nn.functional.silu(z.float())
        before, after = (1, gate) if self.norm_before_gate else (gate, 1)
        groups = (x.float() * before).unflatten(-1, (-1, self.group_size))
        normalised = groups * (groups.square().mean(-1, keepdim=True) + self.eps).rsqrt()
        return (normalised.flatten(-2) * self.weight.float() * after).to(x.dtype)


@_scans.provides
def mamba_split_conv1d_scan_combined(
    zxbcdt: Tensor,
    conv1d_weight: Tensor,
    conv1d_bias: Tensor,
    dt_bias: Tensor,
    A: Tensor,
    D: Tensor,
    chunk_size: int,
    *,
    activation: str = "silu",
    headdim: int | None = None,
    ngroups: int = 1,
    norm_before_gate: bool = True,
    seq_idx: Tensor | None = None,
) -> Tensor:
    """A causal convolution, Mamba-2's scan as one product over the sequence, and the gate."""
    if seq_idx is not None:
        missing("Mamba's scan in the thd format")
    length, heads, (channels, taps) = zxbcdt.shape[1], len(A), conv1d_weight.shape
    inner = heads * (headdim or D.shape[1])
    z, xbc, dt = zxbcdt.float().split([inner, channels, heads], -1)
    mixed, padded = conv1d_bias.float(), nn.functional.pad(xbc, (0, 0, taps - 1, 0))
    for tap in range(taps):
        mixed = mixed + padded[:, tap : tap + length] * conv1d_weight[:, tap].float()
    x, b, c = nn.functional.silu(mixed).split([inner, (channels - inner) // 2, (channels - inner) // 2], -1)
    x, b, c = x.unflatten(-1, (heads, -1)), b.unflatten(-1, (ngroups, -1)), c.unflatten(-1, (ngroups, -1))

    dt = nn.functional.softplus(dt + dt_bias)
    total, later = (dt * A).cumsum(1), torch.ones(length, length, dtype=torch.bool).triu(1)
    decay = (total[:, :, None] - total[:, None]).masked_fill(later[..., None], -torch.inf).exp()
    weights = torch.einsum("btgn,bsgn->btsg", c, b).repeat_interleave(heads // ngroups, -1) * decay
    y = torch.einsum("btsh,bshp->bthp", weights, x * dt[..., None]) + x * D.float().view(heads, -1)
    return (y.flatten(-2) * nn.functional.silu(z)).to(zxbcdt.dtype)
