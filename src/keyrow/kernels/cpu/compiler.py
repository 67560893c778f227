"""How a CPU kernel is written, compiled, cached and launched.

A kernel is a function over a range, whose annotations are its C signature::

    @kernel
    def count_negative(start: int, stop: int, values: Int64s) -> int:
        return ...

A job is `(size, grain, *arguments)`: the range `[0, size)`, claimed by threads in pieces of
`grain`. One launch takes any number of jobs, and gives for each the sum of what its pieces
returned. Kernels neither allocate nor raise: scratch space comes in as an argument, and bad input
is reported through the result. A parameter named `thread` gets the number of the running thread,
whatever the job says, to pick scratch space by.
"""

import ctypes
import hashlib
import inspect
import re
import struct
import warnings
from collections.abc import Callable, Sequence
from functools import cache
from itertools import starmap
from pathlib import Path
from types import FunctionType
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core.compiler_lock import global_compiler_lock
from numba.extending import intrinsic

from keyrow import forking, signals, torch_private
from keyrow.buffers import address_of
from keyrow.kernels.cpu import threads
from keyrow.kernels.cpu.pointers import Int64s, advance, fetch_add

Job = tuple[Any, ...]

# A launch in memory is these words, and then its jobs.
_JOB_COUNT, _THREAD_COUNT, _NEXT_THREAD, _NEXT_PIECE, _JOBS = range(5)
# A job is these words and then its arguments, a word each.
_RESULT, _SIZE, _GRAIN, _ARGUMENTS = range(4)
_pack_launch = struct.Struct("qq16x").pack
_OPTIONS = {"error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
_SCALARS = {int: types.int64, bool: types.int64, float: types.float64}

# A forked child would find these taken for ever, if another thread held them. LLVM's is held
# outside compilations too, by whichever thread happens to collect their garbage.
forking.guard(forking.Stage.NUMBA, lambda: global_compiler_lock)
forking.guard(forking.Stage.LLVM, torch_private.llvm_lock)


def inline(function: Callable[..., Any]) -> Any:
    """A helper that kernels call, compiled for each set of argument types and inlined."""
    return numba.njit(function, forceinline=True, **_OPTIONS)


class Kernel:
    """A function over a range, compiled on its first launch. See the module's docstring."""

    def __init__(self, body: Callable[..., int | None], variant: str = "", brief: int = -1) -> None:
        self._body, self._brief = body, brief
        self._name = f"{body.__name__}_{variant}" if variant else body.__name__
        parameters = list(inspect.signature(body, eval_str=True).parameters.values())[2:]
        self._types = [_SCALARS.get(p.annotation, p.annotation) for p in parameters]
        self._names = [parameter.name for parameter in parameters]
        codes = "".join("d" if kind == types.float64 else "q" for kind in self._types)
        self._pack = struct.Struct(f"8xqq{codes}").pack
        self._words = _ARGUMENTS + len(codes)
        self._entry: Any = None

    def launch(self, jobs: Sequence[Job], *, most_threads: int = 0) -> list[int]:
        """Run jobs whose pointers are addresses, 0 for none. The caller keeps the memory alive."""
        if not jobs:
            return []
        if self._entry is None:
            # Numba swallows a KeyboardInterrupt in LLVM's callbacks, and then fails.
            with signals.deferred(), global_compiler_lock:
                self._entry = self._entry or self._load()
        several_pieces = len(jobs) > 1 or jobs[0][0] > jobs[0][1]
        team = threads.available() if several_pieces and most_threads != 1 else 1
        head = _pack_launch(len(jobs), most_threads or team)
        work = bytearray(head + b"".join(starmap(self._pack, jobs)))
        address = ctypes.addressof(ctypes.c_char.from_buffer(work))
        if team > 1:
            threads.fan_out(self._entry, address, team)
        elif len(jobs) == 1 and jobs[0][0] <= self._brief:
            self._entry_with_gil(address)
        else:
            self._entry(address)
        return memoryview(work).cast("q")[_JOBS + _RESULT :: self._words].tolist()

    def __call__(self, size: int, *arguments: Any, grain: int | None = None) -> int:
        """Run one job on arrays, tensors, addresses or None; in one piece unless given `grain`."""
        words = [
            _address(argument, kind) if isinstance(kind, types.CPointer) else argument
            for argument, kind in zip(arguments, self._types, strict=True)
        ]
        return self.launch([(size, max(grain or size, 1), *words)])[0]

    def _load(self) -> Callable[[int], None]:
        # Numba keys its cache by a function's name, code and closure, and sees no change in the
        # helpers that it calls. So the body goes in as a global, and the sources into the name.
        name = f"{self._name}_{_digest(Path(inspect.getfile(self._body)))}"
        # Symbols are a name and a count within one process. Two variants that were cached by
        # different processes could share one, and then the first to be loaded would run for both.
        body: Any = self._body
        body.__qualname__ = name
        scope = {
            **globals(),
            "_body": numba.njit(body, **_OPTIONS),
            "_unpack": _unpacker(self._names, self._types),
            "_WORDS": self._words,
        }
        function = FunctionType(_work_through_jobs.__code__, scope, name)
        function.__qualname__ = name
        self._compiled = _compile(function)  # owns the machine code
        self._entry_with_gil = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(self._compiled.address)
        return threads.Entry(self._compiled.address)


def kernel(body: Callable[..., int | None], variant: str = "") -> Kernel:
    """Make a kernel. A factory that specialises one body names each result with `variant`."""
    return Kernel(body, variant)


def brief_kernel(body: Callable[..., int | None]) -> Kernel:
    """A kernel that takes nanoseconds an item, and keeps the GIL for a short range.

    Beside a busy thread, winning the GIL back takes far longer than such a launch.
    """
    return Kernel(body, brief=2048)


_body: Any
_unpack: Any
_WORDS: int


def _work_through_jobs(work: Int64s) -> None:
    """What every thread runs: claim the pieces of all jobs in turn, until none is left."""
    thread = fetch_add(work, _NEXT_THREAD, 1)
    if thread >= work[_THREAD_COUNT]:
        return
    piece, first_piece = fetch_add(work, _NEXT_PIECE, 1), 0
    for number in range(work[_JOB_COUNT]):
        job = advance(work, _JOBS + number * _WORDS)  # noqa: F821
        size, grain = job[_SIZE], job[_GRAIN]
        end_piece = first_piece + (size + grain - 1) // grain
        arguments = _unpack(job, thread)  # noqa: F821
        while piece < end_piece:
            start = (piece - first_piece) * grain
            _report(job, _body(start, min(start + grain, size), *arguments))  # noqa: F821
            piece = fetch_add(work, _NEXT_PIECE, 1)
        first_piece = end_piece


@inline
def _report(job: Int64s, result: int | None) -> None:
    if result is not None:
        fetch_add(job, _RESULT, result)


def _unpacker(names: list[str], kinds: list[Any]) -> Any:
    arguments = types.Tuple(kinds)

    @intrinsic
    def unpack(_: Any, job: Any, thread: Any) -> Any:
        def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
            values = []
            for position, kind in enumerate(kinds, _ARGUMENTS):
                word = builder.gep(args[0], [ir.IntType(64)(position)])
                typed = builder.bitcast(word, context.get_value_type(kind).as_pointer())
                is_thread = names[position - _ARGUMENTS] == "thread"
                values.append(args[1] if is_thread else builder.load(typed))
            return context.make_tuple(builder, arguments, values)

        return arguments(job, thread), emit

    return unpack


def _compile(function: Callable[..., None]) -> Any:
    """Numba caches beside the package or, if that is read-only, in the user's cache folder.

    Its key includes the CPU's model and features, so machines can share a cache.
    """
    signature = types.void(Int64s)
    try:
        return numba.cfunc(signature, cache=True, error_model="numpy")(function)
    except (RuntimeError, OSError) as error:
        if isinstance(error, RuntimeError) and "cannot cache" not in str(error):
            raise
    warnings.warn(
        "keyrow cannot write its kernel cache, so each process compiles anew. "
        "Set NUMBA_CACHE_DIR to a writable folder.",
        stacklevel=1,
    )
    return numba.cfunc(signature, error_model="numpy")(function)


@cache
def _digest(module: Path) -> str:
    """A fingerprint of a kernel's module and of every kernel module that it imports."""
    sources, pending = {}, [module]
    while pending:
        path = pending.pop()
        if path not in sources:
            sources[path] = path.read_bytes()
            imported = re.findall(rb"^from keyrow\.kernels\.cpu\.(\w+) ", sources[path], re.M)
            pending += [Path(__file__).with_name(f"{name.decode()}.py") for name in imported]
    return hashlib.sha256(b"".join(sources.values())).hexdigest()[:12]


def _address(argument: Any, pointer: Any) -> int:
    """The address of an argument's first element, after checking the size of its elements."""
    if isinstance(argument, np.ndarray):
        address, width = address_of(argument), argument.itemsize
    elif isinstance(argument, torch.Tensor) and argument.is_cpu:
        address, width = argument.data_ptr(), argument.element_size()
    else:
        return 0 if argument is None else argument.__index__()
    if pointer.dtype != types.uint8 and width * 8 != pointer.dtype.bitwidth:
        raise AssertionError(f"a kernel that takes {pointer} was handed {argument.dtype}")
    return int(address)
