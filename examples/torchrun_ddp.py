"""One loss over the rows of all ranks, under DDP, on scikit-learn's digits.

torchrun --standalone --nproc-per-node 2 examples/torchrun_ddp.py
"""

import os

import torch
import torch.distributed as dist
from sklearn.datasets import load_digits
from sklearn.neighbors import NearestCentroid
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import simkernels as sk

device = "cpu"
if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
    device = f"cuda:{os.environ['LOCAL_RANK']}"
    torch.cuda.set_device(device)
# With gloo beside NCCL, the labels travel between the hosts and never wait for a GPU.
dist.init_process_group("gloo" if device == "cpu" else "cpu:gloo,cuda:nccl")

torch.manual_seed(0)
pixels, digits = load_digits(return_X_y=True)
x, y = torch.tensor(pixels / 16, dtype=torch.float32), torch.tensor(digits)
train, test = torch.randperm(len(x)).split(1200)
data = TensorDataset(x[train], y[train])
sampler = DistributedSampler(data)

encoder = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 32)).to(device)
model = DistributedDataParallel(encoder)
loss_fn = sk.DistributedLoss(sk.GraphCutLoss())
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)


@torch.no_grad()
def report(when: str) -> None:
    if dist.get_rank() == 0:
        z = nn.functional.normalize(encoder(x.to(device))).cpu()
        accuracy = NearestCentroid().fit(z[train], y[train]).score(z[test], y[test])
        print(f"accuracy {when}: {accuracy:.3f}")


report("before")
for epoch in range(10):
    sampler.set_epoch(epoch)
    for inputs, labels in DataLoader(data, batch_size=60, sampler=sampler):
        optimizer.zero_grad()
        loss_fn(model(inputs.to(device)), labels).backward()
        optimizer.step()
report("after")
dist.barrier()  # a rank that exits while gloo's threads are still tidying up can abort
dist.destroy_process_group()
