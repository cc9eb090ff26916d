# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
"""The experts' gated MLPs. The router's share scales a row at the gate, where it is narrowest."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from kernels.adamw import OnePassAdamW
from kernels.experts.product import grouped_product
from kernels.experts.weight_gradient import weight_gradient

WARPS = 4


@triton.jit
def _gate_kernel(halves, shares, grad, out, grad_shares, WIDTH: tl.constexpr, COLUMNS: tl.constexpr):
    """share * silu(gate) * up from [gate, up], or with `grad` the gradients of [gate, up] and of the share."""
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, COLUMNS)
    known, wide, narrow = columns < WIDTH, row * 2 * WIDTH + columns, row * WIDTH + columns
    gate = tl.load(halves + wide, known, other=0.0).to(tl.float32)
    up = tl.load(halves + wide + WIDTH, known, other=0.0).to(tl.float32)
    share, opening = tl.load(shares + row), tl.sigmoid(gate)
    if grad is None:
        tl.store(out + narrow, share * gate * opening * up, known)
    else:
        passed = tl.load(grad + narrow, known, other=0.0).to(tl.float32) * opening
        tl.store(out + wide, share * passed * up * (1 + gate * (1 - opening)), known)
        tl.store(out + wide + WIDTH, share * passed * gate, known)
        tl.store(grad_shares + row, tl.sum(passed * gate * up))


def _gate(
    halves: Tensor, shares: Tensor, grad: Tensor | None, out: Tensor, grad_shares: Tensor | None
) -> None:
    width = halves.shape[1] // 2
    _gate_kernel[(len(halves),)](
        halves, shares, grad, out, grad_shares, width, triton.next_power_of_2(width), num_warps=WARPS
    )


def experts_mlp(
    rows: Tensor, shares: Tensor, ends: Tensor, weight_in: Tensor, weight_out: Tensor,
    optimizer: OnePassAdamW | None = None,
) -> Tensor:  # fmt: skip
    """`rows` are sorted by expert, and `ends` holds the end of each expert's. `optimizer` takes the weights' gradients."""
    out: Tensor = _ExpertsMlp.apply(rows, shares, ends, weight_in, weight_out, optimizer)  # type: ignore[no-untyped-call]
    return out


class _ExpertsMlp(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, shares: Tensor, ends: Tensor, weight_in: Tensor, weight_out: Tensor,
        optimizer: OnePassAdamW | None,
    ) -> Tensor:  # fmt: skip
        entering, leaving = weight_in.to(rows.dtype), weight_out.to(rows.dtype)
        halves = grouped_product(rows, entering.mT, ends)
        _gate(halves, shares, None, hidden := rows.new_empty(len(rows), leaving.shape[2]), None)
        ctx.ends, ctx.weights, ctx.optimizer = ends, (weight_in, weight_out), optimizer
        ctx.save_for_backward(rows, shares, halves, hidden, entering, leaving)
        return grouped_product(hidden, leaving.mT, ends)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        rows, shares, halves, hidden, entering, leaving = ctx.saved_tensors
        ends, (weight_in, weight_out), grad = ctx.ends, ctx.weights, grad.contiguous()
        grad_halves, grad_shares = torch.empty_like(halves), torch.empty_like(shares)
        _gate(halves, shares, grouped_product(grad, leaving, ends), grad_halves, grad_shares)
        grad_rows = grouped_product(grad_halves, entering, ends)
        # Last, since these may change the weights.
        grad_in = weight_gradient(grad_halves, rows, ends, weight_in, ctx.optimizer)
        grad_out = weight_gradient(grad, hidden, ends, weight_out, ctx.optimizer)
        return grad_rows, grad_shares, None, grad_in, grad_out, None
