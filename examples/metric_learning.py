"""Our loss beside one of pytorch-metric-learning's, with its sampler and its trainer.

pip install pytorch-metric-learning
python examples/metric_learning.py
"""

import numpy as np
import torch
from pytorch_metric_learning import losses, miners, samplers, trainers
from sklearn.datasets import load_digits
from sklearn.neighbors import NearestCentroid
from torch import nn
from torch.utils.data import TensorDataset

import simkernels as sk

torch.manual_seed(0)
np.random.seed(0)  # for the sampler
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
pixels, digits = load_digits(return_X_y=True)
x, y = torch.tensor(pixels / 16, dtype=torch.float32), torch.tensor(digits)
train, test = torch.randperm(len(x)).split(1200)

model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 32)).to(device)
# Our losses score whole classes, so the miner goes to the triplet loss alone.
loss_fn = losses.MultipleLosses(
    {"cover": sk.FacilityLocationLoss(), "triplet": losses.TripletMarginLoss()},
    miners={"triplet": miners.BatchHardMiner()},
)
trainer = trainers.MetricLossOnly(
    models={"trunk": model},
    optimizers={"trunk_optimizer": torch.optim.AdamW(model.parameters(), lr=3e-3)},
    batch_size=80,
    loss_funcs={"metric_loss": loss_fn},
    dataset=TensorDataset(x[train], y[train]),
    sampler=samplers.MPerClassSampler(y[train], m=8, batch_size=80, length_before_new_iter=12_000),
    data_device=device,
    dataloader_num_workers=0,
)


@torch.no_grad()
def accuracy() -> float:
    z = nn.functional.normalize(model(x.to(device))).cpu()
    return NearestCentroid().fit(z[train], y[train]).score(z[test], y[test])


print(f"accuracy before: {accuracy():.3f}")
trainer.train()
print(f"accuracy after: {accuracy():.3f}")
