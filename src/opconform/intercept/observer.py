"""What a `ProgramWatcher` works for. The program never sees an observer's torch calls, or its errors."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from opconform.cases.model import Arguments
from opconform.intercept.places import Place


class ObservedCall:
    """Is told what became of one call. It must copy whatever it needs of a tensor at once."""

    #: Whether to call `backward` for the next backward pass, and `gradients` after it.
    wants_backward, wants_gradients = True, False

    def raised(self, error: str) -> None:
        """The call ended with an exception."""

    def returned(self, results: Mapping[str, Tensor]) -> None:
        """The call gave these results, by their names."""

    def backward(self, gradient: Tensor, wrt: tuple[str, ...]) -> None:
        """A backward pass brought `gradient`, and computes the gradients of the tensors that `wrt` names."""

    def gradients(self, found: Mapping[str, Tensor | None]) -> None:
        """What that pass computed for this call alone. None stands for zeros."""


class Observer(ABC):
    #: Whether `torch.compile` runs its functions as they are written, so that their calls can be seen.
    undoes_compiling = True

    def admits(self, func: Any, args: Sequence[Any]) -> bool:
        """Whether a call of any torch function is worth a look. It is asked of every one, so it must be quick."""
        return True

    def backward_ended(self) -> None:  # noqa: B027  # most observers have no use for it
        """The program has finished a backward pass."""

    @abstractmethod
    def forward(self, op: str, args: Arguments, place: Place, wrt: tuple[str, ...]) -> ObservedCall | None:
        """The program calls `op`. The tensors that `wrt` names require gradients."""
