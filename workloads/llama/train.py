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

    def revision(self, micro_steps: int) -> int | None:
        if self.sharded:
            return 3
        return 2 if micro_steps > 1 else None


def main() -> None:
    options = command.argument_parser(__doc__, SIZES).parse_args()
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        command.use_expandable_segments()
    with TorchRun("llama", options) as run:
        command.train(run, LlamaTraining, SIZES, size_for)


if __name__ == "__main__":
    main()
