from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional

from harness.pytorch.language_model.layers import attend, rotary_table, rotate
from kernels.experts.mlp import experts_mlp
from kernels.experts.rows import collect, spread
from kernels.transformer.normed_attention import normed_attention

from .float64 import (
    DEVICE,
    TOLERANCE,
    activations,
    assert_matches,
    assert_trains_as_adamw,
    weights,
)

# Some experts get nothing, one a single row, and one more than a tile.
COUNTS = [0, 131, 1, 0, 37]
ENDS = torch.tensor(COUNTS, device=DEVICE).cumsum(0, dtype=torch.int32)


def stack(outputs, inputs):
    return (weights(len(COUNTS), outputs, inputs) / 8).detach().requires_grad_()


def stock_mlp(rows, shares, weight_in, weight_out):
    outputs = []
    for own, entering, leaving in zip(rows.split(COUNTS), weight_in, weight_out, strict=True):
        gate, up = (own @ entering.T).chunk(2, 1)
        outputs.append((functional.silu(gate) * up) @ leaving.T)
    return torch.cat(outputs) * shares[:, None]


def test_tokens_go_to_their_rows_and_back():
    slots = torch.randperm(21, device=DEVICE).view(7, 3)
    assert_matches(
        partial(spread, slots=slots), lambda x: x[slots.flatten().argsort() // 3], activations(7, 40)
    )
    assert_matches(partial(collect, slots=slots), lambda rows: rows[slots].sum(1), activations(21, 40))


def test_the_experts_match_float64_however_uneven_their_load():
    inputs = activations(sum(COUNTS), 136), weights(sum(COUNTS)), stack(48, 136), stack(136, 24)
    assert_matches(
        lambda rows, shares, *both: experts_mlp(rows, shares, ENDS, *both),
        stock_mlp,
        *inputs,
        tolerance=2 * TOLERANCE,
    )


@pytest.mark.parametrize("micro_steps", [1, 3])
def test_the_update_in_the_backward_pass_is_adamws(micro_steps):
    parameters = [nn.Parameter(each) for each in (stack(48, 32), stack(32, 24), weights(sum(COUNTS), 1))]

    def backward(ours, exact):
        rows, upstream = activations(2, sum(COUNTS), 32).detach()
        experts_mlp(rows, parameters[2][:, 0].float(), ENDS, *parameters[:2], ours).backward(upstream)
        stock_mlp(rows.double(), exact[2][:, 0], *exact[:2]).backward(upstream.double())

    assert_trains_as_adamw(parameters, backward, micro_steps, weight_decay=0.1)


def test_normed_attention_matches_float64():
    rotary, norms = (
        rotary_table(32, 10_000, 37, DEVICE),
        [nn.RMSNorm(32, 1e-6, device=DEVICE) for _ in range(2)],
    )
    for norm in norms:
        norm.weight.data.normal_(1, 0.2)

    def stock(packed, *gains):
        *turning, value = packed.unflatten(-1, (8, 32)).transpose(1, 2).split([4, 2, 2], 1)
        normal = (
            functional.rms_norm(part, [32], gain, 1e-6) for part, gain in zip(turning, gains, strict=True)
        )
        return attend(*(rotate(part, rotary) for part in normal), value)

    assert_matches(
        lambda packed, *_: normed_attention(packed, 4, 2, *norms, rotary), stock, activations(2, 37, 256),
        *(norm.weight for norm in norms), tolerance=2 * TOLERANCE,
    )  # fmt: skip
