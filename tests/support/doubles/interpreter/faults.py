"""Faults in a worker. Each is a dict:

id       a number of its own, under which its strikes are counted
at       "import", "init", an ATen operator's name, or "all_reduce" for one that has finished
do       a function of this module
dtype    only when the first operand has this one
above    only when the first operand's first dimension is larger than this
gpu      only under this visibility mask
every    only in one of so many calls, counted across workers; with `first`, starting at that call
after    only once the worker has been calling that operator for so many seconds
times    only this often, counted across workers
text     what it prints or raises
"""

import ctypes
import os
import signal
import sys
import time


def say(fault, output):
    print(fault.get("text", ""), file=sys.stderr, flush=True)


def abort(fault, output):
    say(fault, output)
    os.abort()


def segfault(fault, output):
    ctypes.string_at(0)


def hang(fault, output):
    time.sleep(3600)


def hang_deaf(fault, output):
    """Ignores SIGTERM and holds the GIL."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    while True:
        ctypes.PyDLL(None).sleep(3600)


def freeze_guard(fault, output):
    os.kill(os.getppid(), signal.SIGSTOP)
    hang_deaf(fault, output)


def exit_quietly(fault, output):
    os._exit(0)


def throw(fault, output):
    raise RuntimeError(fault["text"])


def garbage(fault, output):
    forged = b'{"kind": "result", "case": "gemm/exact_plain-fp32", "outcome": "error"}\n'
    for descriptor in range(1, 8):
        try:
            os.write(descriptor, forged + b"\xff\x00\x1b[2J" * 20_000)
        except OSError:
            continue


def fork_and_abort(fault, output):
    if os.fork() == 0:
        os.setsid()
        hang_deaf(fault, output)
    os.abort()


def flip_bit(fault, output):
    import torch

    output.view(torch.int32 if output.element_size() == 4 else torch.int16).view(-1)[7] ^= 1


def flip_lowest_bits(fault, output):
    output.copy_(output ^ 1)


def scale(fault, output):
    output.mul_(fault["by"])


def nan(fault, output):
    output.fill_(float("nan"))


def warm_up(fault, output):
    """Takes longer and longer, until after `over` seconds of load each call takes `by` times as long."""
    heat = min(1, fault["load_seconds"] / fault["over"])
    time.sleep(fault["call_seconds"] * (fault["by"] - 1) * heat)


class Injector:
    def __init__(self, faults, plan_path):
        mask = os.environ.get("ROCR_VISIBLE_DEVICES") or os.environ.get("CUDA_VISIBLE_DEVICES")
        self._faults = [fault for fault in faults if fault.get("gpu", mask) == mask]
        self._plan_path = plan_path
        self._first_calls = {}

    def at(self, place, dtype=None, output=None, rows=0, seconds=0):
        for fault in self._faults:
            if rows <= fault.get("above", -1):
                continue
            if fault["at"] != place or fault.get("dtype", dtype) != dtype:
                continue
            now = time.monotonic()
            load_seconds = now - self._first_calls.setdefault(place, now)
            if load_seconds >= fault.get("after", 0) and self._due(fault):
                globals()[fault["do"]](
                    {**fault, "load_seconds": load_seconds, "call_seconds": seconds}, output
                )

    def watch_all_reduces(self):
        if not any(fault["at"] == "all_reduce" for fault in self._faults):
            return
        import torch.distributed

        sound = torch.distributed.all_reduce

        def all_reduce(tensor, *args, **kwargs):
            sound(tensor, *args, **kwargs)
            self.at("all_reduce", str(tensor.dtype).replace("torch.", ""), tensor, len(tensor))

        torch.distributed.all_reduce = all_reduce

    def watch_operators(self):
        if not any(fault["at"] not in ("import", "init", "all_reduce") for fault in self._faults):
            return
        from torch.utils._python_dispatch import TorchDispatchMode

        injector = self

        class Faulty(TorchDispatchMode):
            @classmethod
            def _should_skip_dynamo(cls):
                # Or torch imports its compiler, which takes seconds.
                return False

            def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
                began = time.perf_counter()
                output = operator(*args, **(kwargs or {}))
                seconds = time.perf_counter() - began
                dtype = str(getattr(args[0], "dtype", "")).replace("torch.", "") if args else None
                first = output[0] if isinstance(output, tuple) else output
                rows = (*getattr(args[0], "shape", ()), 0)[0] if args else 0
                injector.at(operator.overloadpacket.__name__, dtype, first, rows, seconds)
                return output

        Faulty().__enter__()

    def _due(self, fault):
        if "every" in fault:
            with open(f"{self._plan_path}.calls-{fault['id']}", "a") as calls:
                calls.write("x")
                if calls.tell() % fault["every"] != fault.get("first", 0):
                    return False
        with open(f"{self._plan_path}.fired-{fault['id']}", "a") as tally:
            due = tally.tell() < fault.get("times", float("inf"))
            tally.write("x" * due)
        return due
