"""Two ranks. Rank 1 runs out of batches first, so rank 0 hangs in DDP's backward until the group times out."""

import time
from datetime import timedelta

import torch
import torch._dynamo  # DDP imports this slowly, which must not count against the short timeout.
import torch.distributed as dist

dist.init_process_group("gloo")
impatient = dist.new_group(timeout=timedelta(seconds=8))
dist.barrier()
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1), process_group=impatient)
batches = [torch.ones(2, 4)] * (3 if dist.get_rank() == 1 else 5)
try:
    for batch in batches:
        model(batch).sum().backward()  # RANK 0 WAITS
    time.sleep(9)  # CULPRIT
except RuntimeError:
    print("rank 0 timed out", flush=True)
dist.barrier()
dist.destroy_process_group()
