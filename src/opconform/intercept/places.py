"""Where a call came from. Read from the Python stack, so that no module needs a hook."""

from __future__ import annotations

import itertools
import os
import sys
import threading
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn import Module
from torch.utils.weak import WeakIdKeyDictionary

_LIBRARIES = tuple(os.path.dirname(file) + os.sep for file in (torch.__file__, os.path.dirname(__file__)))
_MODULE_CALL = Module._call_impl.__code__
_PARALLEL = (nn.DataParallel, nn.parallel.DistributedDataParallel)


class LayerName(NamedTuple):
    #: As `named_modules` gives it. The model itself goes by its class, which also tells a second model's paths apart.
    path: str
    #: The outermost module that holds it.
    model: str
    #: The path after the model's class, such as `ResNet.layer1.0.conv1`.
    label: str


class Place(NamedTuple):
    layer: LayerName | None
    #: The innermost line outside torch, such as `train.py:12`.
    line: str


class _Model(NamedTuple):
    module: weakref.ref[Module]
    kind: str
    name: str
    #: Those that its layers have taken.
    paths: frozenset[str]


def callers(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def running_module(frame: FrameType) -> Module | None:
    """The module that this frame calls, if any."""
    # torch's own frames only: before Python 3.13, reading a frame's locals keeps its tensors alive.
    return frame.f_locals["self"] if frame.f_code is _MODULE_CALL else None


class Places:
    """Names layers. A layer keeps its name when it runs without its model, as it does in a checkpoint."""

    def __init__(self) -> None:
        self._parents = WeakIdKeyDictionary()
        self._names = WeakIdKeyDictionary()
        self._models: list[_Model] = []
        self._lock = threading.RLock()

    def noting_parents(self) -> AbstractContextManager[Any]:
        """After `model.forward(x)` the model is not on the stack, and only this tells whose layers are running."""

        def note(parent: Module, name: str, child: Module | None) -> None:
            if child is not None and not _is_wrapper(parent, name) and self._parent(child) is None:
                self._parents[child] = weakref.ref(parent)

        return nn.modules.module.register_module_module_registration_hook(note)

    def known(self, module: Module) -> LayerName | None:
        return self._names.get(module)

    def current(self) -> Place:
        running: list[Module] = []
        line = None
        for frame in callers(sys._getframe(1)):
            if (module := running_module(frame)) is not None and not _is_wrapper(module):
                running.append(module)
            if line is None and not frame.f_code.co_filename.startswith(_LIBRARIES):
                line = f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"
        with self._lock:
            return Place(self._layer(running) if running else None, line or "torch")

    def _layer(self, running: list[Module]) -> LayerName:
        """`running` is from the inside out. A module that is made on the spot counts as the layer that calls it."""
        if running[-1] not in self._names:
            self._name_layers(self._root(running[-1]))
        for outer in reversed(running):
            is_a_part = self._parent(outer) is not None
            if outer not in self._names and (is_a_part or next(outer.parameters(), None) is not None):
                self._name_layers(self._root(outer))
        return next(self._names[module] for module in running if module in self._names)

    def _parent(self, child: Module) -> Module | None:
        parent = self._parents.get(child, lambda: None)()
        return parent if parent is not None and any(child is each for each in parent._modules.values()) else None

    def _root(self, module: Module) -> Module:
        lineage = [module]
        while (parent := self._parent(lineage[-1])) is not None and not any(parent is each for each in lineage):
            lineage.append(parent)
        return lineage[-1]

    def _name_layers(self, root: Module) -> None:
        layers, kind = dict(root.named_modules()), _kind(root)
        inside = set(map(id, layers.values()))
        # A model of this class that has died hands on its name, or a loop that builds models would never run out.
        self._models = [
            each
            for each in self._models
            if id(each.module()) not in inside and (each.module() is not None or each.kind != kind)
        ]
        taken = frozenset().union(*(each.paths for each in self._models))
        name = next(each for n in itertools.count(1) if (each := kind + f"#{n}" * (n > 1)) not in taken)
        prefix = "" if taken.isdisjoint(layers) else f"{name}."
        paths = {path: prefix + path if path else name for path in layers}
        self._models.append(_Model(weakref.ref(root), kind, name, frozenset(paths.values())))
        for path, layer in layers.items():
            self._names[layer] = LayerName(paths[path], name, ".".join(filter(None, (kind, path))))


def _is_wrapper(module: Module, child: str = "") -> bool:
    """One that `torch.compile` or data parallelism puts around a model."""
    return child == "_orig_mod" or "_orig_mod" in module._modules or isinstance(module, _PARALLEL)


def _kind(module: Module) -> str:
    return str(module.original_name) if isinstance(module, torch.jit.ScriptModule) else type(module).__name__
