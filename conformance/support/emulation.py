"""Sends the bindings' C calls to a library in another process, such as one under qemu.

Each call travels with its structs and with every array that they point into, whole, so that guard
bytes come back too. replay/replay.c makes the call, and describes the protocol.
"""

import struct
import subprocess
import sys
from collections import deque
from contextlib import contextmanager
from functools import cache, partial

import numpy as np
import pytest

import blockquant as bq
from blockquant import dispatch
from blockquant._arrays.numpy import NumpyBackend
from blockquant._native import repeats
from blockquant._native.library import ffi, lib
from support.paths import ROOT

NAME_BYTES, ALIGNMENT, ARGUMENTS = 64, 64, 9
TEXT = ffi.typeof("char *")
ADDRESS = ffi.typeof("uintptr_t")  # how the bindings declare pointers to data


def address_of(pointer):
    return int(ffi.cast(ADDRESS, pointer))


def memory_at(address, size):
    return ffi.buffer(ffi.cast(TEXT, address), size)


class Request:
    """The buffers that a call can reach, and the pointers between them."""

    def __init__(self, known, types, arguments):
        self._known = known
        self._words = ffi.new("int64_t[]", ARGUMENTS)
        self.buffers = [(address_of(self._words), 8 * ARGUMENTS)]
        self.pointers = []
        self.empty_texts = []  # (struct, field) that the call may point at a string
        for index, (kind, value) in enumerate(zip(types, arguments, strict=True)):
            self._words[index] = int(ffi.cast("int64_t", value))
            self._follow(kind, value, (0, 8 * index))

    def _follow(self, kind, value, slot, count=1):
        """`count` is how many items a pointer leads to."""
        if kind.kind == "array" and kind.item.kind == "struct":
            for position, item in enumerate(value):
                self._follow_fields(kind.item, item, slot[0], slot[1] + position * ffi.sizeof(item))
        if (kind.kind != "pointer" and kind is not ADDRESS) or not value:
            return
        address = address_of(value)
        if kind is ADDRESS:
            extent = self._array_around(address)
        elif kind is TEXT:
            extent = address, len(ffi.string(value)) + 1
        else:
            extent = address, len(ffi.buffer(value)) * count
        if extent not in self.buffers:
            self.buffers.append(extent)
        index = self.buffers.index(extent)
        self.pointers.append((*slot, index, address - extent[0]))
        if kind is not ADDRESS and kind.item.kind == "struct":
            self._follow_fields(kind.item, value, index, 0)

    def _follow_fields(self, kind, value, index, offset):
        for name, field in kind.fields:
            count = value.length if name == "program" else 1
            self._follow(field.type, getattr(value, name), (index, offset + field.offset), count)
            if field.type is TEXT and not getattr(value, name):
                self.empty_texts.append((value, name))

    def _array_around(self, address):
        for start, size, _ in reversed(self._known):
            if start <= address < start + max(size, 1):
                return start, size
        raise LookupError(f"{address:#x} is in no array that the bindings have looked at lately")

    def send(self, stream, name):
        stream.write(struct.pack(f"<{NAME_BYTES}sq", name.encode(), len(self.buffers)))
        for start, size in self.buffers:
            stream.write(struct.pack("<qq", size, start % ALIGNMENT))
            stream.write(memory_at(start, size))
        stream.write(np.array([len(self.pointers), *np.ravel(self.pointers)], "<i8").tobytes())
        stream.flush()

    def receive(self, stream):
        """Copies back what the call changed, and returns its result; None if it crashed."""
        result = stream.read(8)
        after = [bytearray(stream.read(size)) for _, size in self.buffers]
        if not result:
            return None
        for index, offset, *_ in self.pointers:
            after[index][offset : offset + 8] = memory_at(self.buffers[index][0] + offset, 8)[:]
        for (start, size), contents in zip(self.buffers, after, strict=True):
            if memory_at(start, size)[:] != contents:
                memory_at(start, size)[:] = contents
        return int.from_bytes(result, "little", signed=True)


class RemoteLibrary:
    """Stands in for `lib`."""

    def __init__(self, process):
        self._process = process
        self._known = deque(maxlen=200)
        self._text = cache(lambda text: ffi.new("char[]", text))

    def __getattr__(self, name):
        local = getattr(lib, name)
        return partial(self._call, name, ffi.typeof(local)) if callable(local) else local

    def note(self, owner):
        """Remembers the extent of an array that a call may soon point into, and returns it."""
        if isinstance(owner, np.ndarray):
            whole = owner
            while isinstance(whole.base, np.ndarray):
                whole = whole.base
            self._known.append((whole.ctypes.data, whole.nbytes, whole))
        else:
            self._known.append((address_of(owner), len(ffi.buffer(owner)), owner))
        return owner

    def _call(self, name, signature, *arguments):
        request = Request(self._known, signature.args, arguments)
        result = self._exchange(name, request)
        for owner, field in request.empty_texts:
            setattr(owner, field, self._fetch_text(address_of(getattr(owner, field))))
        if signature.result is TEXT:
            return self._fetch_text(result)
        return int(ffi.cast(signature.result, result))

    def _exchange(self, name, request):
        request.send(self._process.stdin, name)
        result = request.receive(self._process.stdout)
        assert result is not None, f"{name} ended its process with status {self._process.wait()}"
        return result

    def _fetch_text(self, remote_address):
        if not remote_address:
            return ffi.NULL
        copy = ffi.new("char[]", 1024)
        number = ffi.typeof("int64_t")
        known = [(address_of(copy), len(copy), copy)]
        arguments = address_of(copy), remote_address, len(copy) - 1
        self._exchange("strncpy", Request(known, (ADDRESS, number, number), arguments))
        return self._text(ffi.string(copy))


class NotingFfi:
    """Stands in for `ffi`, through which the bindings make structs and small arrays."""

    def __init__(self, note):
        self.new = lambda *arguments: note(ffi.new(*arguments))

    def __getattr__(self, name):
        return getattr(ffi, name)


@contextmanager
def calls_sent_to(command):
    """Within this, `blockquant` uses the library that the command's replay program has loaded."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, **pipes) as process, pytest.MonkeyPatch.context() as patch:
        remote = RemoteLibrary(process)
        repeats.forget()  # A replay would call the local library.
        patch.setattr(repeats, "_is_worth_recording", lambda signature: False)
        for method in ("address", "buffer_address"):
            patch.setattr(NumpyBackend, method, staticmethod(lambda a: remote.note(a).ctypes.data))
        for name, module in list(sys.modules.items()):
            if name.startswith("blockquant."):
                for attribute, stand_in in (("lib", remote), ("ffi", NotingFfi(remote.note))):
                    if hasattr(module, attribute):
                        patch.setattr(module, attribute, stand_in)
        yield remote


def build_replay(compiler, directory):
    source, program = ROOT / "conformance/support/replay/replay.c", directory / "replay"
    flags = ["-std=c11", "-O1", "-Wall", "-Wextra", "-Werror"]
    subprocess.run([compiler, *flags, source, "-o", program, "-ldl"], check=True)
    return program


@contextmanager
def emulated(command):
    """Listing the kernels takes a round trip for each, so it is done once."""
    with calls_sent_to(command), pytest.MonkeyPatch.context() as patch:
        kernels = bq.kernels()
        for module in (bq, dispatch):
            patch.setattr(module, "kernels", kernels.copy)
        yield
