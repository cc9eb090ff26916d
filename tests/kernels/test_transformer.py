from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional

from harness.pytorch.language_model.layers import rotary_table, rotate
from kernels.matmul.linear import linear
from kernels.matmul.projection import Projection
from kernels.normalization import add_norm as add_norm_module
from kernels.normalization.add_norm import add_norm
from kernels.transformer.attention import attention
from kernels.transformer.gelu_mlp import gelu_mlp
from kernels.transformer.output_loss import output_loss
from kernels.transformer.short_attention import short_attention
from kernels.transformer.swiglu import swiglu

from .float64 import (
    DEVICE,
    TOLERANCE,
    activations,
    assert_matches,
    assert_trains_as_adamw,
    weights,
)


@pytest.fixture(params=["hopper", "other"])
def card(request, monkeypatch):
    if request.param == "other":
        for module in "gelu_mlp", "output_loss":
            monkeypatch.setattr(f"kernels.transformer.{module}.suits", lambda x: False)


def layer(outputs, inputs):
    """Scaled by a power of two, so that the values still survive rounding."""
    return (weights(outputs, inputs).detach() / 2 ** (inputs.bit_length() // 2)).requires_grad_()


def random_norm(kind, width):
    norm = kind(width, eps=1e-5, device=DEVICE)
    for parameter in norm.parameters():
        parameter.data.normal_()
    return norm


@pytest.mark.parametrize("width", [48, 768])
def test_layer_norm_with_a_branch_and_its_bias_matches_float64(monkeypatch, width):
    monkeypatch.setattr(add_norm_module, "BACKWARD", add_norm_module.BACKWARD._replace(programs=2))
    norm = random_norm(nn.LayerNorm, width)

    def stock(x, branch, branch_bias, weight, bias):
        total = x + branch + branch_bias
        return torch.cat([total, functional.layer_norm(total, [width], weight, bias)])

    def fused(x, branch, branch_bias, *_):
        return torch.cat(add_norm(x, branch, norm, branch_bias))

    assert_matches(
        fused, stock, activations(3, 7, width), activations(3, 7, width), weights(width), *norm.parameters()
    )


@pytest.mark.parametrize("width", [48, 4096])
@pytest.mark.parametrize("terms", [1, 2])
def test_rms_norm_matches_float64(width, terms):
    norm = random_norm(nn.RMSNorm, width)
    assert_matches(
        lambda _, x, branch=None: add_norm(x, branch, norm)[1],
        lambda weight, *terms: functional.rms_norm(sum(terms), [width], weight, 1e-5),
        norm.weight,
        *(activations(5, width) for _ in range(terms)),
    )


def stock_attention(packed, heads, key_heads, rotary=None):
    split = packed.unflatten(-1, (heads + 2 * key_heads, -1)).transpose(1, 2)
    query, key, value = split.split([heads, key_heads, key_heads], 1)
    if rotary is not None:
        query, key = rotate(query, rotary.double()), rotate(key, rotary.double())
    out = functional.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)
    return out.transpose(1, 2).flatten(2)


def test_rotary_attention_with_shared_keys_matches_float64():
    settings = {"heads": 4, "key_heads": 2, "rotary": rotary_table(32, 500_000, 71, DEVICE)}
    assert_matches(
        partial(attention, **settings), partial(stock_attention, **settings), activations(2, 71, 256)
    )


@pytest.mark.parametrize(
    ("attend", "length"), [(partial(attention, heads=2, key_heads=2), 71), (short_attention, 256)]
)
def test_attention_gives_the_bias_of_its_projection_a_gradient(attend, length):
    assert_matches(
        lambda x, weight, bias: attend(linear(x, weight, bias), bias=bias),
        lambda x, weight, bias: stock_attention(functional.linear(x, weight, bias), 2, 2),
        activations(2, length, 24),
        layer(384, 24),
        weights(384),
        tolerance=2 * TOLERANCE,
    )


@pytest.mark.usefixtures("card")
def test_gelu_mlp_matches_float64():
    def stock(x, weight_in, bias, weight_out):
        return functional.gelu(functional.linear(x, weight_in, bias), approximate="tanh") @ weight_out.T

    assert_matches(gelu_mlp, stock, activations(3, 91, 72), layer(264, 72), weights(264), layer(40, 264))


def stock_swiglu(x, weight_in, weight_out):
    gate, up = (x @ weight_in.T).chunk(2, -1)
    return (functional.silu(gate) * up) @ weight_out.T


def test_swiglu_matches_float64():
    fused = partial(swiglu, entering=Projection(), leaving=Projection())
    assert_matches(fused, stock_swiglu, activations(3, 5, 24), layer(2 * 1030, 24), layer(16, 1030))


def test_a_projection_matches_float64():
    assert_matches(Projection(), functional.linear, activations(3, 5, 7), weights(11, 7))


@pytest.mark.usefixtures("card")
@pytest.mark.parametrize(("tokens", "words"), [(131, 301), (5, 4224)])
def test_output_loss_matches_float64(tokens, words):
    targets = torch.randint(words, (tokens,), device=DEVICE)
    targets[:2] = torch.tensor([0, words - 1])
    assert_matches(
        partial(output_loss, targets=targets),
        lambda x, weight: functional.cross_entropy(x @ weight.T, targets, reduction="none"),
        activations(tokens, 72),
        layer(words, 72),
    )


def test_the_vocabularys_matrices_sum_their_gradients_over_micro_steps():
    parameters = [nn.Parameter(each.detach()) for each in (weights(40, 72), layer(301, 72))]

    def backward(ours, exact):
        # Some tokens come twice, and some never.
        tokens, targets = (torch.randint(words, (48,), device=DEVICE) for words in (40, 301))
        x = functional.embedding(tokens, parameters[0], sparse=not ours.in_last_micro_step)
        output_loss(x, parameters[1], targets, ours).sum().backward()
        functional.cross_entropy(exact[0][tokens] @ exact[1].T, targets, reduction="sum").backward()

    assert_trains_as_adamw(parameters, backward, micro_steps=3, weight_decay=0)


@pytest.mark.usefixtures("card")
def test_output_loss_is_right_for_a_sure_guess_and_for_a_very_bad_one():
    weight = torch.eye(64, device=DEVICE)
    x = torch.zeros_like(activations(2, 64)).index_fill(1, torch.tensor([3], device=DEVICE), 60) + 64
    sure, bad = output_loss(x, weight, torch.tensor([3, 4], device=DEVICE)).tolist()
    assert (sure, bad) == (pytest.approx(0, abs=1e-6), pytest.approx(60, abs=0.01))
