"""Fake device memory and streams. Operations run only on synchronization, so a missing wait gives a wrong result."""

import ctypes
import threading
import weakref

import numpy as np

from . import require_valid_use

ALIGNMENT = 256
lock = threading.RLock()
_regions = {}
_pending = []


def allocate_memory(size):
    """Allocate `size` bytes initialized to NaN. They count as GPU memory until the array is garbage-collected."""
    raw = np.full(size + 2 * ALIGNMENT, 0xFF, np.uint8)
    array = raw[-raw.ctypes.data % ALIGNMENT :][:size]
    _regions[array.ctypes.data] = size, weakref.ref(raw)
    weakref.finalize(raw, _regions.pop, array.ctypes.data, None)
    return array


def find_allocation(address, size):
    """Return the live allocation that contains `size` bytes at `address`."""
    for start, (length, raw) in list(_regions.items()):
        if start <= address and address + size <= start + length and (allocation := raw()) is not None:
            return allocation
    return require_valid_use(False, f"{size} bytes at {address:#x} do not lie in live GPU memory")


def get_array_view(address, shape, dtype):
    """Return an array backed by the GPU or host memory at `address`."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return np.frombuffer((ctypes.c_char * size).from_address(address), dtype).reshape(shape)


class Operation:
    def __init__(self, action, reads=(), writes=(), dependencies=()):
        self.action, self.reads, self.writes = action, reads, writes
        self.dependencies = [operation for operation in dependencies if operation]
        self.allocations = [find_allocation(*span) for span in (*reads, *writes) if span[1]]

    def finish(self):
        with lock:
            for operation in sorted(self._find_ancestors(), key=_pending.index):
                _pending.remove(operation)
                operation.action()
                operation.action, operation.dependencies, operation.allocations = None, [], []

    def has_conflict(self, other):
        return has_overlap(self.writes, (*other.reads, *other.writes)) or has_overlap(self.reads, other.writes)

    def _find_ancestors(self):
        visited, stack = set(), [self]
        while stack:
            if (operation := stack.pop()).action and operation not in visited:
                visited.add(operation)
                stack += operation.dependencies
        return visited


class Stream:
    def __init__(self):
        self.last_operation, self.recording, self.is_invalidated, self.capturing_thread = None, None, False, None

    def enqueue(self, action, reads=(), writes=(), after=None):
        with lock:
            if self.recording is not None:
                self.recording.append((action, reads, writes))
                return
            self.last_operation = operation = Operation(action, reads, writes, [self.last_operation, after])
            unordered = set(_pending) - operation._find_ancestors()
            require_valid_use(
                not any(map(operation.has_conflict, unordered)), "two streams use the same memory without waiting"
            )
            _pending.append(operation)

    def finish(self):
        require_valid_use(self.recording is None, "a stream was waited for during its capture")
        if self.last_operation:
            self.last_operation.finish()


streams = {0: Stream()}


def create_stream():
    with lock:
        streams[handle := max(streams) + 1] = Stream()
        return handle


def get_stream(handle):
    require_valid_use(streams.get(handle or 0), "the stream does not exist")
    return streams[handle or 0]


def require_no_capture(description):
    capturing = any(item and item.capturing_thread == threading.get_ident() for item in list(streams.values()))
    require_valid_use(not capturing, f"{description} during a capture")


def is_busy(address, size):
    return any(has_overlap([(address, size)], (*operation.reads, *operation.writes)) for operation in _pending)


def start_capture(handle):
    require_valid_use(handle, "the default stream cannot be captured")
    target = get_stream(handle)
    target.recording, target.is_invalidated, target.capturing_thread = [], False, threading.get_ident()


def finish_capture(handle):
    """Return the captured operations, or None if the capture was invalidated."""
    target = get_stream(handle)
    require_valid_use(target.recording is not None, "the stream is not being captured")
    recording, target.recording, target.capturing_thread = target.recording, None, None
    return None if target.is_invalidated else recording


def replay_recording(recording, handle):
    for step in recording:
        get_stream(handle).enqueue(*step)


def has_overlap(spans, others):
    return any(a < b + m and b < a + n for a, n in spans for b, m in others if n and m)


_thread_state = threading.local()


def get_context_stack():
    return vars(_thread_state).setdefault("contexts", [])
