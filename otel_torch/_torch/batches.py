"""What a loader's batch and its iterator show, without running any of the job's code."""

import hashlib
from collections import UserDict
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

import torch

from otel_torch._native import variables
from otel_torch._torch import values

MAX_TENSORS = 4
ITEMS_HASHED = 64


class Shuffling(NamedTuple):
    """Of a loader that shuffles."""

    seed: object = None  # What decides the order of a DistributedSampler, and how many samples it gives.
    samples: int = 0


def is_first_of_its_pass(iterator: Any) -> bool:
    return bool(vars(iterator).get("_num_yielded") == 0)


def routine_size(iterator: Any, batch: Any, dataset: int, from_batch: int) -> int | None:
    """`size`, the quick way, for a later batch of that dataset. None if it is another, or the batch is unusual."""
    own = iterator.__dict__
    if id(own.get("_dataset")) != dataset or own.get("_num_yielded", 0) < from_batch:
        return None
    if not own.get("_auto_collation"):
        return 0
    first, sampler = first_item(batch), own.get("_index_sampler")
    if type(first) is not torch.Tensor or type(sampler) is not torch.utils.data.BatchSampler:
        return size(iterator, batch)
    with values.unobserved():
        return int(sampler.batch_size) if sampler.batch_size in first.shape[:2] else None


def first_item(batch: Any) -> Any:
    """Of a plain list, tuple or dict. Of anything else, the batch itself."""
    kind = type(batch)
    return batch[0] if kind in (list, tuple) and batch else next(iter(batch.values()), None) if kind is dict else batch


def size_given(iterator: Any) -> int:
    """The size that the loader's batches are to have. 0 if it does not make them, and -1 if only they can tell."""
    own = iterator.__dict__
    if not own.get("_auto_collation"):
        return 0
    sampler = own.get("_index_sampler")
    is_known = type(sampler) is torch.utils.data.BatchSampler and type(sampler.batch_size) is int
    return sampler.batch_size if is_known else -1


def size(iterator: Any, batch: Any) -> int:
    """0 if the loader does not make the batches itself."""
    own = vars(iterator)
    first = next(_tensors(batch), None) if own.get("_auto_collation") else None
    if first is None:
        return 0
    with values.unobserved():
        shape = first.shape[:2]
    sampler = own.get("_index_sampler")
    given = sampler.batch_size if type(sampler) is torch.utils.data.BatchSampler else None
    if type(given) is int:  # A batch may have its sequences first, and the last of an epoch may be smaller.
        return given if given in shape or not shape else min(int(shape[0]), given)
    return int(shape[0]) if shape else 0


def fingerprint(batch: Any) -> str | None:
    """None for a batch that is only a list of numbers, which may just count the steps."""
    tensors = list(islice(_tensors(batch), MAX_TENSORS))
    parts = [values.raw(each, ITEMS_HASHED, where) for each in tensors for where in (0, 0.3, 0.6, 1)]
    with values.unobserved():
        has_features = any(each.dim() > 1 for each in tensors)
    return hashlib.blake2b(b"".join(parts), digest_size=8).hexdigest() if has_features and any(parts) else None


def shuffling(iterator: Any) -> Shuffling | None:
    sampler = _sampler(iterator)
    own = variables.attributes(sampler)
    if type(sampler) is torch.utils.data.DistributedSampler:
        return Shuffling((own.get("seed"), own.get("epoch")), own.get("num_samples", 0)) if own.get("shuffle") else None
    kinds = (torch.utils.data.RandomSampler, torch.utils.data.SubsetRandomSampler)
    is_a_subclass = issubclass(type(sampler), torch.utils.data.DistributedSampler) and own.get("shuffle") is True
    return Shuffling() if issubclass(type(sampler), kinds) or is_a_subclass else None


def shards(iterator: Any) -> int:
    """Among how many ranks a DistributedSampler divides the data."""
    sampler = _sampler(iterator)
    count = (
        variables.attributes(sampler).get("num_replicas") if type(sampler) is torch.utils.data.DistributedSampler else 0
    )
    return count if type(count) is int else 0


def _sampler(iterator: Any) -> Any:
    """Below any batch samplers."""
    sampler = vars(iterator).get("_index_sampler")
    for key in ("batch_sampler", "sampler"):
        inner = variables.attributes(sampler).get(key)
        sampler = sampler if inner is None else inner
    return sampler


def _tensors(batch: Any, depth: int = 0) -> Iterator[Any]:
    kind = type(batch)
    if kind is torch.Tensor:
        yield batch
    elif depth < 3:
        if issubclass(kind, UserDict):  # As transformers' BatchEncoding.
            batch = variables.attributes(batch).get("data")
        base = next((each for each in (list, tuple, dict) if issubclass(type(batch), each)), None)
        items = () if base is None else dict.values(batch) if base is dict else base.__iter__(batch)
        for each in islice(items, 8):
            yield from _tensors(each, depth + 1)
