import pytest
import torch

from kernels.widening import pack, widen

from .float64 import DEVICE, activations


def gradient(*shape):
    return activations(*shape).detach()


@pytest.mark.parametrize("ranks", [2, 3, 8])
def test_gradients_are_packed_as_fsdp_packs_them(ranks):
    # Rows that the ranks do not divide, fewer rows than ranks, more than one block, and a transposed view.
    gradients = [gradient(7, 5), gradient(1, 9), gradient(24, 700), gradient(13), gradient(6, 8).T]
    expected = torch._chunk_cat([each.contiguous() for each in gradients], 0, ranks).float()
    pack(gradients, 0, ranks, out=(packed := torch.full_like(expected, torch.nan)))
    assert torch.equal(packed, expected)


def test_a_gradient_is_added_in_fp32():
    source, total = gradient(3, 1001), torch.randn(1, 3003, device=DEVICE)
    expected = total + source.flatten()
    widen(source, total, add=True)
    assert torch.equal(total, expected)
