"""What torch's settings let a float32 matrix product round away."""

import torch
from torch import Tensor

# It follows set_float32_matmul_precision, whose getter raises once the newer API is used. This is
# what torch.backends.cuda.matmul.fp32_precision calls, at a fraction of the cost.
_setting = torch._C._get_fp32_precision_getter


def allows_tf32() -> bool:
    return _setting("cuda", "matmul") == "tf32"


def rounds_products(tensor: Tensor) -> bool:
    """Whether torch may round this tensor to TF32 or bfloat16 before it multiplies by it."""
    if tensor.dtype != torch.float32:
        return False
    if tensor.is_cpu:
        return _setting("mkldnn", "matmul") in ("tf32", "bf16")
    return tensor.is_cuda and allows_tf32()


def for_full_products(tensor: Tensor) -> Tensor:
    """In float64 if so. The setting belongs to the whole process, so a call must not change it."""
    return tensor.double() if rounds_products(tensor) else tensor
