"""A small training run with two ordinary mistakes: a slow line in the loop, and a batch that changes shape."""

import shutil
import sysconfig
import time
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

LOG_EVERY = 10  # The first mistake: the logger is slow, and the loop calls it often.


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(32, 128), nn.GELU(), nn.Linear(128, 4))

    def forward(self, features):
        return self.layers(features)


def log_metrics(**metrics):
    time.sleep(0.8)  # Stands in for an upload to an experiment tracker.


def main(backend):
    torch.manual_seed(0)
    features = torch.randn(1000, 32)
    # The second mistake: 1000 is not a multiple of 64, so the last batch is smaller and the model compiles again.
    loader = DataLoader(TensorDataset(features, features[:, :4].argmax(-1)), batch_size=64, shuffle=True)
    model = torch.compile(Classifier(), backend=backend)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    step = 0
    print("Compiling the model. This can take half a minute.", flush=True)
    for epoch in range(7):
        for batch, labels in loader:
            loss = nn.functional.cross_entropy(model(batch), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            step += 1
            if step % LOG_EVERY == 0:
                log_metrics(step=step, loss=loss.item())
        print(f"epoch {epoch}: loss {loss.item():.3f}", flush=True)


if __name__ == "__main__":
    # On a CPU, inductor needs a C++ compiler and Python's headers.
    can_build = shutil.which("g++") and Path(sysconfig.get_path("include"), "Python.h").exists()
    main("inductor" if can_build else "aot_eager")
