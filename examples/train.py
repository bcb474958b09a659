"""A small training run with two ordinary mistakes: a graph break, and batches that change shape."""

import logging
import shutil
import sysconfig
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

log = logging.getLogger("train")


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(32, 128), nn.GELU(), nn.Linear(128, 128), nn.GELU())
        self.head = nn.Linear(128, 4)

    def forward(self, features):
        hidden = self.body(features)
        log.debug("hidden layer done")  # Breaks the graph.
        return self.head(hidden).log_softmax(-1)


def main(backend):
    torch.manual_seed(0)
    features = torch.randn(1000, 32)
    # 1000 is not a multiple of 64, so the last batch is smaller and the model compiles again.
    loader = DataLoader(TensorDataset(features, features[:, :4].argmax(-1)), batch_size=64, shuffle=True)
    model = torch.compile(Classifier(), backend=backend)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    for epoch in range(3):
        for batch, labels in loader:
            loss = nn.functional.nll_loss(model(batch), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        print(f"epoch {epoch}: loss {loss.item():.3f}")


if __name__ == "__main__":
    # On a CPU, inductor needs a C++ compiler and Python's headers.
    can_build = shutil.which("g++") and Path(sysconfig.get_path("include"), "Python.h").exists()
    main("inductor" if can_build else "aot_eager")
