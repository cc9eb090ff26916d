# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
"""AdamW in one pass: it reads 16-bit gradients, updates fp32 weights, and writes the next step's copy of them.

It counts steps on the host, so a CUDA graph cannot replay it.
"""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

from kernels.matmul.fp8 import Tile, store_fp8, tile_of, to_fp8
from kernels.matmul.projection import Fp8Projection
from kernels.widening import widen

PLAIN, TO_FP8 = Tile(rows=4, columns=512, warps=8), Tile(rows=32, columns=64, warps=4)


@triton.jit
def update(
    gradient, offsets, mask, master, mean, square, mean_correction, square_correction,
    RATE: tl.constexpr, BETA1: tl.constexpr, BETA2: tl.constexpr, EPS: tl.constexpr, DECAY: tl.constexpr,
):  # fmt: skip
    """Updates a tile of the state, and returns its new weights."""
    first = BETA1 * tl.load(mean + offsets, mask, other=0.0) + (1 - BETA1) * gradient
    second = BETA2 * tl.load(square + offsets, mask, other=0.0) + (1 - BETA2) * gradient * gradient
    weight = tl.load(master + offsets, mask, other=0.0) * (1 - RATE * DECAY)
    weight -= RATE * mean_correction * first / (tl.sqrt(second * square_correction) + EPS)
    tl.store(mean + offsets, first, mask)
    tl.store(square + offsets, second, mask)
    tl.store(master + offsets, weight, mask)
    return weight


@triton.jit
def _update_kernel(
    grad, earlier, height, width, out, by_columns, scale, peaks, master, mean, square, mean_correction,
    square_correction, RATE: tl.constexpr, BETA1: tl.constexpr, BETA2: tl.constexpr, EPS: tl.constexpr,
    DECAY: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    rows, columns = tile_of(ROWS, COLUMNS)
    offsets, mask = rows * width + columns, (rows < height) & (columns < width)
    gradient = tl.load(grad + offsets, mask, other=0.0).to(tl.float32)
    if earlier is not None:
        gradient += tl.load(earlier + offsets, mask, other=0.0)
    weight = update(
        gradient, offsets, mask, master, mean, square, mean_correction, square_correction, RATE, BETA1, BETA2,
        EPS, DECAY,
    )  # fmt: skip
    if peaks is not None:
        store_fp8(weight, rows, columns, mask, height, width, out, by_columns, scale, peaks)
    elif out is not None:
        tl.store(out + offsets, weight, mask)


class State(NamedTuple):
    master: Tensor
    mean: Tensor
    square: Tensor


class OnePassAdamW:
    """Takes over the fp32 weights. The model's matrices become copies in `dtype`, and so get gradients in it.

    A matrix named in `in_fp8` is kept in its projection instead, and its parameter only receives the gradient.
    A stack of experts' matrices gets no gradient: the kernel that computes it uses it up at once.
    """

    def __init__(
        self, parameters: Iterable[nn.Parameter], dtype: torch.dtype, in_fp8: Mapping[Tensor, Fp8Projection],
        *, lr: float, betas: tuple[float, float], eps: float, weight_decay: float,
    ) -> None:  # fmt: skip
        self._in_fp8, self._settings = in_fp8, (lr, *betas, eps, weight_decay)
        self._betas, self._steps = betas, 0
        self.state: dict[Tensor, State] = {}
        # The gradients of this step's earlier micro-steps, summed in fp32.
        self.earlier: dict[Tensor, Tensor] = {}
        self.in_last_micro_step = True
        for parameter in parameters:
            master = parameter.data
            if projection := in_fp8.get(parameter):
                projection.kept_weight = to_fp8(master, projection.weight_scale)
                parameter.data = master.new_full((), torch.nan, dtype=dtype).expand(master.shape)
            elif master.dim() > 1:
                parameter.data = master.to(dtype)
            self.state[parameter] = State(master, torch.zeros_like(master), torch.zeros_like(master))

    def zero_grad(self) -> None:
        for parameter in self.state:
            parameter.grad = None

    def begin_micro_step(self, *, last: bool) -> None:
        """Moves the gradients so far out of autograd's way, which would sum them in 16 bits."""
        self.in_last_micro_step = last
        for parameter in self.state:
            grad, parameter.grad = parameter.grad, None
            if grad is not None and grad.is_sparse:
                rows, values = grad._indices()[0], grad._values().float()
                self.sum_of(parameter).index_put_((rows,), values, accumulate=True)
            elif grad is not None:
                if not (has_sum := parameter in self.earlier):
                    self.earlier[parameter] = torch.empty_like(self.state[parameter].master)
                widen(grad, self.earlier[parameter].view(1, -1), add=has_sum)

    def sum_of(self, parameter: Tensor) -> Tensor:
        """For a kernel to add to, in any micro-step but the last."""
        if parameter not in self.earlier:
            self.earlier[parameter] = torch.zeros_like(self.state[parameter].master)
        return self.earlier[parameter]

    def step(self) -> None:
        for parameter in self.state:
            if parameter.dim() <= 2:
                self._update(parameter)
        self._steps += 1

    def update_arguments(self, parameter: Tensor) -> tuple[object, ...]:
        """Those of `update`, from `master` on."""
        corrections = (1 / (1 - beta ** (self._steps + 1)) for beta in self._betas)
        return *self.state[parameter], *corrections, *self._settings

    def _update(self, parameter: Tensor) -> None:
        assert parameter.grad is not None
        shape, tile = torch.atleast_2d(self.state[parameter].master).shape, PLAIN
        out: tuple[Tensor | None, ...] = (parameter if parameter.dim() == 2 else None, None, None, None)
        if (projection := self._in_fp8.get(parameter)) and projection.kept_weight:
            out, tile = (*projection.kept_weight, projection.weight_scale.peaks), TO_FP8
        _update_kernel[tile.grid(shape)](
            parameter.grad.contiguous(), self.earlier.pop(parameter, None), *shape, *out,
            *self.update_arguments(parameter), tile.rows, tile.columns, num_warps=tile.warps,
        )  # fmt: skip
