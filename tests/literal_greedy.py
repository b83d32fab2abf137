"""What selection maximises, as the literal float64 formulas on the whole similarity matrix."""

from itertools import pairwise

import numpy as np

import simkernels as sk


def similarities(similarity, x, y):
    if isinstance(similarity, sk.Cosine):
        x, y = (z / np.linalg.norm(z, axis=1, keepdims=True).clip(1e-300) for z in (x, y))
    if isinstance(similarity, sk.Dot):
        return x @ y.T
    squares = np.square(x[:, None] - y).sum(2)
    if isinstance(similarity, sk.RBF):
        return np.exp(-squares / (2 * similarity.tau**2))
    return similarity.shift - squares


class Objective:
    """g(A and the given rows), for A a list of indices into `rows`."""

    def __init__(self, f, rows, query=None, given=None):
        parts = [rows[:0] if part is None else part for part in (rows, query, given)]
        everything = np.concatenate([np.asarray(part, float) for part in parts])
        self.f, self.s = f, similarities(f.similarity, everything, everything)
        ends = np.cumsum([len(part) for part in parts])
        self.v, self.query, self.given = (list(range(*span)) for span in pairwise([0, *ends]))

    def value(self, a):
        f, s, v = self.f, self.s, self.v
        if not a:
            return 0.0
        if isinstance(f, sk.FacilityLocation):
            return s[np.ix_(v, a)].max(1).sum()
        if isinstance(f, sk.GraphCut):
            return f.lam * s[np.ix_(v, a)].sum() - s[np.ix_(a, a)].sum()
        if isinstance(f, sk.LogDet):
            return np.linalg.slogdet(s[np.ix_(a, a)] + f.jitter * np.eye(len(a)))[1]
        return np.minimum(s[np.ix_(v, a)].sum(1), f.alpha * s[np.ix_(v, v)].sum(1)).sum()

    def information(self, a, b):
        f, s, v = self.f, self.s, self.v
        if not a:
            return 0.0
        if isinstance(f, sk.GraphCut):
            return s[np.ix_(a, b)].sum()
        if isinstance(f, sk.FacilityLocation) and f.mi == "flqmi":
            return s[np.ix_(a, b)].max(1).sum() + s[np.ix_(b, a)].max(1).sum()
        if isinstance(f, sk.FacilityLocation):
            return np.minimum(s[np.ix_(v, a)].max(1), s[np.ix_(v, b)].max(1)).sum()
        return self.value(a) + self.value(b) - self.value(a + b)

    def __call__(self, a):
        a = [*a, *self.given]
        return self.information(a, self.query) if self.query else self.value(a)


def assert_greedy(picked, f, rows, query=None, given=None, scores=None, taken=(), tolerance=1e-5):
    """Each pick has the largest gain within rounding, and is the first at an exact tie."""
    objective, chosen = Objective(f, rows, query, given), []
    scores = np.zeros(len(rows)) if scores is None else np.asarray(scores)
    unit = 1.0 if isinstance(f, sk.LogDet) else np.abs(objective.s).max()
    for pick, gain in zip(picked.indices.tolist(), picked.gains.tolist(), strict=True):
        before, gains = objective(chosen), np.full(len(rows), -np.inf)
        for row in set(range(len(rows))) - {*chosen, *taken}:
            gains[row] = objective([*chosen, row]) - before + scores[row]
        room = tolerance * max(unit, abs(gains.max()))
        assert gains[pick] >= gains.max() - room, (len(chosen), pick, gains.argmax())
        assert abs(gain - gains[pick]) <= room, (len(chosen), gain, gains[pick])
        twins = (np.asarray(rows) == np.asarray(rows)[pick]).all(1) & (gains >= gains[pick] - 1e-12)
        assert twins.argmax() == pick, (len(chosen), pick)
        chosen.append(pick)
