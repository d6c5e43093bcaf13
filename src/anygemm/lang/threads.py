"""Thread indices, barriers and shuffles. On a CPU, a block is a task and has one thread."""

from collections.abc import Callable

from anygemm.lang.trace import current
from anygemm.lang.types import i32
from anygemm.lang.values import Index, Value, as_value, constant, emit, maximum, where


def block() -> Value:
    return emit("block", i32)


def thread() -> Value:
    """The thread's index within its block."""
    return emit("thread", i32) if current().target.is_gpu else constant(0, i32)


def lane() -> Value:
    return thread() % current().target.wave_size


def wave() -> Value:
    """The index of the thread's wave (its warp, on NVIDIA) within the block."""
    return emit("wave", i32) if current().target.is_gpu else constant(0, i32)


def uniform(x: Value) -> Value:
    """Tells the compiler that all lanes of the wave hold the same 32-bit value."""
    return emit("uniform", i32, x.view(i32)).view(x.type) if current().target.is_gpu else x


def barrier() -> None:
    """Waits for the whole block, and orders its accesses to shared memory."""
    if current().target.is_gpu:
        current().record("barrier", (), ())


def from_lane(x: Value, source: Index) -> Value:
    """Reads another lane's 32-bit value (`shfl`). `source` wraps. All lanes must take part."""
    if not current().target.is_gpu:
        return x
    return emit("from_lane", i32, x.view(i32), as_value(source)).view(x.type)


def running_totals(x: Value, add: Callable[[Value, Value], Value]) -> Value:
    """Gives the inclusive prefix sum of `x` over the lanes of a wave."""
    for distance in (1 << level for level in range(current().target.wave_size.bit_length() - 1)):
        x = where(lane() >= distance, add(from_lane(x, maximum(lane() - distance, 0)), x), x)
    return x
