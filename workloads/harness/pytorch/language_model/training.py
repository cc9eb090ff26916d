"""A language model's training step, in each mode and precision, on one rank or sharded over many."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, cast

import torch
from torch import Tensor, nn

import kernels
from harness.pytorch import TorchRun, check_numerics
from harness.pytorch.language_model.layers import LanguageModel
from harness.pytorch.language_model.plain_fp8 import Fp8Block
from harness.pytorch.language_model.sizes import Size, fits

ADAMW: dict[str, Any] = {"betas": (0.9, 0.95), "eps": 1e-8, "weight_decay": 0.1}
FIRST_DEVIATION = 0.02
# FP8's error is a property of the format, so ours may be little above that of plain PyTorch's FP8.
TIMES_PLAIN_FP8_ERROR = 1.5


class LanguageTraining(ABC):
    LEARNING_RATE: float
    # The fp32 step of the whole model would not fit. These run every kernel at the shapes that are timed.
    CHECKED_LAYERS: int
    model: Any

    def __init__(self, run: TorchRun, size: Size, length: int, *, fp8: bool) -> None:
        self.run, self.size, self.length, self.fp8 = run, size, length, fp8
        self.tuned, self.sharded = run.options.mode == "tuned", run.world_size > 1
        self.fused = self.tuned and not run.options.stock
        if self.fused and (obstacle := kernels.unavailable_reason(run.device)):
            run.note_stock_path(obstacle)
            self.fused = False
        if self.tuned:
            run.configure(kernels="fused" if self.fused else "stock", cuda_graph=False)

    @abstractmethod
    def without_weights(self, **changes: Any) -> LanguageModel:
        """At this size but for `changes`. On the meta device, so that it can be sharded before it takes memory."""

    @abstractmethod
    def fuse(self, model: LanguageModel) -> LanguageModel:
        """On our kernels."""

    @abstractmethod
    def revision(self, micro_steps: int) -> int | None:
        """Rises when our kernels' speed at such work changes, so that no older result is taken as a baseline."""

    def check(self, tokens: Tensor) -> None:
        model = self._checked_model(tokens)
        bound: dict[str, Any] = (
            {"yardstick": self._plain(model), "times": TIMES_PLAIN_FP8_ERROR} if self.fp8 else {}
        )
        check_numerics(
            self.run, model, self._in_this_mode(model), tokens, Tensor.mean, torch.bfloat16, **bound
        )

    def build(self, tokens: int, learning_rate: float | None = None) -> None:
        """For micro-batches of so many tokens."""
        self.gathers_once = self.fused and self.sharded and self._has_room_for_whole_weights(tokens)
        if self.run.on_gpu:
            torch.cuda.empty_cache()  # the checked model is no part of the peak memory
        self.model = self._in_this_mode(self.without_weights())
        if self.sharded:
            from harness.pytorch.language_model import sharding  # slow to import

            apart = self._split_otherwise()
            sharding.shard(
                self.model, self.run.device, self.run.world_size, but=apart, keep=self.gathers_once
            )
            if self.fused:
                from kernels.widening import pack_for_fsdp  # needs Triton

                pack_for_fsdp()
        self.draw_weights(self.model)
        settings: dict[str, Any] = ADAMW | {"lr": learning_rate or self.LEARNING_RATE}
        own = [weight for weight in self.model.parameters() if not _is_sharded(weight)]
        self.optimizers: list[Any] = []
        self.one_pass: Any = None
        if parts := list(filter(_is_sharded, self.model.parameters())):
            self.optimizers.append(torch.optim.AdamW(parts, fused=True, **settings))
        # A weight that one rank has to itself gets the sum of the ranks' gradients, where FSDP gives their mean.
        # To Adam that is the same, once its epsilon grows likewise.
        settings["eps"] *= self.run.world_size
        if own and self.fused:
            from kernels.adamw import OnePassAdamW  # needs Triton

            in_fp8 = cast(Any, self.model).weights_in_fp8()
            self.one_pass = OnePassAdamW(own, torch.bfloat16, in_fp8, **settings)
            self.optimizers.append(self.one_pass)
            self.model.head.optimizer = None if self.sharded else self.one_pass
        elif own:
            # Fused in `reference` too: the default makes a temporary copy as large as the weights.
            self.optimizers.append(torch.optim.AdamW(own, fused=True, **settings))

    def step(self, *micro_batches: Tensor) -> Tensor:
        """One update, from the mean of the micro-batches' gradients."""
        span, losses = self.run.span, []
        for optimizer in self.optimizers:
            optimizer.zero_grad()
        if self.fused and self.fp8:
            self.model.scales.advance()
            if self.gathers_once:
                self.model.cast_gathered_weights_once()
        for count, tokens in enumerate(micro_batches, 1):
            is_last = count == len(micro_batches)
            if self.one_pass:
                self.one_pass.begin_micro_step(last=is_last)
            if self.one_pass and not self.sharded:
                # Only the rows of the tokens that were seen are added to the sum.
                self.model.embedding.sparse = not is_last
            if self.gathers_once:
                self.model.set_reshard_after_backward(is_last)
            # FSDP hands the model its weights in bf16.
            with (
                span("forward"),
                torch.autocast(self.run.device.type, torch.bfloat16, enabled=not self.sharded),
            ):
                loss = self.model(tokens).mean() / len(micro_batches)
            with span("backward"):
                loss.backward()
            losses.append(loss.detach())
        with span("optimizer.step()"):
            for optimizer in self.optimizers:
                optimizer.step()
        return torch.stack(losses).sum()

    def solo_step(self, tokens: Tensor) -> None:
        """About a micro-step's work with nothing exchanged. A sharded model cannot do that, so one spare block does."""
        for _ in range(self.size.layers):
            with torch.autocast(self.run.device.type, torch.bfloat16):
                loss = self._spare_block(tokens % self.size.head_width).mean()
            loss.backward()
            self._spare_block.zero_grad()

    def weights(self) -> Iterator[Tensor]:
        """Whole and in fp32, one at a time."""
        for name, parameter in self.model.named_parameters():
            if _is_sharded(parameter):
                from harness.pytorch.language_model import sharding

                yield sharding.gathered(parameter.detach())
            else:
                yield self._whole(
                    name, self.one_pass.state[parameter].master if self.fused else parameter.detach()
                )

    def checksum(self) -> int:
        """Of the weights as this rank gathers them, so ranks that differ show a fault in the interconnect."""
        sums = (int(weight.view(torch.int32).sum(dtype=torch.int32)) for weight in self.weights())
        return hash(tuple(sums)) % 2**48

    def figures(self) -> dict[str, float]:
        """The model's own metrics, after the timed steps. Every rank must call it."""
        return {}

    @torch.no_grad()
    def draw_weights(self, model: LanguageModel) -> None:
        """Every rank draws each whole matrix, so the model is the same on any number of them."""
        model.to_empty(device=self.run.device)
        generator = torch.Generator(self.run.device).manual_seed(self.run.options.seed)
        for name, parameter in model.named_parameters():
            if parameter.dim() == 1:
                parameter.fill_(1)
            elif _is_sharded(parameter):
                from harness.pytorch.language_model import sharding

                whole = torch.empty(parameter.shape, device=self.run.device)
                self._draw(name, whole, generator)
                parameter.copy_(sharding.own_part(whole, parameter))
            else:
                self._draw(name, parameter, generator)

    def _has_room_for_whole_weights(self, tokens: int) -> bool:
        """At a size's own batch, our kernels save more memory than its whole weights take in bf16."""
        batches = max(tokens / (self.size.batch_size * self.size.length), 1)
        return fits(batches * self.size.bytes_per_rank(self.run.world_size), self.run.card_bytes())

    def _draw(self, name: str, weight: Tensor, generator: torch.Generator) -> None:
        weight.normal_(std=FIRST_DEVIATION, generator=generator)

    def _whole(self, name: str, weight: Tensor) -> Tensor:
        """Of a weight that FSDP does not hold."""
        return weight

    def _split_otherwise(self) -> list[nn.Parameter]:
        """Divides among the ranks the weights that FSDP is to leave alone, and returns them."""
        return []

    def _checked_model(self, tokens: Tensor) -> LanguageModel:
        self.draw_weights(model := self.without_weights(layers=self.CHECKED_LAYERS))
        return model

    @functools.cached_property
    def _spare_block(self) -> LanguageModel:
        self.draw_weights(model := self.without_weights(layers=1, words=self.size.head_width))
        return self._in_this_mode(model)

    def _plain(self, model: LanguageModel) -> LanguageModel:
        if not self.fp8:
            return model
        return LanguageModel(model.embedding, map(Fp8Block, model.blocks), model.head, model.rotary)

    def _in_this_mode(self, model: LanguageModel) -> LanguageModel:
        if self.fused:
            return self.fuse(model)
        model = self._plain(model)
        if not self.tuned:
            return model
        *blocks, head = (
            cast(nn.Module, torch.compile(part, dynamic=False)) for part in (*model.blocks, model.head)
        )
        return LanguageModel(model.embedding, blocks, head, model.rotary)


def _is_sharded(parameter: Tensor) -> bool:
    return type(parameter) is not nn.Parameter
