"""The gradient cache of sentence-transformers, for one batch.

It embeds each mini-batch without a graph, and again in the backward pass with the same dropout.
To that we add the caller's autocast, and the gradient of the loss's own parameters.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

try:
    from sentence_transformers.base.losses.gradcache import CachedLossMixin
except ImportError as error:
    raise ImportError(
        'mini_batch_size needs: pip install "sentence-transformers>=6.3". '
        "On an earlier version, leave it out."
    ) from error


class TwoPasses(CachedLossMixin):  # type: ignore[misc]
    def __init__(self, model: nn.Module, mini_batch_size: int, loss: Callable[..., Tensor]) -> None:
        self.model, self.mini_batch_size, self._loss = model, mini_batch_size, loss
        self._values: list[Tensor] = []
        device = next(model.parameters()).device.type
        dtype, is_on = torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)
        # Weights that were cast without a graph must not be kept for the second pass.
        self._autocast = partial(torch.autocast, device, dtype, is_on, cache_enabled=False)

    def run(self, columns: list[dict[str, Any]], labels: Tensor | None) -> Tensor:
        if any("offsets" in features for features in columns):
            raise ValueError(
                "mini_batch_size cannot divide the input of a StaticEmbedding. Leave it out: such "
                "a model keeps few activations."
            )
        to_model: Tensor = self.forward_cached(columns, labels)
        to_loss = self._values.pop()
        return to_model + (to_loss - to_loss.detach())

    def calculate_loss(self, *arguments: Any, **keywords: Any) -> Tensor:
        self._values.append(self._loss(*arguments, **keywords))
        return self._values[-1]

    def embed_minibatch(self, *arguments: Any, **keywords: Any) -> Any:
        with self._autocast():
            return super().embed_minibatch(*arguments, **keywords)
