"""Two ranks. Only rank 1 meets a new shape, and it compiles for longer than the group's timeout."""

import time
from datetime import timedelta

import torch
import torch.distributed as dist

RARE_SIZE = 9


def slow_backend(graph, inputs):
    if len(inputs[0]) == RARE_SIZE:
        time.sleep(9)  # CULPRIT
    return graph.forward


@torch.compile(backend=slow_backend, dynamic=False)
def loss_of(batch):
    return batch.cos().mean()


loss_of(torch.zeros(2))
dist.init_process_group("gloo")
dist.barrier()
impatient = dist.new_group(timeout=timedelta(seconds=8))
try:
    for step in range(4):
        loss = loss_of(torch.zeros(RARE_SIZE if step == 2 and dist.get_rank() == 1 else 2))
        dist.all_reduce(loss, group=impatient)  # RANK 0 WAITS
except RuntimeError:
    print(f"rank {dist.get_rank()} failed", flush=True)
dist.barrier()
dist.destroy_process_group()
