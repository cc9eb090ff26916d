"""Mixed precision for operators that autocast does not know."""

import torch
from torch import Tensor


def compute_dtype(x: Tensor) -> torch.dtype:
    """The precision in which a stock convolution would process `x` here."""
    device_type = x.device.type
    return torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else x.dtype


def matmul_as(left: Tensor, right: Tensor, dtype: torch.dtype) -> Tensor:
    """Multiply two matrices straight into `dtype`, which saves a weight gradient its own cast."""
    if left.dtype == dtype or not left.is_cuda:
        return torch.mm(left, right).to(dtype)
    return torch.mm(left, right, out_dtype=dtype)


def add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """Adds left @ right to `total`, in the precision of that."""
    if left.dtype == total.dtype or not left.is_cuda:
        total += torch.mm(left, right)
    else:
        torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
