"""Logging inside a compiled function breaks the graph, and fails under fullgraph=True."""

import logging

import torch

logger = logging.getLogger("layers")


def block(x):
    hidden = x.tanh()
    logger.warning("in the middle")  # GRAPH BREAK
    return hidden.exp()


compiled = torch.compile(block, backend="aot_eager")
results = [compiled(torch.zeros(5)) for _ in range(3)]
torch.compiler.reset()
try:
    torch.compile(block, backend="aot_eager", fullgraph=True)(torch.zeros(5))
except Exception as error:
    print("fullgraph raised", type(error).__name__)
