"""However ranks and micro-steps share out the tokens, llama and moe must train as one rank does in one piece."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from harness.pytorch.numerics import relative_error

pytestmark = pytest.mark.slow


def train(result, ranks, *arguments):
    """Each rank takes itself for a host, so that NCCL lets them share one card."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    meeting = (
        {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": str(ranks)} if ranks > 1 else {}
    )
    shared = (
        os.environ | meeting | {"NCCL_SOCKET_IFNAME": "lo", "NCCL_MNNVL_ENABLE": "0", "OMP_NUM_THREADS": "1"}
    )
    command = [sys.executable, Path(__file__).with_name("language_model_steps.py"), result, *arguments]
    processes = [
        subprocess.Popen(
            command, env=shared | {"RANK": str(rank), "NCCL_HOSTID": f"host{rank}"}, cwd=result.parent
        )
        for rank in range(ranks)
    ]
    try:
        assert [process.wait(300) for process in processes] == [0] * ranks
    finally:
        for process in processes:
            process.kill()
    return torch.load(result)


def on_gpu(*case):
    return pytest.param(*case, marks=pytest.mark.gpu)


@pytest.mark.parametrize(
    ("ranks", "micro_steps", "arguments", "tolerance"),
    [
        (2, 2, "llama --device=cpu", 0.1),
        # Three ranks cannot split 16 experts evenly.
        (3, 2, "moe --device=cpu", 0.25),
        on_gpu(2, 1, "llama --device=cuda --mode=reference", 0.1),
        on_gpu(1, 3, "llama --device=cuda --mode=tuned", 0.1),
        on_gpu(4, 3, "llama --device=cuda --mode=tuned", 0.1),
        on_gpu(3, 1, "llama --device=cuda --mode=tuned", 0.1),
        on_gpu(2, 2, "llama --device=cuda --mode=tuned --precision=fp8", 0.4),
        on_gpu(2, 1, "moe --device=cuda --mode=reference", 0.25),
        on_gpu(1, 3, "moe --device=cuda --mode=tuned", 0.25),
        on_gpu(4, 3, "moe --device=cuda --mode=tuned", 0.25),
        on_gpu(2, 2, "moe --device=cuda --mode=tuned --precision=fp8", 0.5),
    ],
)
def test_ranks_and_micro_steps_train_as_one_rank_does(tmp_path, ranks, micro_steps, arguments, tolerance):
    """Adam's first steps follow each gradient's sign, which magnifies rounding. A lost rank would be off by 0.7."""
    if "fp8" in arguments and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs FP8")
    alone = train(tmp_path / "alone.pt", 1, *arguments.split())
    shared = train(tmp_path / "shared.pt", ranks, *arguments.split(), f"--micro-steps={micro_steps}")
    errors = [relative_error(*pair) for pair in zip(shared["changes"], alone["changes"], strict=True)]
    print(
        f"{arguments}: losses {alone['losses']} and {shared['losses']}; worst change off by {max(errors):.3f}"
    )
    assert shared["checksums"] == shared["checksums"][:1] * ranks
    # It replaces a private operator, which a later PyTorch may stop calling.
    assert shared["packed"] == (ranks > 1 and "tuned" in arguments)
    assert alone["losses"][-1] < alone["losses"][0] - 0.1
    torch.testing.assert_close(shared["losses"], alone["losses"], atol=tolerance / 10, rtol=0)
    assert max(errors) < tolerance
