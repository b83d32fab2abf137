"""A user's GPU may be the first that the kernels meet, so each kind of call is checked there once.

One that fails the check, or whose kernels later cannot start, runs on `reference` from then on.
"""

from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from simkernels import backends
from simkernels.backends import on_backend, reference
from simkernels.backends.failures import LaunchError, is_out_of_memory, warn_of_fallback
from simkernels.backends.precision import allows_tf32
from simkernels.batch import is_capturing
from simkernels.verify.comparison import Inputs, converted, expect, outcome, shaken

#: A call's name and the class of its set function, if any: whatever decides the kernels it runs.
type Name = tuple[str, type | None]
#: A differentiable form of the call, and a sample of its arguments.
type Trial = tuple[Callable[..., Tensor], Inputs]
type _Key = tuple[Name, torch.dtype, torch.device, bool]

# A batch may show nothing, as when it is not finite. After this many the kernels are trusted.
MAX_ATTEMPTS = 3

_is_trusted: dict[_Key, bool] = {}
_attempts: Counter[_Key] = Counter()


class _Fault(Exception):
    """The kernels failed the check, in the way that its text says."""


def checked[Result](
    name: Name, z: Tensor, run: Callable[[], Result], trial: Callable[[], Trial]
) -> Result:
    """run(), a call on the rows `z`, on a backend that gets its trial right."""
    key = (name, z.dtype, z.device, allows_tf32())
    is_trusted = _is_trusted.get(key)
    if not is_trusted:
        if backends.choice():
            return run()
        if is_trusted is None:
            is_trusted = _first_call(key, z, trial)
    if is_trusted:
        try:
            return run()
        except LaunchError as error:
            if backends.choice():
                raise
            _distrust(key, str(error))
    with on_backend("reference"):
        return run()


def _first_call(key: _Key, z: Tensor, trial: Callable[[], Trial]) -> bool:
    """Whether this call may use the default backend."""
    if not backends.is_on_trial(z) or backends.backend_for(z) is reference:
        return _is_trusted.setdefault(key, True)
    if is_capturing(z):
        return True
    _attempts[key] += 1
    try:
        if z.is_cuda:
            torch.cuda.current_stream(z.device).synchronize()  # the check runs in another stream
        # A new thread has none of the caller's modes: autocast, no_grad, checkpointing's hooks,
        # or the dispatch keys that are off inside a compiled op.
        with ThreadPoolExecutor(1) as pool:
            is_settled = pool.submit(_check, z, trial).result()
    except _Fault as fault:
        _distrust(key, str(fault))
        return False
    except Exception:
        is_settled = False  # if the input is at fault, the call itself will say so
    if is_settled or _attempts[key] >= MAX_ATTEMPTS:
        _is_trusted.setdefault(key, True)
    return True


def _check(z: Tensor, trial: Callable[[], Trial]) -> bool:
    """Whether the kernels were seen to be right. Raises `_Fault` if they were seen to be wrong."""
    device, index = z.device, z.get_device()  # -1 selects no device
    with (
        torch.cuda.device(index),
        torch.autograd.set_multithreading_enabled(False),  # our caller may be autograd's thread
        torch.random.fork_rng([index] if index >= 0 else []),  # a subclass may draw numbers
    ):
        with torch.no_grad():
            call, sample = trial()
            rows = converted(sample, "cpu")
        complaints = []
        # A fault shows again on rows nearby. A maximum that happened to be tied does not.
        for inputs in (rows, shaken(rows, 0.02)):
            expectation = expect(call, inputs, device)
            if not expectation.is_telling:
                return False
            errors = expectation.errors(_on_triton(call, converted(inputs, device)))
            if expectation.allows(errors):
                return True
            complaints.append(
                f"on a sample of shape {list(rows[0].shape)}, its value was off by "
                f"{errors.value:.1e} and its gradient by {errors.gradient:.1e}, relative to float64"
            )
    raise _Fault(complaints[0])


def _on_triton(call: Callable[..., Tensor], inputs: Inputs) -> tuple[Tensor, Tensor]:
    try:
        with on_backend("triton"):
            return outcome(call, inputs)
    except LaunchError as error:
        raise _Fault(str(error)) from error
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise _Fault(f"it raised {error!r}, where plain torch did not") from error


def _distrust(key: _Key, reason: str) -> None:
    _is_trusted[key] = False
    (title, function), dtype, device, tf32 = key
    title = title.lstrip("_") + (f" of {function.__name__}" if function else "")
    warn_of_fallback(f"{title} in {dtype}{' with TF32' * tf32}", device, reason)
