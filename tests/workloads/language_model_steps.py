"""Takes three steps of llama or moe on fixed tokens, which the ranks share out, and saves what they did to the weights."""

import sys
from pathlib import Path
from unittest import mock

sys.path.append(str(Path(__file__).resolve().parents[2] / "workloads"))

import torch

import kernels.adamw  # noqa: F401  # before `widen` is watched, so that only FSDP's calls count
import llama.sizes
import moe.sizes
from harness.pytorch import TorchRun
from harness.pytorch.language_model.command import argument_parser
from kernels import widening
from llama.train import LlamaTraining
from moe.training import MoeTraining

STEPS, SEQUENCES = 3, 12
WORKLOADS = {"llama": (LlamaTraining, llama.sizes.SIZES), "moe": (MoeTraining, moe.sizes.SIZES)}

parser = argument_parser(__doc__, ["tiny"])
parser.add_argument("result", type=Path)
parser.add_argument("workload", choices=WORKLOADS)
options = parser.parse_args()
with (
    TorchRun(options.workload, options) as run,
    mock.patch.object(widening, "widen", wraps=widening.widen) as packing,
):
    kind, sizes = WORKLOADS[options.workload]
    size = sizes["tiny"]
    training = kind(run, size, 16, fp8=options.precision == "fp8")
    training.build(size.length, learning_rate=3e-3 if options.workload == "moe" else 1e-3)
    first = [weight.clone() for weight in training.weights()]
    tokens = torch.randint(16, (STEPS, SEQUENCES, 17), generator=torch.Generator().manual_seed(0))
    own = tokens.chunk(run.world_size, 1)[run.rank].to(run.device)
    losses = [float(training.step(*batch.chunk(options.micro_steps))) for batch in own]
    changes = [(weight - before).cpu() for weight, before in zip(training.weights(), first, strict=True)]
    losses, checksums = torch.tensor(run.gather(losses)).mean(0), run.gather([training.checksum()])
    if run.rank == 0:
        result = {"losses": losses, "changes": changes, "checksums": checksums, "packed": packing.called}
        torch.save(result, options.result)
