"""Calls that torch.compile must not trace, since their shapes depend on the labels."""

import functools
from collections.abc import Callable

import torch

_NOT_IN_ONE_GRAPH = (
    "simkernels runs this call outside the graph. Only its losses and scalar measures, with the "
    "labels as a tensor, an array or a flat list of numbers, compile with fullgraph=True."
)


def outside_graph[**P, R](
    function: Callable[P, R], reason: str = _NOT_IN_ONE_GRAPH
) -> Callable[P, R]:
    """Makes torch.compile break its graph around `function`, and not trace it.

    Applying torch.compiler.disable at import would load the compiler for every user.
    """

    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        if not torch.compiler.is_compiling():
            return function(*args, **kwargs)
        torch._dynamo.graph_break(msg=reason)
        result: R = torch.compiler.disable(function)(*args, **kwargs)
        return result

    # The compiler counts recompiles by code object, so the wrapped functions must not share one.
    call.__code__ = call.__code__.replace(co_name=function.__name__)
    return functools.wraps(function)(call)
