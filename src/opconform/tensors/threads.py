"""Runs the blocks of a large tensor on several cores."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch

Item = TypeVar("Item")
Outcome = TypeVar("Outcome")


def map_blocks(function: Callable[[Item], Outcome], blocks: Iterable[Item]) -> Iterator[Outcome]:
    """`map`, in order, on as many threads as torch has. Whole blocks parallelise better than each step of one."""
    items, threads = list(blocks), torch.get_num_threads()
    if threads == 1 or len(items) <= 1:
        yield from map(function, items)
        return
    torch.set_num_threads(1)
    pool = ThreadPoolExecutor(threads)
    try:
        yield from pool.map(function, items)
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(threads)
