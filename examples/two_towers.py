"""Two towers, trained as CLIP is: the top half of a digit has to find its own bottom half.

python examples/two_towers.py
"""

import math

import torch
from sklearn.datasets import load_digits
from torch import nn

import simkernels as sk

torch.manual_seed(0)
tops, bottoms = torch.tensor(load_digits().data / 16, dtype=torch.float32).chunk(2, dim=1)
train, test = torch.randperm(len(tops)).split(1500)

upper, lower = (nn.Sequential(nn.Linear(32, 128), nn.ReLU(), nn.Linear(128, 32)) for _ in range(2))
log_temperature = nn.Parameter(torch.tensor(math.log(0.07)))
loss_fn = sk.InfoNCELoss(symmetric=True)
optimizer = torch.optim.Adam([*upper.parameters(), *lower.parameters(), log_temperature], lr=3e-3)


@torch.no_grad()
def recall() -> float:
    """How often a half's partner is among its 10 best matches, of 297."""
    scores = sk.ops.pairwise_similarity(
        upper(tops[test]), lower(bottoms[test]), similarity=sk.Cosine()
    )
    is_partner = scores.topk(10).indices == torch.arange(len(test))[:, None]
    return is_partner.any(1).float().mean().item()


print(f"recall before: {recall():.3f}")
for _ in range(30):
    for batch in train[torch.randperm(len(train))].split(250):
        optimizer.zero_grad()
        loss_fn.temperature = log_temperature.exp()  # as a logarithm, it cannot turn negative
        loss_fn(upper(tops[batch]), lower(bottoms[batch])).backward()
        optimizer.step()
print(f"recall after: {recall():.3f}")
print(f"learned temperature: {log_temperature.exp().item():.3f}")
