"""What a mixture of experts adds to a language model's training: split experts, its first weights, and their load."""

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from harness.pytorch import TorchRun
from harness.pytorch.language_model.layers import LanguageModel
from harness.pytorch.language_model.training import FIRST_DEVIATION, LanguageTraining
from moe.dispatch import experts_by_rank
from moe.model import mixtures, without_weights
from moe.sizes import Size

STACKS = ("experts_in", "experts_out")


def first_deviation(name: str, layers: int) -> float:
    """A token's own embedding must outweigh what the layers add, or all tokens choose the same few experts."""
    if "embedding" in name:
        return 1
    return FIRST_DEVIATION / math.sqrt(2 * layers) if name.endswith("_out") else FIRST_DEVIATION


class MoeTraining(LanguageTraining):
    # Random tokens teach the routers nothing useful, and a faster drift would change the load during a run.
    LEARNING_RATE = 1e-7
    CHECKED_LAYERS = 1
    size: Size

    def __init__(self, run: TorchRun, size: Size, length: int, *, fp8: bool) -> None:
        if run.world_size > size.experts:
            message = f"This size has {size.experts} experts a layer, too few for {run.world_size} ranks."
            run.fail("bad-arguments", message, f"Run moe on at most {size.experts} ranks.")
        super().__init__(run, size, length, fp8=fp8)
        self._owned = experts_by_rank(size.experts, run.world_size)

    def without_weights(self, **changes: Any) -> LanguageModel:
        return without_weights(self.size._replace(**changes), self.length, self.run.device)

    def fuse(self, model: LanguageModel) -> LanguageModel:
        from moe.fused import fuse  # needs Triton

        return fuse(model, fp8=self.fp8)

    def revision(self, micro_steps: int) -> int:
        return 3 if micro_steps > 1 and not self.sharded else 2

    def build(self, tokens: int, learning_rate: float | None = None) -> None:
        super().build(tokens, learning_rate)
        if self.fused:
            for block in self.model.blocks:
                block.optimizer = self.one_pass

    def figures(self) -> dict[str, float]:
        """How many times the mean the busiest expert of any layer received, in the last micro-step."""
        chosen = (mixture.chosen.flatten() for mixture in mixtures(self.model))
        counts = torch.stack([each.bincount(minlength=self.size.experts) for each in chosen])
        if self.sharded:
            dist.all_reduce(counts)
        return {"busiest_expert_load": float(counts.max() / counts.double().mean())}

    def _checked_model(self, tokens: Tensor) -> LanguageModel:
        model = super()._checked_model(tokens)
        with torch.no_grad():
            model(tokens)
        for mixture in mixtures(model):
            mixture.pinned = True
        return model

    def _split_otherwise(self) -> list[nn.Parameter]:
        own = self._owned[self.run.rank]
        for mixture in mixtures(self.model):
            for name in STACKS:
                setattr(mixture, name, nn.Parameter(getattr(mixture, name)[own].clone()))
        return [getattr(mixture, name) for mixture in mixtures(self.model) for name in STACKS]

    def _draw(self, name: str, weight: Tensor, generator: torch.Generator) -> None:
        deviation = first_deviation(name, self.size.layers)
        if name.endswith(STACKS) and len(weight) < self.size.experts:
            whole = weight.new_empty(self.size.experts, *weight.shape[1:])
            weight.copy_(whole.normal_(std=deviation, generator=generator)[self._owned[self.run.rank]])
        else:
            weight.normal_(std=deviation, generator=generator)

    def _whole(self, name: str, weight: Tensor) -> Tensor:
        if not self.sharded:
            return weight
        whole, owned = weight.new_empty(self.size.experts, *weight.shape[1:]), self._owned
        whole[owned[self.run.rank]] = weight
        for rank, part in enumerate(owned):
            dist.broadcast(whole[part], rank)
        return whole
