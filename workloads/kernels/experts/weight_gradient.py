# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
"""Each expert's weight gradient, from its own rows. In training, AdamW uses it up before it leaves the registers.

An expert sees few tokens for its size, so most of the work is to move the optimizer's state.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kernels.adamw import OnePassAdamW, update
from kernels.matmul.products import Product, halves

# Each with its limit on registers. Programs then share a multiprocessor, so one multiplies while another moves data.
UPDATING = Product(rows=128, columns=128, depth=64, warps=8, stages=3), 128
SUMMING = Product(rows=128, columns=128, depth=32, warps=4, stages=4), 168


@triton.jit
def _kernel(
    grad, x, ends, earlier, out, master, mean, square, mean_correction, square_correction,
    RATE: tl.constexpr, BETA1: tl.constexpr, BETA2: tl.constexpr, EPS: tl.constexpr, DECAY: tl.constexpr,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    expert, row, column = tl.program_id(2), tl.program_id(1) * ROWS, tl.program_id(0) * COLUMNS
    start = tl.load(ends + expert - 1, expert > 0, other=0)
    count = tl.load(ends + expert) - start
    rows, columns, tokens = (
        row + tl.arange(0, ROWS),
        column + tl.arange(0, COLUMNS),
        tl.arange(0, DEPTH)[:, None],
    )
    grad += start.to(tl.int64) * HEIGHT + tokens * HEIGHT + rows[None, :] % HEIGHT
    x += start.to(tl.int64) * WIDTH + tokens * WIDTH + columns[None, :] % WIDTH
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for done in range(0, count, DEPTH):
        own = tokens < count - done
        total = tl.dot(tl.load(grad, own, other=0.0).T, tl.load(x, own, other=0.0), total)
        grad += DEPTH * HEIGHT
        x += DEPTH * WIDTH

    # A quarter at a time, to leave registers for the optimizer's state.
    left, right = halves(total)
    quarters = halves(left) + halves(right)
    for part in tl.static_range(4):
        across = column + part * (COLUMNS // 4) + tl.arange(0, COLUMNS // 4)[None, :]
        offsets = expert.to(tl.int64) * (HEIGHT * WIDTH) + (rows[:, None] * WIDTH + across)
        mask, value = (rows[:, None] < HEIGHT) & (across < WIDTH), quarters[part]
        if earlier is not None:
            value += tl.load(earlier + offsets, mask, other=0.0)
        if master is not None:
            value = update(
                value, offsets, mask, master, mean, square, mean_correction, square_correction, RATE, BETA1,
                BETA2, EPS, DECAY,
            )  # fmt: skip
        tl.store(out + offsets, value, mask)


def weight_gradient(
    grad: Tensor, x: Tensor, ends: Tensor, weight: Tensor, optimizer: OnePassAdamW | None
) -> Tensor | None:
    """Of (expert, output, input) `weight`. With `optimizer` it returns nothing, and the last micro-step changes `weight`."""
    earlier = optimizer.earlier.pop(weight, None) if optimizer else None
    state: tuple[object, ...] = (None,) * 10
    tile, registers = SUMMING
    if optimizer and optimizer.in_last_micro_step:
        out, state = weight, optimizer.update_arguments(weight)
        tile, registers = UPDATING
    else:
        out = torch.empty_like(weight, dtype=torch.float32) if earlier is None else earlier
        if optimizer:
            optimizer.earlier[weight] = out
    experts, height, width = weight.shape
    _kernel[triton.cdiv(width, tile.columns), triton.cdiv(height, tile.rows), experts](
        grad, x, ends, earlier, out, *state, height, width, tile.rows, tile.columns, tile.depth,
        num_warps=tile.warps, num_stages=tile.stages, maxnreg=registers,
    )  # fmt: skip
    return None if optimizer else out
