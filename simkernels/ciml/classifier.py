"""CIML as a scikit-learn estimator."""

from __future__ import annotations

import inspect
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any, Self, cast

import numpy as np
import pandas as pd
import torch
from scipy.special import softmax
from sklearn import get_config
from sklearn.base import BaseEstimator, ClassifierMixin, TransformerMixin
from sklearn.metrics import accuracy_score
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from simkernels.ciml import (
    checks,
    fitting,
    inputs,
    labels,
    missing,
    storage,
    tensors,
    training,
    weights,
)
from simkernels.ciml.loading import Views
from simkernels.ciml.loading.reading import Reading
from simkernels.ciml.model import CIML, EmbeddingLoss
from simkernels.ciml.predictor import Intake, Predictor
from simkernels.ciml.samples import Samples
from simkernels.ciml.scaling import SparseScaling
from simkernels.files.arrays import Array, Matrix


class CIMLClassifier(ClassifierMixin, TransformerMixin, BaseEstimator):  # type: ignore[misc]
    """Classifies samples that have two or more views.

    X is a list of [n, d_i] arrays, sparse matrices or data frames, or what `load_views` returns, or
    with `view_sizes` one array of the views side by side. A row that is all NaN is a missing view.

    Args:
        view_sizes: the number of columns of each view, needed when `fit` gets one array.
        epochs, batch_size, learning_rate, weight_decay: for AdamW on a one-cycle schedule.
        mixup: rows are mixed in pairs, by shares from Beta(mixup, mixup). 0 mixes none.
        view_dropout: the chance that a view of a training row counts as missing in one step.
        holdout: the share of the rows that a first training holds out, to calibrate the model,
            judge the views and separate the parts. 0 gives the network alone.
        class_weight: None, "balanced", or a dict from label to weight.
        device: where to train and predict, such as "cpu" or "cuda".
        verbose: whether to show a progress bar, on stderr.
        random_state: an integer makes `fit` repeatable. No global random state is changed.

    The other arguments are those of `CIML`, but `mine_weight` is 0 here: the held-out rows separate
    the parts. Predictions blend the network, its nearest training rows and a linear model.

    Attributes:
        classes_: the labels, in the order of `predict_proba`'s columns.
        parts_: each part's name, and its slice of the columns of `transform`.
        history_: for each epoch, the mean over its batches of the loss, accuracy and each term.
        left_out_: the indices of the views that showed no sign of the label, and are not used.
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
        sparse_dropout: float = 0.6,
        label_smoothing: float = 0.1,
        beta1: float = 1e-4,
        beta2: float = 1e-4,
        beta3: float = 1.0,
        beta4: float = 0.3,
        gk_weight: float = 0.1,
        mine_weight: float = 0.0,
        sim_loss: EmbeddingLoss | None = None,
        sim_weight: float = 1.0,
        epochs: int = 60,
        batch_size: int = 128,
        learning_rate: float = 0.01,
        weight_decay: float = 0.03,
        mixup: float = 0.4,
        view_dropout: float = 0.05,
        holdout: float = 0.2,
        class_weight: Mapping[Any, float] | str | None = None,
        device: str | torch.device = "cpu",
        verbose: bool = False,
        random_state: int | np.random.RandomState | None = None,
    ) -> None:
        self.view_sizes = view_sizes
        self.hidden_sizes, self.classifier_size = hidden_sizes, classifier_size
        self.common_dim, self.unique_dim = common_dim, unique_dim
        self.dropout, self.sparse_dropout = dropout, sparse_dropout
        self.view_dropout, self.mixup = view_dropout, mixup
        self.label_smoothing = label_smoothing
        self.holdout, self.class_weight = holdout, class_weight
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

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "holdout" in state:
            super().__setstate__(state)
            return
        # A pickle of release 0.1.0 holds what a file of format version 2 does.
        is_fitted, scalings = "module_" in state, state.pop("scalings_", ())
        arrays = tensors.network_arrays(state["module_"], scalings) if is_fitted else {}
        settings = state | state.get("module_settings_", {})
        storage.add_version_3(settings, arrays, len(scalings), len(state.get("classes_", ())))
        super().__setstate__(vars(CIMLClassifier()) | settings)
        if is_fitted:
            self._adopt(tensors.from_arrays(arrays, self._sizes(), self._build), self.history_)

    def fit(
        self, X: Any, y: Any, validation: tuple[Any, Any] | None = None, sample_weight: Any = None
    ) -> Self:
        """`validation`, an (X, y) pair, adds the network's accuracy on it to `history_`.

        It changes no weight. A row whose `sample_weight` is 0 is as good as absent.
        """
        for name in ("module_", "feature_names_in_"):  # A failed fit leaves no half-new model.
            self.__dict__.pop(name, None)
        device, holdout = checks.device(self.device), checks.share("holdout", self.holdout)
        if validation is not None and not (
            isinstance(validation, Sequence) and len(validation) == 2
        ):
            raise TypeError("validation must be a pair (X, y). Pass weights as sample_weight=...")
        data = self._labelled(X, y, sample_weight)
        watched = None if validation is None else self._watched(*validation)
        recipe = training.Recipe(**{f.name: getattr(self, f.name) for f in fields(training.Recipe)})
        trainer = fitting.Trainer(self._build, device, recipe, self.verbose)
        with training.isolated(self._seed(), device):
            predictor, history = fitting.fit(data, len(self.classes_), holdout, trainer, watched)
        self._adopt(predictor, history)
        return self

    def predict(self, X: Any) -> Array:
        """The likeliest label of each sample, as `fit` was given it."""
        samples = self._samples(X)
        return np.asarray(self.classes_[self.predictor_.logits(samples).argmax(axis=1)])

    def predict_proba(self, X: Any) -> Array:
        """[n, classes], in the order of `classes_`."""
        samples = self._samples(X)
        return np.asarray(softmax(self.predictor_.logits(samples), axis=1))

    def transform(self, X: Any) -> Array:
        """Z = (Z_c, Z_u1, ..., Z_uv). The unique part of a missing view is 0."""
        samples = self._samples(X)
        z = self.predictor_.z(samples)
        # scikit-learn finds no index in a list of frames, but keeps that of a frame that we return.
        wanted = getattr(self, "_sklearn_output_config", {}).get("transform")
        index = inputs.row_index(X)
        if index is not None and (wanted or get_config()["transform_output"]) == "pandas":
            return cast(Array, pd.DataFrame(z, index))
        return z

    def lined_up(self, X: Any) -> list[Matrix]:
        """The views of X, checked, and with their columns in the order of `fit`."""
        check_is_fitted(self)
        self.module_.to(checks.device(self.device))  # set_params may have changed it since the fit
        return self._line_up(X)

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
        storage.write(Path(path).expanduser(), facts, tensors.as_arrays(self.predictor_))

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
            predictor = tensors.from_arrays(arrays, self._sizes(), self._build)
            history = facts["history"]
        predictor.module.to(target)
        self._adopt(predictor, history)
        return self

    def _module_settings(self) -> dict[str, Any]:
        shared = inspect.signature(CIML).parameters.keys() - {"view_sizes"}
        return {name: v for name, v in self.get_params(deep=False).items() if name in shared}

    def _sizes(self) -> list[int]:
        return [layout.size for layout in self.layouts_]

    def _build(self, intake: Intake) -> CIML:
        sizes = [scaling.width for scaling in intake.scalings]
        sparse = [view for view, s in enumerate(intake.scalings) if isinstance(s, SparseScaling)]
        settings = self._module_settings()
        return CIML(sizes, len(self.classes_), sparse_views=sparse, **settings).float()

    def _adopt(self, predictor: Predictor, history: list[dict[str, float]]) -> None:
        self.predictor_, self.history_ = predictor, history
        self.module_, self.parts_ = predictor.module, predictor.module.parts
        self.left_out_ = np.flatnonzero(predictor.intake.left_out).tolist()
        # Kept, since set_params could change them before the model is saved.
        self.module_settings_ = self._module_settings()

    def _seed(self) -> int:
        if self.random_state is None:  # scikit-learn's rule would draw from NumPy's global state
            return int(np.random.default_rng().integers(2**31))
        return int(check_random_state(self.random_state).randint(2**31, dtype=np.int64))

    def _read(
        self, X: Any, sizes: Sequence[int] | None, reset: bool
    ) -> tuple[list[Matrix], list[inputs.Layout]]:
        if not inputs.is_joined(X):
            return inputs.separate(X, sizes)
        joined = validate_data(self, X, reset=reset, **inputs.ARRAY_RULES)
        return inputs.split(joined, sizes, inputs.titles(X))

    def _labelled(self, X: Any, y: Any, sample_weight: Any) -> fitting.Labelled:
        """Notes the views' layouts and the classes."""
        views, self.layouts_ = self._read(X, self.view_sizes, reset=True)
        sizes = self._sizes()
        if self.view_sizes is not None and list(checks.view_sizes(self.view_sizes)) != sizes:
            raise ValueError(f"view_sizes is {self.view_sizes}, but the views' widths are {sizes}.")
        self.n_features_in_ = sum(sizes)
        self.reading_ = X.reading if isinstance(X, Views) else Reading()
        self.classes_, codes = labels.encode(y, views[0].shape[0])
        missing.presence(views)  # while its errors can name the rows as they were given
        by_row = weights.of_rows(self.class_weight, sample_weight, self.classes_, codes)
        data = fitting.Labelled(views, codes, by_row)
        return data if by_row.all() else data[by_row > 0]

    def _line_up(self, X: Any) -> list[Matrix]:
        views, given = self._read(X, self._sizes(), reset=False)
        return inputs.line_up(views, given, self.layouts_)

    def _samples(self, X: Any) -> Samples:
        views = self.lined_up(X)
        return self.predictor_.intake(views)

    def _watched(self, X: Any, y: Any) -> tuple[list[Matrix], Array]:
        views = self._line_up(X)
        rows = missing.presence(views).shape[1]
        return views, labels.places(y, rows, self.classes_, "validation")
