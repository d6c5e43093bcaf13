"""The HIP driver, against a stand-in runtime that checks each call and simulates each launch."""

import ctypes
import io
import struct
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_uint, c_void_p

import numpy as np
import pytest

import anygemm as ag
from anygemm import dispatch
from anygemm.backends.amd import driver
from anygemm.backends.sim import driver as simulator
from anygemm.backends.sim.machine import simulate
from anygemm.backends.sim.memory import GlobalMemory
from anygemm.conformance import Case, check
from anygemm.lang import f64
from anygemm.runtime.compile import forget_plans

HANDLE, INVALID_VALUE, OUT_OF_MEMORY = POINTER(c_void_p), 1, 2
PROTOTYPES = {  # from hip_runtime_api.h, HIP 7.1
    "hipGetDeviceCount": [POINTER(c_int)],
    "hipGetDevice": [POINTER(c_int)],
    "hipSetDevice": [c_int],
    "hipGetDevicePropertiesR0600": [c_void_p, c_int],
    "hipMalloc": [HANDLE, c_size_t],
    "hipFree": [c_void_p],
    "hipMemcpyHtoDAsync": [c_void_p, c_void_p, c_size_t, c_void_p],
    "hipMemcpyDtoHAsync": [c_void_p, c_void_p, c_size_t, c_void_p],
    "hipStreamCreateWithFlags": [HANDLE, c_uint],
    "hipStreamDestroy": [c_void_p],
    "hipStreamSynchronize": [c_void_p],
    "hipStreamWaitEvent": [c_void_p, c_void_p, c_uint],
    "hipEventCreateWithFlags": [HANDLE, c_uint],
    "hipEventRecord": [c_void_p, c_void_p],
    "hipEventDestroy": [c_void_p],
    "hipThreadExchangeStreamCaptureMode": [POINTER(c_int)],
    "hipModuleLoadData": [HANDLE, c_void_p],
    "hipModuleUnload": [c_void_p],
    "hipStreamIsCapturing": [c_void_p, POINTER(c_int)],
    "hipModuleGetFunction": [HANDLE, c_void_p, c_char_p],
    "hipModuleLaunchKernel": [c_void_p, *[c_uint] * 7, c_void_p, HANDLE, HANDLE],
}
FAR = 0x7F00_0000_0000
"""Handles have high bits, so that one passed as a C int would be noticed."""


class Hip:
    """Two devices. Only the second may be used, and the caller's current one is the first."""

    def __init__(self, architecture):
        self.architecture, self.device, self.capture_mode = architecture, 0, 0
        self.memory, self.models = GlobalMemory(), dict(simulator.MODELS)
        self.kernels, self.modules, self.streams, self.log, self.errors = {}, {}, {None}, [], []

    def library(self):
        def exported(name):
            def checked(*arguments):
                try:
                    assert self.device == 1 or "Device" in name or "Thread" in name, name
                    return (
                        getattr(self, name, lambda *given: self.log.append((name, *given)))(
                            *arguments
                        )
                        or 0
                    )
                except Exception as error:
                    self.errors.append(error)
                    return INVALID_VALUE

            callback = ctypes.CFUNCTYPE(c_int, *PROTOTYPES[name])(checked)
            # As from a CDLL, which knows no prototypes: the caller must pass the right types.
            untyped = ctypes.CFUNCTYPE(c_int)(ctypes.cast(callback, c_void_p).value)
            untyped.argtypes, untyped.callback = None, callback
            return untyped

        library = type("Library", (), {name: exported(name) for name in PROTOTYPES})()
        library.hipGetErrorString = ctypes.CFUNCTYPE(c_char_p, c_int)(lambda status: None)
        return library

    def hipGetDeviceCount(self, count):
        count[0] = 2

    def hipGetDevice(self, device):
        device[0] = self.device

    def hipSetDevice(self, device):
        self.device = device

    def hipGetDevicePropertiesR0600(self, properties, device):
        filled = bytearray(b"\xee" * 1472)  # offsets as a C compiler gives them
        filled[:9], filled[388:392] = b"Stand-in\0", struct.pack("<i", 8)
        filled[1160 : 1161 + len(self.architecture)] = self.architecture.encode() + b"\0"
        ctypes.memmove(properties, bytes(filled), len(filled))

    def hipMalloc(self, pointer, size):
        if size > 1 << 32:
            return OUT_OF_MEMORY
        pointer[0] = self.memory.allocate(size)
        return 0

    def hipFree(self, pointer):
        self.memory.free(pointer)

    def hipMemcpyHtoDAsync(self, target, source, size, stream):
        assert stream in self.streams
        ctypes.memmove(self.memory.span(target, size).ctypes.data, source, size)

    def hipMemcpyDtoHAsync(self, target, source, size, stream):
        assert stream in self.streams
        ctypes.memmove(target, self.memory.span(source, size).ctypes.data, size)

    def hipStreamCreateWithFlags(self, stream, flags):
        assert flags == 1 and self.capture_mode == 2
        stream[0] = FAR + 1
        self.streams.add(stream[0])

    def hipStreamIsCapturing(self, stream, status):
        assert stream in self.streams
        status[0] = 0

    def hipStreamDestroy(self, stream):
        self.streams.remove(stream)

    def hipStreamSynchronize(self, stream):
        assert stream in self.streams

    def hipEventCreateWithFlags(self, event, flags):
        assert flags == 2
        event[0] = FAR + 2

    def hipThreadExchangeStreamCaptureMode(self, mode):
        mode[0], self.capture_mode = self.capture_mode, mode[0]

    def hipModuleLoadData(self, module, address):
        elffile, msgpack = (
            pytest.importorskip("elftools.elf.elffile"),
            pytest.importorskip("msgpack"),
        )
        table, _, _, _, _, entry, count = struct.unpack(
            "<QIHHHHH", ctypes.string_at(address + 40, 22)
        )
        image = ctypes.string_at(address, table + entry * count)
        (note,) = next(elffile.ELFFile(io.BytesIO(image)).iter_segments("PT_NOTE")).iter_notes()
        metadata = msgpack.unpackb(note["n_descdata"])
        assert metadata["amdhsa.target"].endswith(self.architecture.partition(":")[0])
        module[0] = FAR + 16 * (1 + len(self.modules))
        self.modules[module[0]] = self.kernels[image], metadata["amdhsa.kernels"][0]

    def hipModuleGetFunction(self, function, module, name):
        assert self.modules[module][1][".name"] == name.decode()
        function[0] = module + 8

    def hipModuleLaunchKernel(self, function, *rest):
        *sizes, lds, stream, parameters, extra = rest
        kernel, described = self.modules[function - 8]
        assert sizes[1:] == [1, 1, described[".max_flat_workgroup_size"], 1, 1] and sizes[0] > 0
        assert lds == 0 and not extra and stream in self.streams
        values = {}
        for i, (argument, entry) in enumerate(
            zip(kernel.arguments.values(), described[".args"], strict=True)
        ):
            code = "d" if argument.register.type == f64 else {4: "i", 8: "q"}[entry[".size"]]
            (values[argument.name],) = struct.unpack(
                code, ctypes.string_at(parameters[i], entry[".size"])
            )
        self.log.append((kernel.name, stream))
        simulate(kernel, sizes[0], values, self.memory, self.models)


@pytest.fixture
def hip(monkeypatch, request):
    pytest.importorskip("elftools"), pytest.importorskip("msgpack")

    def forget():
        for cached in (driver._runtime, dispatch.open_device, dispatch.context_for):
            cached.cache_clear()
        forget_plans()

    def remembered(kernel, link=driver.code_object):
        runtime.kernels[image := link(kernel)] = kernel
        return image

    runtime = Hip(getattr(request, "param", "gfx950:sramecc+:xnack-"))
    monkeypatch.setattr(driver, "_load_library", runtime.library)
    monkeypatch.setattr(driver, "code_object", remembered)
    forget()
    yield runtime
    forget()
    assert (runtime.errors, runtime.device, runtime.capture_mode) == ([], 0, 0)


@pytest.mark.parametrize("hip", ["gfx950:sramecc+:xnack-", "gfx1101"], indirect=True)
def test_products_run_and_each_instruction_is_probed_once(hip):
    for a in ("bfloat16", "mxfp6"):
        assert (
            check(
                Case(a, "mxfp4", ((3, 40, 256), (40, 20, 64)), c="float32", alpha=0.5), "hip:1", 0
            )
            == []
        )
    probes = [entry for entry in hip.log if entry[0] == "one_wave"]
    assert len(probes) == (2 if "950" in hip.architecture else 1)


def test_a_card_that_multiplies_wrongly_is_refused(hip):
    model = hip.models["matrix"]
    hip.models["matrix"] = lambda *given: model(*given) * np.float32(1.0001)
    x, out = np.ones((16, 16), np.float32), np.zeros((16, 16), np.float32)
    with pytest.raises(RuntimeError, match=r"v_mfma_f32_16x16x4_f32 .* wrong result on Stand-in"):
        ag.gemm(x, x, out=out, device="hip:1")
    assert not out.any()


def test_launches_and_events_use_the_callers_streams(hip, monkeypatch):
    x, (_, gpu, memory) = np.ones((2, 2), np.float32), dispatch.open_device("hip:1")
    hip.streams.add(FAR)
    monkeypatch.setattr(memory, "stream_finder", lambda device: lambda: FAR)
    assert (ag.gemm(x, x, device="hip:1") == 2).all() and hip.log[-1] == ("tiled", FAR)
    gpu.order(FAR, FAR + 4)
    event = FAR + 2
    assert hip.log[-3:] == [
        ("hipEventRecord", event, FAR),
        ("hipStreamWaitEvent", FAR + 4, event, 0),
        ("hipEventDestroy", event),
    ]


def test_errors(hip):
    with pytest.raises(MemoryError, match="hipMalloc"):
        dispatch.open_device("hip:1")[1].allocate(1 << 40)
    with pytest.raises(ValueError, match="there are 2 AMD GPUs"):
        dispatch.open_device("hip:2")
    hip.architecture = "gfx803"
    with pytest.raises(ValueError, match="no kernels for gfx803"):
        dispatch.open_device("hip:0")
