"""Train a model of Llama 3 8B's shape on random tokens, in bf16 or FP8. Several ranks shard it with FSDP2."""

import os
import sys
from pathlib import Path
from typing import Any

sys.path.insert(1, str(Path(__file__).resolve().parents[1]))

from harness.pytorch import TorchRun
from harness.pytorch.language_model import command
from harness.pytorch.language_model.layers import LanguageModel
from harness.pytorch.language_model.training import LanguageTraining
from llama.model import without_weights
from llama.sizes import SIZES, Size, size_for

# Rises when the speed of `tuned` on several GPUs changes, so that no older result is taken as a baseline.
SHARDED_REVISION = 3


class LlamaTraining(LanguageTraining):
    # Low enough that a soak on random tokens keeps its activations random: their values change a GPU's speed.
    LEARNING_RATE = 1e-5
    CHECKED_LAYERS = 2
    size: Size

    def without_weights(self, **changes: Any) -> LanguageModel:
        return without_weights(self.size._replace(**changes), self.length, self.run.device)

    def fuse(self, model: LanguageModel) -> LanguageModel:
        from llama.fused import fuse  # needs Triton

        return fuse(model, fp8=self.fp8)

    def build(self, tokens: int, learning_rate: float | None = None) -> None:
        super().build(tokens, learning_rate)
        if self.fused and self.sharded:
            self.run.configure(kernels_revision=SHARDED_REVISION)


def main() -> None:
    options = command.argument_parser(__doc__, SIZES).parse_args()
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        command.use_expandable_segments()
    with TorchRun("llama", options) as run:
        command.train(run, LlamaTraining, SIZES, size_for)


if __name__ == "__main__":
    main()
