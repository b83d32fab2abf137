"""Every formula stated literally: dense, in float64, with loops over classes and plain autograd.

Nothing here calls the package. Its objects are read only for their type and their parameters, and
each function takes the same arguments as the public call of the same name. A set of rows is a
boolean mask over V.
"""

from itertools import combinations

import torch
from torch import Tensor

IGNORED = -100


def kind(instance) -> str:
    return type(instance).__name__


def unit_rows(x: Tensor) -> Tensor:
    """x / |x|; a zero row stays zero and has a zero gradient."""
    x = x.double()
    norms = x.norm(dim=1, keepdim=True)
    return torch.where(norms == 0, 0.0, x / torch.where(norms == 0, 1.0, norms))


def ground_set(z: Tensor, labels: Tensor) -> tuple[Tensor, list[Tensor]]:
    """The rows of V, and its classes in ascending order of label."""
    kept = labels[labels != IGNORED]
    return z[labels != IGNORED].double(), [kept == label for label in kept.unique()]


def stack(terms: list[Tensor], v: Tensor) -> Tensor:
    """The scalars as a vector, attached to the graph of `v` even when there is none."""
    return torch.stack(terms) if terms else v[:0].sum(1)


# Ops


def pairwise_distances(x: Tensor, y: Tensor | None = None, squared: bool = False) -> Tensor:
    y = x if y is None else y
    # This mode takes differences directly, without holding an [N, M, d] tensor.
    distances = torch.cdist(x.double(), y.double(), compute_mode="donot_use_mm_for_euclid_dist")
    return distances.square() if squared else distances


def pairwise_similarity(x: Tensor, y: Tensor | None = None, *, similarity) -> Tensor:
    y = x if y is None else y
    match kind(similarity):
        case "Dot":
            return x.double() @ y.double().T
        case "Cosine":
            return unit_rows(x) @ unit_rows(y).T
        case "RBF":
            return torch.exp(-pairwise_distances(x, y, squared=True) / (2 * similarity.tau**2))
        case "ShiftedEuclidean":
            return similarity.shift - pairwise_distances(x, y, squared=True)
    raise TypeError(f"no formula for the similarity {similarity!r}")


def reduce_by_class(matrix: Tensor, labels: Tensor, reduce) -> Tensor:
    """[N, K]: each class's columns of a matrix over V reduced, with zeros in the dropped rows."""
    kept = labels != IGNORED
    columns = [reduce(matrix[:, labels[kept] == c], 1) for c in labels[kept].unique()]
    result = matrix.new_zeros(len(labels), len(columns))
    result[kept] = torch.stack(columns, 1) if columns else matrix
    return result


def class_sums(z: Tensor, labels: Tensor, similarity) -> Tensor:
    v, _ = ground_set(z, labels)
    return reduce_by_class(pairwise_similarity(v, similarity=similarity), labels, torch.sum)


def class_max(z: Tensor, labels: Tensor, similarity) -> Tensor:
    v, _ = ground_set(z, labels)
    return reduce_by_class(pairwise_similarity(v, similarity=similarity), labels, torch.amax)


def sum_rows_by_class(matrix: Tensor, labels: Tensor) -> Tensor:
    rows = [matrix[labels == c].sum(0) for c in labels[labels != IGNORED].unique()]
    return torch.stack(rows) if rows else matrix[:0]


def block_sums(z: Tensor, labels: Tensor, similarity) -> Tensor:
    return sum_rows_by_class(class_sums(z, labels, similarity), labels)


def logdet(matrix: Tensor, jitter: float) -> Tensor:
    identity = torch.eye(len(matrix), dtype=matrix.dtype, device=matrix.device)
    return torch.logdet(matrix + jitter * identity)


def class_logdet(z: Tensor, labels: Tensor, similarity, jitter: float) -> Tensor:
    v, classes = ground_set(z, labels)
    blocks = [pairwise_similarity(v[c], similarity=similarity) for c in classes]
    return stack([logdet(block, jitter) for block in blocks], v)


def cholesky_logdet(matrices: Tensor) -> Tensor:
    # Not torch.logdet: MKL's batched LU fails on large matrices after torch.set_num_threads.
    return torch.linalg.eigvalsh((matrices.double() + matrices.double().mT) / 2).log().sum(-1)


# Set functions


def best_match(f, s: Tensor, a: Tensor) -> Tensor:
    """m_i(A) for every row i of V."""
    temperature = getattr(f, "temperature", 0.0)
    if temperature > 0:
        return temperature * torch.logsumexp(s[:, a] / temperature, 1)
    return s[:, a].amax(1)


def set_value(f, v: Tensor, s: Tensor | None, a: Tensor) -> Tensor:
    """f(A), where `s` holds the similarities of the rows `v`."""
    match kind(f):
        case "GraphCut":
            return f.lam * s[a].sum() - s[a][:, a].sum()
        case "FacilityLocation":
            return best_match(f, s, a).sum()
        case "LogDet":
            return logdet(s[a][:, a], f.jitter)
        case "CovarianceLogDet":
            centred = v[a] - v[a].mean(0)
            return logdet(centred.T @ centred / len(centred), f.jitter)
        case "SaturatedCoverage":
            return torch.minimum(s[:, a].sum(1), f.alpha * s.sum(1)).sum()
    raise TypeError(f"no formula for the set function {f!r}")


def set_information(f, v: Tensor, s: Tensor | None, a: Tensor, b: Tensor) -> Tensor:
    """I(A; B) for two disjoint sets."""
    if kind(f) == "GraphCut":
        return s[a][:, b].sum()
    if kind(f) == "FacilityLocation" and f.mi == "flqmi":
        return best_match(f, s, b)[a].sum() + best_match(f, s, a)[b].sum()
    return set_value(f, v, s, a) + set_value(f, v, s, b) - set_value(f, v, s, a | b)


def similarities(f, v: Tensor) -> Tensor | None:
    if kind(f) == "CovarianceLogDet":
        return None
    return pairwise_similarity(v, similarity=f.similarity)


# Measures


def total_information(f, z: Tensor, labels: Tensor, per_class: bool = False) -> Tensor:
    v, classes = ground_set(z, labels)
    s = similarities(f, v)
    terms = stack([set_value(f, v, s, c) for c in classes], v)
    return terms if per_class else terms.sum()


def total_correlation(f, z: Tensor, labels: Tensor) -> Tensor:
    one_class = torch.where(labels == IGNORED, IGNORED, 0)
    return total_information(f, z, labels) - total_information(f, z, one_class)


def mutual_information(f, z: Tensor, labels: Tensor, per_pair: bool = False) -> Tensor:
    v, classes = ground_set(z, labels)
    s = similarities(f, v)
    terms = stack([set_information(f, v, s, a, b) for a, b in combinations(classes, 2)], v)
    if not per_pair:
        return terms.sum()
    k = len(classes)
    upper = v.new_zeros(k, k).index_put(tuple(torch.triu_indices(k, k, 1, device=v.device)), terms)
    return upper + upper.T


def set_mutual_information(f, a: Tensor, b: Tensor) -> Tensor:
    v = torch.cat([a, b]).double()
    in_a = torch.arange(len(v), device=v.device) < len(a)
    return set_information(f, v, similarities(f, v), in_a, ~in_a)


# Losses


def sim_loss(
    f, z: Tensor, labels: Tensor, ti_weight: float = 1.0, mi_weight: float = 0.0
) -> Tensor:
    loss = ti_weight * total_information(f, z, labels)
    return loss + mi_weight * mutual_information(f, z, labels) if mi_weight else loss


def supcon_loss(z: Tensor, labels: Tensor, temperature: float = 0.1) -> Tensor:
    v, classes = ground_set(z, labels)
    logits = unit_rows(v) @ unit_rows(v).T / temperature
    index = torch.arange(len(v), device=v.device)
    terms = [
        torch.logsumexp(logits[i, index != i], 0) - logits[i, c & (index != i)].mean()
        for c in classes
        if c.sum() > 1
        for i in index[c]
    ]
    return stack(terms, v).sum() / max(len(terms), 1)


def factors(loss, classes: list[Tensor]) -> tuple[float, float]:
    """Those of the logarithm and of the variance, for columns in these classes."""
    if kind(loss) == "GraphCutLoss":
        return 2.5, 100
    mean_size = sum(int(c.sum()) for c in classes) / len(classes) if classes else 1
    damping = min(1, (128 / mean_size) ** 0.5)
    return 1.5 * damping, 37.5 * damping


def loss_rows(loss, z: Tensor, labels: Tensor) -> tuple[Tensor, list[Tensor]]:
    v, classes = ground_set(z, labels)
    return unit_rows(v) if loss.normalize else v, classes


def row_weights(loss, v: Tensor, classes: list[Tensor]) -> Tensor:
    """[V]: each row's class size to the power -balance, scaled to sum to 1."""
    weights = sum((c * c.sum().double() ** -loss.balance for c in classes), v.new_zeros(len(v)))
    return weights / weights.sum()


def within_class_variance(loss, v: Tensor, classes: list[Tensor]) -> Tensor:
    """The mean of the classes' sample variances, each with the weight of its rows."""
    w = row_weights(loss, v, classes)
    return stack([w[c].sum() * v[c].var(0).sum() for c in classes if c.sum() > 1], v).sum()


def log_weighted_mean(exponents: Tensor, weights: Tensor) -> Tensor:
    """log of the weighted mean of exp(exponents), and 0 if nothing has weight."""
    exponents, weights = exponents[weights > 0], weights[weights > 0]
    if not len(weights):
        return exponents.sum()
    return (exponents + (weights / weights.sum()).log()).logsumexp(0)


def graph_cut_loss_terms(loss, z: Tensor, labels: Tensor) -> Tensor:
    v, classes = loss_rows(loss, z, labels)
    w, kept = row_weights(loss, v, classes), labels[labels != IGNORED]
    exponents = -pairwise_distances(v, squared=True) / (2 * loss.tau**2)
    log_cut = log_weighted_mean(exponents, w[:, None] * w * (kept[:, None] != kept))
    variance = within_class_variance(loss, v, classes)
    scale, pull = factors(loss, classes)
    return torch.stack([scale * log_cut, pull * loss.variance_weight * variance])


def facility_location_loss_terms(loss, z: Tensor, labels: Tensor) -> Tensor:
    v, classes = loss_rows(loss, z, labels)
    w = row_weights(loss, v, classes)
    exponents = -pairwise_distances(v, squared=True) / (2 * loss.tau**2)
    nearest = stack([exponents[:, c].amax(1) for c in classes], v)
    log_cover = log_weighted_mean(nearest, stack([w * ~c for c in classes], v).detach())
    variance = within_class_variance(loss, v, classes)
    scale, pull = factors(loss, classes)
    return torch.stack([scale * log_cover, pull * loss.variance_weight * variance])


def logdet_loss_terms(loss, z: Tensor, labels: Tensor) -> Tensor:
    v, classes = loss_rows(loss, z, labels)
    u = v * (8 / loss.jitter * row_weights(loss, v, classes)).sqrt()[:, None]
    own = stack([logdet(u[c] @ u[c].T, 1.0) for c in classes], v).sum()
    whole, variance = logdet(u @ u.T, 1.0), within_class_variance(loss, v, classes)
    return torch.stack([3 * loss.lam * own, -3 * whole, 33 * loss.variance_weight * variance])


# Two sets of rows. Dropped rows have been taken out.


def cosines(x: Tensor, y: Tensor) -> Tensor:
    return unit_rows(x) @ unit_rows(y).T


def infonce_terms(queries, keys, negatives=None, *, temperature, symmetric=False) -> Tensor:
    columns = keys if negatives is None else torch.cat([keys, negatives.flatten(0, -2)])
    directions = [(queries, columns), (keys, queries)][: 1 + symmetric]
    terms = [-(cosines(*sets) / temperature).log_softmax(1).diagonal() for sets in directions]
    return torch.stack(terms).mean(0)


def supcon_terms(x, labels, y, y_labels, temperature, is_within: bool) -> tuple[Tensor, int]:
    """Each row's term, and the number of anchors. With `is_within`, y begins with x itself."""
    logits, terms, anchors = cosines(x, y) / temperature, [], 0
    for i, label in enumerate(labels):
        is_other = torch.arange(len(y)) != (i if is_within else -1)
        positives = logits[i, is_other & (y_labels == label)]
        term = logits[i, is_other].logsumexp(0) - positives.mean() if len(positives) else None
        terms.append(0 * logits[i].sum() if term is None else term)
        anchors += term is not None
    return torch.stack(terms), anchors


def loss_against(loss, x, labels, y, y_labels, temperature, is_within: bool = False) -> Tensor:
    """One of the four losses of the rows x against the columns y. `temperature` may be a tau."""
    if kind(loss) == "SupConLoss":
        terms, anchors = supcon_terms(x, labels, y, y_labels, temperature, is_within)
        return terms if loss.reduction == "none" else terms.sum() / max(anchors, 1)
    if kind(loss) == "LogDetLoss":
        both = (y, y_labels) if is_within else (torch.cat([x, y]), torch.cat([labels, y_labels]))
        return logdet_loss_terms(loss, *both).sum()
    (x, classes), (y, y_classes) = loss_rows(loss, x, labels), loss_rows(loss, y, y_labels)
    w, same = row_weights(loss, x, classes), labels[:, None] == y_labels
    squares = pairwise_distances(x, y, squared=True)
    exponents = -squares / (2 * temperature**2)
    variance = w @ ((squares * same).sum(1) / (2 * (same.sum(1) - 1).clamp_min(1)))
    if kind(loss) == "GraphCutLoss":
        mean = log_weighted_mean(exponents, w[:, None] * row_weights(loss, y, y_classes) * ~same)
    else:
        nearest = torch.stack([exponents[:, c].amax(1) for c in y_classes])
        mean = log_weighted_mean(nearest, torch.stack([w * ~same[:, c].any(1) for c in y_classes]))
    scale, pull = factors(loss, y_classes)
    return scale * mean + pull * loss.variance_weight * variance


# The losses of the SCoRe code release


def score_similarities(metric: str, v: Tensor) -> Tensor:
    if metric == "cosSim":
        return unit_rows(v) @ unit_rows(v).T
    if metric == "rbf":
        return torch.exp(-pairwise_distances(v, squared=True) / v.shape[1])
    distances = pairwise_distances(v)
    return 1 - distances / distances.max() if distances.any() else 1 - distances


def score_terms(loss, z: Tensor, labels: Tensor) -> Tensor:
    """What each row that has a term, or for LogDet each block, adds to the loss."""
    v, classes = ground_set(z, labels)
    c = loss.temperature / 0.07
    if kind(loss) == "LogDet":
        blocks = [logdet(v[a] @ v[a].T, 0.5) for a in classes]
        if loss.is_cf:
            return stack([*blocks, -logdet(v @ v.T, 0.5)], v)
        return -c * stack(blocks, v) / max(len(blocks), 1)
    s, index, terms = score_similarities(loss.metric, v), torch.arange(len(v), device=v.device), []
    for a in classes:
        for i in index[a]:
            p, q = s[i, a & (index != i)].sum(), s[i, ~a].sum()
            if kind(loss) == "FacilityLocation":
                terms.append(loss.lamda * torch.log(a.sum() + s[i, ~a].exp().sum()))
            elif loss.is_cf and a.sum() > 1:
                terms.append(loss.lamda * q / (a.sum() - 1))
            elif not loss.is_cf and loss.lamda * p * q > 0:
                terms.append(-torch.log(loss.lamda * p / q))
    return c * stack(terms, v) / max(len(terms), 1)
