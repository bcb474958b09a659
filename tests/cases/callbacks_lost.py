"""Two compiles with a reset() between them, then another library's start callback that raises."""

import torch


def double(x):
    return x + x


for _ in range(2):
    torch.compile(double, backend="eager")(torch.zeros(3))
    torch.compiler.reset()


@torch._dynamo.on_compile_start
def faulty(arguments):
    raise ZeroDivisionError("a fault in another library")


try:
    torch.compile(double, backend="eager")(torch.zeros(3))
except Exception as error:
    print("the call raised", type(error).__name__)
