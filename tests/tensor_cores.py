"""The rounding of tensor cores, for Triton's interpreter, which would multiply in plain float32.

They drop the last 13 bits of a float32 operand. Each instruction then adds a few exact products to
the accumulator, and rounds the sum towards zero. So all their errors have one sign.
"""

import numpy as np

_TF32 = np.uint32(0xFFFF_E000)
_FLOAT32_OF_64 = np.uint64(0xFFFF_FFFF_E000_0000)


def truncated(x):
    """Float32 as a tensor core reads it."""
    return (x.view(np.uint32) & _TF32).view(np.float32)


def _split(x):
    """The nearest TF32 number, and what a tensor core reads of the rest."""
    high = truncated((x.view(np.uint32) + np.uint32(0x1000)).view(np.float32))
    high = np.where(np.isnan(x), x, high)
    return high, truncated(x - high)


def _accumulate(a, b, total):
    """total + a @ b. An instruction takes 32 bytes of each row."""
    step, total = 32 // a.itemsize, total.astype(np.float64)
    a, b = a.astype(np.float64), b.astype(np.float64)
    for at in range(0, a.shape[-1], step):
        total += a[..., at : at + step] @ b[..., at : at + step, :]
        total.view(np.uint64)[...] &= _FLOAT32_OF_64
    return total.astype(np.float32)


@np.errstate(all="ignore")
def product(a, b, total, precision: str):
    """total + a @ b for float16 or float32 operands, as Triton compiles it for tensor cores."""
    if a.dtype == np.float16:
        return _accumulate(a, b, total)
    if precision == "TF32":
        return _accumulate(truncated(a), truncated(b), total)
    (a_high, a_low), (b_high, b_low) = _split(a), _split(b)
    small = _accumulate(a_high, b_low, _accumulate(a_low, b_high, np.zeros_like(total)))
    return total + _accumulate(a_high, b_high, np.where(np.isnan(small), 0, small))


def install() -> None:
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    plain = InterpreterBuilder.create_dot

    def create_dot(builder, a, b, total, precision, *rest):
        if a.data.dtype != np.float16 and (a.data.dtype != np.float32 or precision.name == "IEEE"):
            return plain(builder, a, b, total, precision, *rest)
        return TensorHandle(product(a.data, b.data, total.data, precision.name), total.dtype.scalar)

    InterpreterBuilder.create_dot = create_dot
