"""The flags of a language model's script, and its run from start to end."""

import argparse
import os
from collections.abc import Callable, Iterable, Mapping

import torch
from torch import Tensor

import harness
from harness.pytorch import TorchRun
from harness.pytorch.language_model.sizes import Size
from harness.pytorch.language_model.training import LanguageTraining

OLDEST_CAPABILITY = {"bf16": (8, 0), "fp8": (8, 9)}
# FP8 matrix products sum over a multiple of this, and a weight's gradient is a sum over the tokens.
FP8_ALIGNMENT = 16


def argument_parser(description: str | None, sizes: Iterable[str]) -> argparse.ArgumentParser:
    parser = harness.argument_parser(description)
    add = parser.add_argument
    add(
        "--precision",
        type=str.lower,
        choices=OLDEST_CAPABILITY,
        default="bf16",
        help="of the blocks' dense matrix products",
    )
    add("--size", type=str.lower, choices=list(sizes), help="default: the largest that the GPUs hold")
    add("--sequence-length", type=harness.positive_int)
    add("--micro-steps", type=harness.positive_int, default=1, help="batches whose gradients make one update")
    return parser


def use_expandable_segments() -> None:
    """Call before CUDA starts. Under FSDP the allocator's gaps otherwise take the memory that NCCL needs."""
    if "PYTORCH_ALLOC_CONF" not in os.environ:
        os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")


def check_precision(run: TorchRun, precision: str) -> None:
    if not run.on_gpu:
        if precision == "fp8":
            run.fail(
                "unsupported-precision",
                "FP8 needs a GPU, and this run is on a CPU.",
                "Leave out --precision fp8.",
            )
        return
    has, needs = torch.cuda.get_device_capability(), OLDEST_CAPABILITY[precision]
    if has < needs:
        run.fail(
            "unsupported-precision",
            f"{precision} needs compute capability {needs[0]}.{needs[1]} or higher, and this GPU has {has[0]}.{has[1]}.",
            "Run gpt2 on this GPU." if has < OLDEST_CAPABILITY["bf16"] else "Leave out --precision fp8.",
        )


def train(
    run: TorchRun,
    kind: type[LanguageTraining],
    sizes: Mapping[str, Size],
    size_for: Callable[[float, int], str],
) -> None:
    options = run.options
    small = not run.on_gpu or options.preset == "smoke"
    name = options.size or ("tiny" if small else size_for(run.card_bytes(), run.world_size))
    size, fp8, micro_steps = sizes[name], options.precision == "fp8", options.micro_steps
    batch_size = run.batch_size(gpu=size.batch_size, cpu=1, smoke=1)
    length = options.sequence_length or size.length
    run.configure(precision=options.precision, size=name, sequence_length=length)
    if micro_steps > 1:
        run.configure(micro_steps=micro_steps)
    if run.world_size > 1:
        run.configure(sharding="fsdp2")
    check_precision(run, options.precision)
    if fp8 and batch_size * length % FP8_ALIGNMENT:
        message = f"FP8 needs a multiple of {FP8_ALIGNMENT} tokens a step, not {batch_size * length}."
        run.fail("bad-arguments", message, "Change --sequence-length.")

    generator = torch.Generator(run.device).manual_seed(run.rank_seed)

    def micro_batches() -> Iterable[Tensor]:
        shape = (micro_steps, batch_size, length + 1)
        return torch.randint(size.words, shape, device=run.device, generator=generator).unbind()

    def solo_step() -> None:
        for tokens in micro_batches():
            training.solo_step(tokens)

    training = kind(run, size, length, fp8=fp8)
    if training.fused and (revision := training.revision(micro_steps)):
        run.configure(kernels_revision=revision)
    if training.tuned:
        training.check(torch.randint(size.words, (batch_size, length + 1), device=run.device))
    with run.busy("building the model"):
        training.build(batch_size * length)
    tokens_per_step = micro_steps * batch_size * length
    work = harness.Work(
        step=lambda: training.step(*micro_batches()),
        samples_per_step=tokens_per_step,
        unit="tokens/s",
        flops_per_step=tokens_per_step * size.flops_per_token(length),
        conclude=lambda _windows: training.figures(),
        solo_step=solo_step,
        weights_checksum=training.checksum,
    )
    timed = harness.measure(run, work)
    rate = sum(window.samples for window in timed) / sum(window.seconds for window in timed)
    run.say(f"Trained on {rate:.1f} tokens/s, to a loss of {timed[-1].loss:.3f}.")
