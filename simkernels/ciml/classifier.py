"""CIML as a scikit-learn estimator."""

from __future__ import annotations

import inspect
import os
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from rich.console import Console
from rich.progress import track
from sklearn.base import BaseEstimator, ClassifierMixin, TransformerMixin
from sklearn.metrics import accuracy_score
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from simkernels.ciml import checks, inputs, labels, storage, training
from simkernels.ciml.loading import Views
from simkernels.ciml.loading.reading import Reading
from simkernels.ciml.missing import fill_missing
from simkernels.ciml.model import CIML, EmbeddingLoss
from simkernels.ciml.scaling import Scaling
from simkernels.files.arrays import Array


class CIMLClassifier(ClassifierMixin, TransformerMixin, BaseEstimator):  # type: ignore[misc]
    """Classifies samples that have two or more views.

    X is a list of [n, d_i] arrays or data frames, or what `load_views` returns, or with
    `view_sizes` one array of the views side by side. A row that is all NaN is a missing view.

    Args:
        view_sizes: the number of columns of each view, needed when `fit` gets one array.
        epochs, batch_size, learning_rate, weight_decay: for AdamW on a one-cycle schedule.
        device: where to train and predict, such as "cpu" or "cuda".
        verbose: whether to show a progress bar, on stderr.
        random_state: an integer makes `fit` repeatable. No global random state is changed.

    The other arguments are those of `CIML`.

    Attributes:
        classes_: the labels, in the order of `predict_proba`'s columns.
        parts_: each part's name, and its slice of the columns of `transform`.
        history_: for each epoch, the mean over its batches of the loss, accuracy and each term.
        module_: the trained `CIML`, which takes scaled views.
    """

    def __init__(
        self,
        view_sizes: Sequence[int] | None = None,
        *,
        hidden_sizes: Sequence[int] = (256, 128),
        classifier_size: int = 256,
        common_dim: int = 32,
        unique_dim: int = 32,
        dropout: float = 0.25,
        label_smoothing: float = 0.1,
        beta1: float = 1e-4,
        beta2: float = 1e-4,
        beta3: float = 1.0,
        beta4: float = 0.3,
        gk_weight: float = 0.1,
        mine_weight: float = 0.01,
        sim_loss: EmbeddingLoss | None = None,
        sim_weight: float = 1.0,
        epochs: int = 60,
        batch_size: int = 128,
        learning_rate: float = 0.01,
        weight_decay: float = 0.03,
        device: str | torch.device = "cpu",
        verbose: bool = False,
        random_state: int | np.random.RandomState | None = None,
    ) -> None:
        self.view_sizes = view_sizes
        self.hidden_sizes, self.classifier_size = hidden_sizes, classifier_size
        self.common_dim, self.unique_dim = common_dim, unique_dim
        self.dropout, self.label_smoothing = dropout, label_smoothing
        self.beta1, self.beta2, self.beta3, self.beta4 = beta1, beta2, beta3, beta4
        self.gk_weight, self.mine_weight = gk_weight, mine_weight
        self.sim_loss, self.sim_weight = sim_loss, sim_weight
        self.epochs, self.batch_size = epochs, batch_size
        self.learning_rate, self.weight_decay = learning_rate, weight_decay
        self.device, self.verbose, self.random_state = device, verbose, random_state

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = True
        tags.transformer_tags.preserves_dtype = ["float32"]
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "module_")

    def fit(self, X: Any, y: Any, validation: tuple[Any, Any] | None = None) -> Self:
        """`validation`, an (X, y) pair, adds its accuracy to `history_` and changes no weight."""
        for name in ("module_", "feature_names_in_"):  # A failed fit leaves no half-new model.
            self.__dict__.pop(name, None)
        device = checks.device(self.device)
        views, self.layouts_ = self._read(X, self.view_sizes, reset=True)
        sizes = self._sizes()
        if self.view_sizes is not None and list(checks.view_sizes(self.view_sizes)) != sizes:
            raise ValueError(f"view_sizes is {self.view_sizes}, but the views' widths are {sizes}.")
        self.n_features_in_ = sum(sizes)
        self.reading_ = X.reading if isinstance(X, Views) else Reading()
        self.classes_, codes = labels.encode(y, len(views[0]))
        self.scalings_ = [Scaling.fit(view) for view in views]
        samples = self._samples(views)
        held_out = None if validation is None else self._held_out(*validation)
        history = []
        with training.isolated(self._seed(), device):
            training.reserve(self._build, device)
            module = self._build().to(device)
            epochs = training.train(
                module,
                samples,
                torch.from_numpy(codes),
                epochs=self.epochs,
                batch_size=self.batch_size,
                learning_rate=self.learning_rate,
                weight_decay=self.weight_decay,
            )
            if self.verbose:
                epochs = iter(track(epochs, "Training", self.epochs, console=Console(stderr=True)))
            for record in epochs:
                if held_out is not None:
                    guesses = self._labels(training.infer(module, held_out[0], "logits"))
                    record["validation_accuracy"] = float(np.mean(guesses == held_out[1]))
                history.append(record)
        self._adopt(module, history)
        return self

    def predict(self, X: Any) -> Array:
        """The likeliest label of each sample, as `fit` was given it."""
        return self._labels(self._infer(X, "logits"))

    def predict_proba(self, X: Any) -> Array:
        """[n, classes], in the order of `classes_`."""
        return self._infer(X, "logits").double().softmax(dim=1).numpy()

    def transform(self, X: Any) -> Array:
        """Z = (Z_c, Z_u1, ..., Z_uv). The unique part of a missing view is 0."""
        return self._infer(X, "z").float().numpy()

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The share of right predictions, for labels of every kind that `fit` takes."""
        guesses = self.predict(X)
        truth = labels.checked(y, len(guesses))
        if truth.dtype.kind == guesses.dtype.kind == "S":
            return float(np.average(guesses == truth, weights=sample_weight))
        return float(accuracy_score(truth, guesses, sample_weight=sample_weight))

    def get_feature_names_out(self, input_features: Any = None) -> Array:
        """The columns of `transform`: "common_0", ..., "unique_1_0", ..."""
        check_is_fitted(self)
        parts = self.parts_.items()
        names = [f"{name}_{i}" for name, span in parts for i in range(span.stop - span.start)]
        return np.array(names, dtype=object)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the fitted model. If that fails, a file already at `path` stays whole."""
        check_is_fitted(self)
        arrays = {f"module.{k}": v.cpu().numpy() for k, v in self.module_.state_dict().items()}
        for index, scaling in enumerate(self.scalings_):
            arrays |= {f"scaling.{index}.{k}": v for k, v in asdict(scaling).items()}
        settings = self.get_params(deep=False) | self.module_settings_
        del settings["device"]
        facts = {
            "settings": {name: storage.encode_setting(name, v) for name, v in settings.items()},
            "classes": storage.encode_labels(self.classes_),
            "views": [asdict(layout) for layout in self.layouts_],
            "joined_columns": list(getattr(self, "feature_names_in_", [])),
            "history": self.history_,
            "reading": asdict(self.reading_),
        }
        storage.write(Path(path).expanduser(), facts, arrays)

    @classmethod
    def load(cls, path: str | os.PathLike[str], device: str | torch.device = "cpu") -> Self:
        """Read a model that `save` wrote. Nothing in the file is run."""
        target = checks.device(device)
        with storage.opened(Path(path).expanduser()) as (facts, arrays):
            settings = {name: storage.decode_setting(v) for name, v in facts["settings"].items()}
            self = cls(**settings, device=device)
            self.classes_ = storage.decode_labels(facts["classes"])
            self.layouts_ = [inputs.Layout(**view) for view in facts["views"]]
            self.n_features_in_ = sum(self._sizes())
            self.reading_ = Reading(**facts["reading"])
            if facts["joined_columns"]:
                self.feature_names_in_ = np.array(facts["joined_columns"], dtype=object)
            self.scalings_ = [
                Scaling(**storage.under(f"scaling.{index}.", arrays))
                for index in range(len(self.layouts_))
            ]
            weights = storage.under("module.", arrays)
            self._check_stored(weights)
            with training.isolated(0, torch.device("cpu")):
                module = self._build()
            module.load_state_dict({name: torch.tensor(v) for name, v in weights.items()})
            history = facts["history"]
        self._adopt(module.to(target), history)
        return self

    def _check_stored(self, weights: dict[str, Array]) -> None:
        """Before any memory is spent on the network that a file describes."""
        for scaling, layout in zip(self.scalings_, self.layouts_, strict=True):
            if any(part.shape != (layout.size,) for part in vars(scaling).values()):
                raise ValueError("its scaling does not fit its views")
        with torch.device("meta"):
            shapes = {name: tuple(v.shape) for name, v in self._build().state_dict().items()}
        if shapes != {name: v.shape for name, v in weights.items()}:
            raise ValueError("its weights do not fit its settings")
        if not all(np.isfinite(v).all() for v in weights.values()):
            raise ValueError("its weights are not finite")

    def _module_settings(self) -> dict[str, Any]:
        shared = inspect.signature(CIML).parameters.keys() - {"view_sizes"}
        return {name: v for name, v in self.get_params(deep=False).items() if name in shared}

    def _sizes(self) -> list[int]:
        return [layout.size for layout in self.layouts_]

    def _build(self) -> CIML:
        return CIML(self._sizes(), len(self.classes_), **self._module_settings()).float()

    def _adopt(self, module: CIML, history: list[dict[str, float]]) -> None:
        self.module_, self.parts_, self.history_ = module.eval(), module.parts, history
        # Kept, since set_params could change them before the model is saved.
        self.module_settings_ = self._module_settings()

    def _seed(self) -> int:
        if self.random_state is None:  # scikit-learn's rule would draw from NumPy's global state
            return int(np.random.default_rng().integers(2**31))
        return int(check_random_state(self.random_state).randint(2**31, dtype=np.int64))

    def _read(
        self, X: Any, sizes: Sequence[int] | None, reset: bool
    ) -> tuple[list[Array], list[inputs.Layout]]:
        if not inputs.is_joined(X):
            return inputs.separate(X, sizes)
        joined = validate_data(self, X, reset=reset, **inputs.ARRAY_RULES)
        return inputs.split(joined, sizes, inputs.titles(X))

    def _samples(self, views: list[Array]) -> training.Samples:
        scaled = [scaling(view) for scaling, view in zip(self.scalings_, views, strict=True)]
        return training.Samples(*fill_missing([torch.from_numpy(view) for view in scaled]))

    def _prepare(self, X: Any) -> training.Samples:
        views, given = self._read(X, self._sizes(), reset=False)
        return self._samples(inputs.line_up(views, given, self.layouts_))

    def _held_out(self, X: Any, y: Any) -> tuple[training.Samples, Array]:
        samples = self._prepare(X)
        truth = labels.checked(y, len(samples))
        if not set(truth.tolist()) & set(self.classes_.tolist()):
            raise ValueError("None of the labels in validation is among the labels in y.")
        return samples, truth

    def _infer(self, X: Any, field: str) -> torch.Tensor:
        check_is_fitted(self)
        self.module_.to(checks.device(self.device))  # set_params may have changed it since the fit
        return training.infer(self.module_, self._prepare(X), field)

    def _labels(self, logits: torch.Tensor) -> Array:
        guesses: Array = self.classes_[logits.argmax(dim=1).numpy()]
        return guesses
