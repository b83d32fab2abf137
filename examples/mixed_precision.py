"""A plain training loop with mixed precision, on scikit-learn's digits.

python examples/mixed_precision.py
"""

import torch
from sklearn.datasets import load_digits
from sklearn.neighbors import NearestCentroid
from torch import nn

import simkernels as sk

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
pixels, digits = load_digits(return_X_y=True)
x, y = torch.tensor(pixels / 16, dtype=torch.float32, device=device), torch.tensor(digits)
train, test = torch.randperm(len(x)).split(1200)

model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 32)).to(device)
loss_fn = sk.GraphCutLoss()
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
scaler = torch.amp.GradScaler(device)


@torch.no_grad()
def accuracy() -> float:
    z = nn.functional.normalize(model(x)).cpu()
    return NearestCentroid().fit(z[train], y[train]).score(z[test], y[test])


print(f"accuracy before: {accuracy():.3f}")
for _ in range(10):
    for batch in train[torch.randperm(len(train))].split(120):
        with torch.autocast(device, torch.float16):
            # Labels may stay on the host, which spares a GPU the wait to read them back.
            loss = loss_fn(model(x[batch]), y[batch])
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
print(f"accuracy after: {accuracy():.3f}")
