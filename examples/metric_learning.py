"""Our loss beside one of pytorch-metric-learning's, with its sampler and its miner.

pip install pytorch-metric-learning
python examples/metric_learning.py
"""

import torch
from pytorch_metric_learning import losses, miners, samplers
from sklearn.datasets import load_digits
from sklearn.neighbors import NearestCentroid
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import simkernels as sk

torch.manual_seed(0)
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
pixels, digits = load_digits(return_X_y=True)
x, y = torch.tensor(pixels / 16, dtype=torch.float32), torch.tensor(digits)
train, test = torch.randperm(len(x)).split(1200)

model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 32)).to(device)
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
cover, triplet, miner = (
    sk.FacilityLocationLoss(),
    losses.TripletMarginLoss(),
    miners.BatchHardMiner(),
)
sampler = samplers.MPerClassSampler(y[train], m=8, batch_size=80, num_batches=150)


@torch.no_grad()
def accuracy() -> float:
    z = nn.functional.normalize(model(x.to(device))).cpu()
    return NearestCentroid().fit(z[train], y[train]).score(z[test], y[test])


print(f"accuracy before: {accuracy():.3f}")
for pixels, labels in DataLoader(TensorDataset(x[train], y[train]), batch_sampler=sampler):
    z, labels = model(pixels.to(device)), labels.to(device)
    optimizer.zero_grad()
    # Our losses score whole classes, so the miner serves the triplet loss alone.
    (cover(z, labels) + triplet(z, labels, miner(z, labels))).backward()
    optimizer.step()
print(f"accuracy after: {accuracy():.3f}")
