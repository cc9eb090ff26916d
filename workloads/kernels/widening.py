# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
"""Moves 16-bit gradients into fp32 at the memory's full rate. PyTorch's kernels that cast reach about half of it."""

import functools
import warnings

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK, WARPS = 2048, 8


@triton.jit
def _widen_kernel(source, target, count, width, target_stride, ADD: tl.constexpr, BLOCK: tl.constexpr):
    row, columns = tl.program_id(1).to(tl.int64), tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    known, offsets = columns < width, row * width + columns
    value = tl.load(source + offsets, known & (offsets < count), other=0.0).to(tl.float32)
    target += row * target_stride + columns
    if ADD:
        value += tl.load(target, known)
    tl.store(target, value, known)


def widen(source: Tensor, target: Tensor, *, add: bool = False) -> None:
    """Copies or adds `source`, taken as flat and followed by zeros, to the rows of the matrix `target`."""
    rows, width = target.shape
    _widen_kernel[triton.cdiv(width, BLOCK), rows](
        source.contiguous(), target, source.numel(), width, target.stride(0), add, BLOCK, num_warps=WARPS
    )


def pack(tensors: list[Tensor], dim: int, num_chunks: int, *, out: Tensor) -> None:
    """FSDP's input to a reduce-scatter: a row for each rank, with its part of every gradient."""
    assert dim == 0
    widths = [triton.cdiv(len(each), num_chunks) * each[0].numel() for each in tensors]
    for gradient, parts in zip(tensors, out.split(widths, 1), strict=True):
        widen(gradient, parts)


@functools.cache
def pack_for_fsdp() -> torch.library.Library:
    """For the rest of this process. A PyTorch whose FSDP does not call this operator packs as it would have."""
    library = torch.library.Library("fsdp", "IMPL")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that it replaces a kernel
        library.impl("chunk_cat", pack, "CUDA", allow_override=True)
    return library
