"""Each step passes a closure over a new string. After 8 compiles the function runs eagerly."""

import torch


def masker(label):
    def mask(scores):
        return scores.triu() if label.startswith("odd") else scores.tril()

    return mask


@torch.compile(backend="aot_eager")
def attend(queries, mask):  # ATTEND
    return torch.softmax(mask(queries @ queries.T), dim=1)


for step in range(20):
    attend(torch.ones(3, 3), masker(f"{'odd' if step % 2 else 'even'} step {step}"))
