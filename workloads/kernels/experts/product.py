# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
"""Multiplies each expert's rows by its own matrix. On Hopper, a program stores one tile while it loads the next."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.ragged_tma import create_ragged_descriptor, to_ragged_indices
from triton.tools.tensor_descriptor import TensorDescriptor

from kernels.matmul.products import Product, halves, suits

PRODUCT = Product(rows=128, columns=256, depth=64, warps=8, stages=4, resident=1)


@triton.jit
def _product_kernel(
    x, matrices, out, ends, EXPERTS: tl.constexpr, LANES: tl.constexpr, N: tl.constexpr,
    K: tl.constexpr, TRANSPOSED: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, RESIDENT: tl.constexpr,
):  # fmt: skip
    DEPTH: tl.constexpr = x.block_shape[1]
    ACROSS: tl.constexpr = (N + COLUMNS - 1) // COLUMNS
    each = tl.arange(0, LANES)
    starts = tl.load(ends + each - 1, (each > 0) & (each < EXPERTS), other=0)
    heights = tl.cdiv(tl.load(ends + each, each < EXPERTS, other=0) - starts, ROWS)
    bottoms = tl.cumsum(heights)
    for tile in tl.range(tl.program_id(0), tl.sum(heights) * ACROSS, tl.num_programs(0), flatten=RESIDENT):
        above, column = bottoms <= tile // ACROSS, tile % ACROSS * COLUMNS
        # One sum gives both: the experts above this tile, and their rows of tiles.
        both = tl.sum(tl.where(above, heights * 2 * LANES + 1, 0))
        expert, row = both % (2 * LANES), (tile // ACROSS - both // (2 * LANES)) * ROWS
        start = tl.load(ends + expert - 1, expert > 0, other=0)
        count = tl.load(ends + expert) - start
        total = tl.zeros((ROWS, COLUMNS), tl.float32)
        # What a tile reads of the next expert's meets zeros, or is not stored.
        for step in range(tl.cdiv(K, DEPTH)):
            if TRANSPOSED:
                factor = matrices.load([expert * N + column, step * DEPTH]).T
            else:
                factor = matrices.load([expert * K + step * DEPTH, column])
            total = tl.dot(x.load([start + row, step * DEPTH]), factor, total)
        parts = halves(total.to(out.dtype))
        first, second, third = to_ragged_indices(start, count, row)
        for part in tl.static_range(2):
            out.store(
                [first, second, third, column + part * (COLUMNS // 2)], parts[part].reshape(out.block_shape)
            )


def grouped_product(x: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    """`matrices` is (expert, input, output), or a transposed view. `ends` holds the end of each expert's rows."""
    if not suits(x):
        return torch._grouped_mm(x, matrices, ends)
    (experts, depth, width), tile, transposed = matrices.shape, PRODUCT, matrices.stride(2) != 1
    stacked = (matrices.mT if transposed else matrices).flatten(0, 1)
    out = x.new_empty(len(x), width)
    _product_kernel[tile.grid(out)](
        TensorDescriptor.from_tensor(x, [tile.rows, tile.depth]),
        TensorDescriptor.from_tensor(stacked, [tile.columns, tile.depth] if transposed else [tile.depth, tile.columns]),
        create_ragged_descriptor(out, [tile.rows, tile.columns // 2]),
        ends, experts, triton.next_power_of_2(experts), width, depth, transposed, **tile.options(),
    )  # fmt: skip
    return out
