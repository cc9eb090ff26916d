"""Checks a new PyTorch image. A container's user cannot write bytecode, so this also imports what a run will."""

import ctypes
import importlib
import platform

import torch

assert torch.distributed.is_nccl_available()

# Without this function NCCL leaves Data Direct on ConnectX-8, and says nothing. A user's own base may lack it.
if not hasattr(ctypes.CDLL("libmlx5.so.1"), "mlx5dv_get_data_direct_sysfs_path"):
    system = platform.freedesktop_os_release()
    assert system.get("VERSION_CODENAME") != "trixie", "Debian 13's libmlx5 should have Data Direct."
    print(f"The libmlx5 of {system['PRETTY_NAME']} is too old for NCCL's Data Direct.")

for module in (
    "torchvision",
    "torch.distributed.run",
    "torch.distributed.fsdp",
    "torch.utils.flop_counter",
    "torch._inductor.compile_fx",
    "torch._inductor.codegen.triton",
    "torch._inductor.compile_worker.subproc_pool",
    "triton.compiler",
    "pynvml",
):
    importlib.import_module(module)
