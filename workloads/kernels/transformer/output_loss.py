# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
"""A language model's output layer with its cross-entropy, which never holds the logits in fp32.

The forward pass leaves exp(logit - the target's logit) in 16 bits. With the target's entry replaced, and divided by
its sum, a row of that is the gradient of the logits. The division moves to the narrow side of the two backward
products, so they read the matrix as it is. A token whose loss is above 88 overflows, and its loss is infinite.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from kernels.adamw import OnePassAdamW
from kernels.matmul.products import Product, left_and_right, suits, tile_corner, tile_count
from kernels.precision import add_product, matmul_as

PRODUCT = Product(rows=128, columns=256, depth=64, warps=8, stages=4, resident=1)
# The longer the product, the less a saved pass makes up for cuBLAS's faster one.
WIDEST_FUSED = 2048
BLOCK, WARPS = 4096, 8
# Tensor Cores need aligned rows, and GPT-2's vocabulary is odd.
ALIGNMENT = 64
LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def _exponentials(logits, origin, columns, words, dtype: tl.constexpr):
    """Rounded before they are summed, so that each row of the gradient adds up to zero."""
    return tl.where(columns < words, tl.exp2(logits * LOG2_E - origin * LOG2_E), 0.0).to(dtype)


@triton.jit
def _product_kernel(
    x, weight, M, N, K, TRANSPOSED: tl.constexpr, origins, out, partial_sums, words,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, RESIDENT: tl.constexpr,
):  # fmt: skip
    for tile in tl.range(
        tl.program_id(0), tile_count(M, N, ROWS, COLUMNS), tl.num_programs(0), flatten=RESIDENT
    ):
        row, column = tile_corner(tile, M, N, ROWS, COLUMNS)
        parts = left_and_right(x, weight, row, column, K, TRANSPOSED, ROWS, COLUMNS)
        rows = row + tl.arange(0, ROWS)
        origin, total = tl.load(origins + rows, rows < M, other=0.0)[:, None], tl.zeros((ROWS,), tl.float32)
        for part in tl.static_range(2):
            first = column + part * (COLUMNS // 2)
            value = _exponentials(
                parts[part], origin, first + tl.arange(0, COLUMNS // 2)[None, :], words, out.dtype
            )
            total += tl.sum(value.to(tl.float32), 1)
            out.store([row, first], value)
        tl.store(partial_sums + column // COLUMNS * M + rows, total, rows < M)


@triton.jit
def _pass_kernel(logits, origins, partial_sums, N, words, BLOCK: tl.constexpr):
    blocks = tl.cdiv(N, BLOCK)
    row, block = tl.program_id(0) // blocks, tl.program_id(0) % blocks
    columns = block * BLOCK + tl.arange(0, BLOCK)
    logits += row.to(tl.int64) * N + columns
    value = tl.load(logits, columns < N)
    value = _exponentials(value.to(tl.float32), tl.load(origins + row), columns, words, value.dtype)
    tl.store(logits, value, columns < N)
    tl.store(partial_sums + block * (tl.num_programs(0) // blocks) + row, tl.sum(value.to(tl.float32)))


@triton.jit
def _target_logit_kernel(x, weight, targets, out, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    features = tl.load(x + row * WIDTH + columns, columns < WIDTH, other=0.0).to(tl.float32)
    word = tl.load(weight + tl.load(targets + row) * WIDTH + columns, columns < WIDTH, other=0.0)
    tl.store(out + row, tl.sum(features * word.to(tl.float32)))


@triton.jit
def _scale_rows_kernel(x, factors, out, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    value = tl.load(x + row * WIDTH + columns, columns < WIDTH).to(tl.float32) * tl.load(factors + row)
    tl.store(out + row * WIDTH + columns, value, columns < WIDTH)


def output_loss(x: Tensor, weight: Tensor, targets: Tensor, optimizer: OnePassAdamW | None = None) -> Tensor:
    """Each token's cross-entropy of x @ weight.T, flat and in fp32. `x` must have fp32's range: bf16, not fp16.

    Before a step's last micro-step, the weight's gradient goes straight into the `optimizer`'s sum.
    """
    x, targets = x.flatten(0, -2).contiguous(), targets.flatten().contiguous()
    losses: Tensor = _OutputLoss.apply(x, weight, targets, optimizer)  # type: ignore[no-untyped-call]
    return losses


def _padded(weight: Tensor, dtype: torch.dtype) -> Tensor:
    if not (missing := -len(weight) % ALIGNMENT):
        return weight.to(dtype)
    padded = weight.new_empty(len(weight) + missing, weight.shape[1], dtype=dtype)
    padded[:-missing], padded[-missing:] = weight, 0
    return padded


def _exponentials_and_sums(x: Tensor, weight: Tensor, origins: Tensor, words: int) -> tuple[Tensor, Tensor]:
    if suits(x) and x.shape[1] <= WIDEST_FUSED:
        out = x.new_empty(len(x), len(weight))
        partial_sums = origins.new_empty(triton.cdiv(len(weight), PRODUCT.columns), len(x))
        _product_kernel[PRODUCT.grid(out)](
            *PRODUCT.operands(x, weight.T),
            origins,
            PRODUCT.left_halves(out),
            partial_sums,
            words,
            **PRODUCT.options(),
        )
    else:
        out, partial_sums = x @ weight.T, origins.new_empty(triton.cdiv(len(weight), BLOCK), len(x))
        _pass_kernel[(partial_sums.numel(),)](
            out, origins, partial_sums, len(weight), words, BLOCK, num_warps=WARPS
        )
    return out, partial_sums.sum(0)


def _scale_rows(x: Tensor, factors: Tensor) -> Tensor:
    out = torch.empty_like(x)
    _scale_rows_kernel[(len(x),)](x, factors, out, x.shape[1], triton.next_power_of_2(x.shape[1]))
    return out


class _OutputLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, targets: Tensor, optimizer: OnePassAdamW | None
    ) -> Tensor:
        rounded, origins = _padded(weight, x.dtype), x.new_empty(len(x), dtype=torch.float32)
        _target_logit_kernel[(len(x),)](
            x, rounded, targets, origins, x.shape[1], triton.next_power_of_2(x.shape[1])
        )
        exponentials, sums = _exponentials_and_sums(x, rounded, origins, len(weight))
        # The target's own entry is 1 but for the rounding of its logit, so it is read, not assumed.
        others = (sums - exponentials.gather(1, targets[:, None])[:, 0]).clamp(min=0)
        exponentials.scatter_(1, targets[:, None], -others[:, None].to(x.dtype))
        ctx.weight, ctx.optimizer = weight, optimizer
        ctx.save_for_backward(x, rounded, exponentials, others)
        return others.log1p()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, rounded, exponentials, others = ctx.saved_tensors
        factors = grad / (1 + others)
        weight, scaled, grad_weight = ctx.weight, _scale_rows(x, factors), None
        if ctx.optimizer and not ctx.optimizer.in_last_micro_step:
            add_product(ctx.optimizer.sum_of(weight), exponentials.T[: len(weight)], scaled)
        else:
            grad_weight = matmul_as(exponentials.T, scaled, weight.dtype)[: len(weight)]
        return _scale_rows(exponentials @ rounded, factors), grad_weight, None, None
