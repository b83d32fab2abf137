"""Batches of 8 that also meet the 128 rows before them, on scikit-learn's digits.

python examples/memory_bank.py
"""

import torch
from sklearn.datasets import load_digits
from sklearn.neighbors import NearestCentroid
from torch import nn

import simkernels as sk

torch.manual_seed(0)
pixels, digits = load_digits(return_X_y=True)
x, y = torch.tensor(pixels / 16, dtype=torch.float32), torch.tensor(digits)
train, test = torch.randperm(len(x)).split(1200)

model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 32))
# With ten classes, nearly half of a batch's rows have no other of their class in it.
loss_fn = sk.MemoryBank(sk.SupConLoss(), size=128)
# The bank's rows are from earlier steps, so the model must not move far in 16 of them.
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)


@torch.no_grad()
def accuracy() -> float:
    z = nn.functional.normalize(model(x))
    return NearestCentroid().fit(z[train], y[train]).score(z[test], y[test])


print(f"accuracy before: {accuracy():.3f}")
for _ in range(6):
    for batch in train[torch.randperm(len(train))].split(8):
        optimizer.zero_grad()
        loss_fn(model(x[batch]), y[batch]).backward()
        optimizer.step()
print(f"accuracy after: {accuracy():.3f}")
