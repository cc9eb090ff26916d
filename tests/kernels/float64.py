"""Compare an operator, and its gradients under a dense random upstream gradient, with float64."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from kernels.adamw import OnePassAdamW

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_GPU else "cpu")
# Triton's interpreter has no bf16 arithmetic.
DTYPE = torch.bfloat16 if ON_GPU else torch.float32
TOLERANCE = 6e-3 if ON_GPU else 1e-5


def activations(*shape: int) -> Tensor:
    return torch.randn(shape, device=DEVICE, dtype=DTYPE, requires_grad=True)


def weights(*shape: int) -> Tensor:
    """fp32 values that survive rounding, so that both sides agree on every ReLU."""
    return torch.randn(shape, device=DEVICE, dtype=DTYPE).float().requires_grad_()


def exactly(*tensors: Tensor) -> list[Tensor]:
    return [tensor.detach().double().requires_grad_() for tensor in tensors]


def relative_error(actual: Tensor, expected: Tensor) -> float:
    assert actual.shape == expected.shape
    return float((actual.detach().double() - expected.detach()).norm() / expected.detach().norm())


def channels_first(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Let a stock function take and return the operators' layout."""
    return lambda x, *rest: function(x.movedim(-1, 1), *rest).movedim(1, -1)


def assert_matches(
    operator: Callable[..., Tensor],
    stock: Callable[..., Tensor],
    *inputs: Tensor,
    tolerance: float = TOLERANCE,
) -> None:
    exact_inputs = exactly(*inputs)
    actual, expected = operator(*inputs), stock(*exact_inputs)
    assert relative_error(actual, expected) < tolerance
    upstream = torch.randn_like(actual)
    gradients = torch.autograd.grad(actual, inputs, upstream)
    exact_gradients = torch.autograd.grad(expected, exact_inputs, upstream.double())
    for index, (gradient, exact) in enumerate(zip(gradients, exact_gradients, strict=True)):
        assert relative_error(gradient, exact) < tolerance, f"gradient of input {index}"


def assert_trains_as_adamw(
    parameters: list[nn.Parameter], backward: Callable[..., None], micro_steps: int, weight_decay: float
) -> None:
    """`backward` gets our optimizer and the float64 weights, and takes one micro-step on each side."""
    exact = exactly(*parameters)
    first = [weight.detach().clone() for weight in exact]
    # With a large epsilon, the update follows the gradient's size and not only its sign.
    settings = {"lr": 0.01, "betas": (0.9, 0.95), "eps": 3.0, "weight_decay": weight_decay}
    ours, stock = OnePassAdamW(parameters, DTYPE, {}, **settings), torch.optim.AdamW(exact, **settings)
    for _ in range(2):
        ours.zero_grad()
        stock.zero_grad()
        for count in range(1, micro_steps + 1):
            ours.begin_micro_step(last=count == micro_steps)
            backward(ours, exact)
        ours.step()
        stock.step()
    for parameter, weight, before in zip(parameters, exact, first, strict=True):
        master = ours.state[parameter].master
        assert relative_error(master - before, weight - before) < (0.02 if ON_GPU else 1e-4)
        assert torch.equal(parameter, master.to(DTYPE))
