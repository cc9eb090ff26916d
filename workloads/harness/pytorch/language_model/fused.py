"""A language model on Trainmark's kernels. A block leaves its last addition to the next normalisation."""

from typing import Any

import torch
from torch import Tensor, nn

from harness.pytorch.language_model.layers import LanguageModel
from kernels.adamw import OnePassAdamW
from kernels.matmul.fp8 import Scales, to_fp8
from kernels.matmul.projection import Fp8Projection, Projection
from kernels.normalization.add_norm import add_norm
from kernels.precision import compute_dtype
from kernels.transformer.output_loss import output_loss

# The residual stream, or the two terms whose sum it is.
Terms = Tensor | tuple[Tensor, Tensor]


class FusedBlock(nn.Module):
    """Shares the parameters of `block`. Each of its dense matrices has a projection, in 16 bits or in FP8."""

    MATRICES: tuple[str, ...]

    def __init__(self, block: Any, scales: Scales | None) -> None:
        super().__init__()
        self.block = block
        self.projections = [Fp8Projection(scales) if scales else Projection() for _ in self.MATRICES]
        self.has_new_weights = False

    def enter(self, terms: Terms) -> tuple[Tensor, Tensor]:
        """The residual stream, and its normalisation for attention."""
        if self.has_new_weights:
            self._trade_weights_for_fp8()
        x, branch = (terms.to(compute_dtype(terms)), None) if isinstance(terms, Tensor) else terms
        return add_norm(x, branch, self.block.attention_norm)

    def weights_in_fp8(self) -> dict[Tensor, Fp8Projection]:
        return {
            getattr(self.block, name): projection
            for name, projection in zip(self.MATRICES, self.projections, strict=True)
            if isinstance(projection, Fp8Projection)
        }

    @torch.no_grad()
    def _trade_weights_for_fp8(self) -> None:
        """The gathered matrices then only receive gradients. FSDP gives them memory again at its next gather."""
        for weight, projection in self.weights_in_fp8().items():
            projection.kept_weight = to_fp8(weight, projection.weight_scale)
            weight.untyped_storage().resize_(0)
        self.has_new_weights = False


class FusedHead(nn.Module):
    # Set where it holds the head's weights.
    optimizer: OnePassAdamW | None = None

    def __init__(self, head: Any) -> None:
        super().__init__()
        self.head = head

    def forward(self, terms: tuple[Tensor, Tensor], targets: Tensor) -> Tensor:
        return output_loss(add_norm(*terms, self.head.norm)[1], self.head.words, targets, self.optimizer)


class FusedModel(LanguageModel):
    """The same function as `model`, on the same parameters."""

    def __init__(self, model: LanguageModel, kind: type[FusedBlock], *, fp8: bool) -> None:
        count = len(model.blocks) * len(kind.MATRICES) * Fp8Projection.SCALES
        scales = Scales(count, model.rotary.device) if fp8 else None
        blocks = [kind(block, scales) for block in model.blocks]
        super().__init__(model.embedding, blocks, FusedHead(model.head), model.rotary)
        self.scales, self.fused_blocks = scales, blocks

    def cast_gathered_weights_once(self) -> None:
        """Call before each step in which FSDP gathers the weights only once."""
        for block in self.fused_blocks:
            block.has_new_weights = True

    def weights_in_fp8(self) -> dict[Tensor, Fp8Projection]:
        return {
            weight: each for block in self.fused_blocks for weight, each in block.weights_in_fp8().items()
        }
