"""DDP on CPU, in which rank 1 waits 200 ms for each batch: torchrun --nproc-per-node 3 examples/straggler.py"""

import time

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, Dataset


class Samples(Dataset):
    def __len__(self):
        return 30

    def __getitem__(self, index):
        time.sleep(0.2 if dist.get_rank() == 1 else 0.005)
        return torch.randn(64, 256)


dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(256, 256))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for batch in DataLoader(Samples(), batch_size=None):
    optimizer.zero_grad()
    model(batch).square().mean().backward()
    optimizer.step()
dist.destroy_process_group()
