"""Where a thread stands in its launch. On a CPU, a block is a task and has one thread."""

from collections.abc import Callable

from anygemm.lang.trace import current
from anygemm.lang.types import i32
from anygemm.lang.values import Index, Value, as_value, constant, emit, maximum, where


def block() -> Value:
    return emit("block", i32)


def thread() -> Value:
    """Counted within the block."""
    return emit("thread", i32) if current().target.is_gpu else constant(0, i32)


def lane() -> Value:
    return thread() % current().target.wave_size


def wave() -> Value:
    """Counted within the block."""
    return emit("wave", i32) if current().target.is_gpu else constant(0, i32)


def uniform(x: Value) -> Value:
    """A 32-bit value that all lanes of a wave agree on, so that the compiler knows it."""
    return emit("uniform", i32, x.view(i32)).view(x.type) if current().target.is_gpu else x


def barrier() -> None:
    """Waits for the whole block, and orders its accesses to shared memory."""
    if current().target.is_gpu:
        current().record("barrier", (), ())


def from_lane(x: Value, source: Index) -> Value:
    """Another lane's 32-bit value. `source` wraps around. All lanes must take part."""
    if not current().target.is_gpu:
        return x
    return emit("from_lane", i32, x.view(i32), as_value(source)).view(x.type)


def running_totals(x: Value, add: Callable[[Value, Value], Value]) -> Value:
    """Each lane gets the total up to and including its own."""
    for distance in (1 << level for level in range(current().target.wave_size.bit_length() - 1)):
        x = where(lane() >= distance, add(from_lane(x, maximum(lane() - distance, 0)), x), x)
    return x
