"""Messages between two processes, each with some tensors. Four pass for every case, so they are kept lean."""

from __future__ import annotations

import mmap
import os
import pickle
import socket
import struct
import tempfile
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from opconform.tensors.raw import memory_of

#: The lengths of a message's pickle and of the tensors' bytes that follow it.
_HEADER = struct.Struct("QQ")
_ALIGNMENT = 16
#: Most messages then fit at once, and their sender need not wait for the reader.
_SOCKET_BUFFER = 2**22
_DTYPES = sorted({each for each in vars(torch).values() if isinstance(each, torch.dtype)}, key=str)
_DTYPE_NUMBERS = {dtype: number for number, dtype in enumerate(_DTYPES)}

Tensors = dict[str, Tensor]


class Channel:
    """One end. A tensor arrives as a copy; one from `shared_buffer` as a mapping that is copied only where written."""

    def __init__(self, end: socket.socket) -> None:
        end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BUFFER)
        self._socket = end
        #: The files behind the shared buffers that the next message may hold, by address.
        self._files: dict[int, int] = {}

    def close(self) -> None:
        self._socket.close()

    def shared_buffer(self, length: int, dtype: torch.dtype) -> Tensor:
        if hasattr(os, "memfd_create"):
            file = os.memfd_create("opconform")
        else:
            with tempfile.TemporaryFile() as unnamed:
                file = os.dup(unnamed.fileno())
        os.ftruncate(file, length * dtype.itemsize)
        buffer = torch.frombuffer(mmap.mmap(file, 0), dtype=dtype)
        self._files[buffer.data_ptr()] = file
        return buffer

    def send(self, message: Any, tensors: Mapping[str, Tensor] | None = None) -> None:
        """The tensors are on the CPU."""
        places: list[tuple[Any, ...]] = []
        parts: list[Any] = []
        files, length, alive = [], 0, []
        for name, tensor in tensors.items() if tensors else ():
            if self._files and tensor.data_ptr() in self._files:
                files.append(self._files[tensor.data_ptr()])
                places.append((name, _DTYPE_NUMBERS[tensor.dtype], None))
                continue
            if not tensor.data_ptr() or not (tensor.is_contiguous() or len(memory_of(tensor)) <= 2 * tensor.nbytes):
                alive.append(tensor := tensor.clone(memory_format=torch.contiguous_format))  # lazy zeros, or wide gaps
            memory = memory_of(tensor)
            places.append((name, _DTYPE_NUMBERS[tensor.dtype], length, len(memory), (*tensor.shape,), tensor.stride()))
            parts += (memory, padding := bytes(-len(memory) % _ALIGNMENT))
            length += len(memory) + len(padding)
        text = pickle.dumps((message, places), pickle.HIGHEST_PROTOCOL)
        self._write([_HEADER.pack(len(text), length), *parts, text], _HEADER.size + length + len(text))
        for file in files:
            socket.send_fds(self._socket, [b"f"], [file])
        while self._files:
            os.close(self._files.popitem()[1])

    def _write(self, parts: list[Any], total: int) -> None:
        sent = self._socket.sendmsg(parts)
        for part in parts if sent < total else ():
            self._socket.sendall(memoryview(part)[sent:])
            sent = max(sent - len(part), 0)

    def receive(self) -> tuple[Any, Tensors]:
        """Raises `EOFError` or `OSError` if the other end has gone."""
        header = self._socket.recv(_HEADER.size, socket.MSG_WAITALL)
        if len(header) < _HEADER.size:
            raise EOFError
        text_length, length = _HEADER.unpack(header)
        missing = body = np.empty(length + text_length, np.uint8).data
        while missing:
            if not (count := self._socket.recv_into(missing, 0, socket.MSG_WAITALL)):
                raise EOFError
            missing = missing[count:]
        message, places = pickle.loads(body[length:])
        return message, {
            name: self._mapped(_DTYPES[dtype]) if start is None else _tensor_in(body, _DTYPES[dtype], start, *rest)
            for name, dtype, start, *rest in places
        }

    def _mapped(self, dtype: torch.dtype) -> Tensor:
        _, [descriptor], _, _ = socket.recv_fds(self._socket, 1, 1)
        with open(descriptor, "rb") as file:
            return torch.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY), dtype=dtype)


def _tensor_in(
    body: memoryview, dtype: torch.dtype, start: int, length: int, shape: tuple[int, ...], strides: tuple[int, ...]
) -> Tensor:
    if not length:
        return torch.empty(shape, dtype=dtype, device="cpu")
    flat = torch.frombuffer(body[start : start + length], dtype=dtype)
    return flat if strides == (1,) else flat.as_strided(shape, strides)
