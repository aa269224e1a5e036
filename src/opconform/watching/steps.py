"""Counts a program's steps, which nothing in the program marks."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from opconform.intercept.patches import replaced


class StepCounter:
    """A step ends when the optimiser steps. Without one, it ends with a backward pass or when a model runs again."""

    def __init__(self) -> None:
        #: From 1.
        self.current = 1
        self._has_optimiser = False
        self._leading_optimiser: Callable[[], Optimizer | None] = lambda: None
        self._backward_passes = 0
        self._runs: Counter[str] = Counter()

    @contextmanager
    def following_optimisers(self) -> Iterator[None]:
        def made(original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
            self._has_optimiser = True
            original(*args, **kwargs)

        with replaced(Optimizer, "__init__", made), register_optimizer_step_post_hook(self._stepped):
            yield

    def _stepped(self, optimiser: Optimizer, *_: object) -> None:
        """Of several optimisers, as a GAN has, only the first to step counts."""
        if self._leading_optimiser() is None:
            self._leading_optimiser = weakref.ref(optimiser)
        self.current += self._leading_optimiser() is optimiser

    def model_began(self, model: str) -> None:
        if not self._has_optimiser:
            self._runs[model] += 1
            self.current = max(self.current, self._runs[model])

    def backward_ended(self) -> None:
        if not self._has_optimiser:
            self._backward_passes += 1
            self.current = max(self.current, self._backward_passes + 1)
