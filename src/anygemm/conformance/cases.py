"""The products that the suite runs. Every format in `FORMATS` is included automatically."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from functools import partial
from itertools import cycle, product

from anygemm.formats import FORMATS, Format, NumberType, dtypes

Size = tuple[int, int, int]

BLAS_SIZES = (0, 1, 2, 3, 5, 9)
"""The sizes that the reference BLAS tester uses."""
AWKWARD: Size = (70, 139, 331)
"""A size that no tile divides: several tiles each way, and more K blocks than pipeline stages."""
ALIGNED: Size = (136, 264, 656)
"""A size like `AWKWARD`, but with rows that can start on 16-byte boundaries."""
FEW: Size = (5, 139, 2600)
EDGES: tuple[Size, ...] = (
    (1, 17, 33),
    (15, 16, 64),
    (16, 65, 31),
    (17, 127, 129),
    (33, 1, 257),
    (129, 33, 16),
)

JOINED = Format("e2m1", "ue4m3", 16, tensor_scale="row")
"""NVFP4 parts, concatenated."""
CUSTOM_FORMATS = (
    Format("e2m1", "ue5m3", 32),
    Format("e3m2", "ue4m3", 64),
    Format("e4m3fnuz", "e8m0", 128, tensor_scale=True),
    Format("e5m2fnuz", "float32", 16),
    Format("e2m3", "e8m0", (32, 32)),
    Format("int8", "ue4m3", 32),
    Format("e2m1", "e8m0", 24),
    Format("e4m3", "float32", (3, 7), tensor_scale=True),
    Format("e2m1", "float16", 64),
)
Q4_K = Format("uint4", "float16", 32, offset=True, superblock=256)
ACT_ORDER = Format("uint4", "float16", 128, zero_point="stored", permuted=True)
INTEGER_FORMATS = (
    Q4_K,
    ACT_ORDER,
    Format("uint2", "float16", 64, zero_point="stored"),
    Format("uint3", "bfloat16", 256, zero_point=4),
    Format("uint5", "float16", 32, offset=True),
    Format("uint6", "float16", 16, zero_point=32, superblock=256),
    Format("uint7", "float32", (3, 24), zero_point="stored", offset=True, permuted=True),
    Format("uint8", "float16", (1, None), zero_point="stored"),
)


@dataclass(frozen=True)
class Case:
    a: str | Format
    b: str | Format
    sizes: tuple[Size, ...]
    """The (M, N, K) of each product."""
    d: str = "float32"
    c: str | None = None
    layouts: str = "rcrr"
    """The layouts of A, B, C and D: by `r`ows, by `c`olumns, `s`trided both ways, `n`egative,
    `m`isaligned, `p`added to 16 bytes a row, or one row `b`roadcast. For a quantized operand, "c"
    means blocks down its columns."""
    alpha: complex = 1
    beta: complex = 1
    epilogue: str | None = None
    batches: tuple[tuple[int, ...], tuple[int, ...]] = ((), ())
    groups: tuple[int, ...] = ()
    scalars_on_device: bool = False
    scale_bytes: tuple[int, ...] = ()
    """Bytes to use as B's scales: first all in one tensor, then each in a tensor of its own."""
    is_quick: bool = False

    def __str__(self) -> str:
        hidden = ("a", "b", "sizes", "scale_bytes", "is_quick")
        shown = (f for f in fields(self) if f.name not in hidden)
        changed = (f.name for f in shown if getattr(self, f.name) != f.default)
        size = "x".join(map(str, self.sizes[0])) + "+" * (len(self.sizes) > 1)
        words = [f"{self.a}*{self.b}", size, *(f"{x}={getattr(self, x)}" for x in changed)]
        return " ".join(words + ["scale bytes"] * bool(self.scale_bytes))


def products() -> list[Case]:
    families = (
        _sizes,
        _types,
        _layouts,
        _formats,
        _integers,
        _narrow_pairs,
        _scales,
        _shapes,
        _epilogues,
        _gates,
    )
    return [case for family in families for case in family()]


def _sizes() -> Iterator[Case]:
    blas = tuple(product(BLAS_SIZES, repeat=3))
    for a, b in (("float32", "float32"), ("bfloat16", "mxfp4")):
        yield Case(a, b, blas, c="float32", alpha=0.5, beta=-2)  # type: ignore[arg-type]
    for a, b in (
        ("float32", "float32"),
        ("float16", "float16"),
        ("bfloat16", "mxfp6"),
        ("nvfp4", "mxfp8"),
    ):
        yield Case(a, b, EDGES)


def _types() -> Iterator[Case]:
    for name in ("float64", "float32", "float16", "bfloat16"):
        yield Case(name, name, (AWKWARD, ALIGNED), d=name, c=name, is_quick=True)
    for name, layouts in (("complex64", "rrrr"), ("complex128", "ccrc"), ("complex64", "crcs")):
        yield Case(
            name, name, (AWKWARD,), name, name, layouts, 1 - 2j, 2 + 1j, is_quick=layouts == "rrrr"
        )
    yield Case("float32", "complex64", (AWKWARD,), "complex64", "float32")
    yield Case("complex64", "float64", (AWKWARD,), "complex128", layouts="rrrr")
    yield Case(
        "int8", "int8", (AWKWARD, ALIGNED), "int32", "int32", alpha=3, beta=-1, is_quick=True
    )
    yield Case("int8", "int8", (ALIGNED,), "bfloat16", "float32", "crrc", alpha=0.25)
    yield Case("int8", "bfloat16", (ALIGNED,), "float16")
    fp8 = [dtype.name for dtype in dtypes.FP8]
    for i, name in enumerate(fp8):
        yield Case(
            name, fp8[i - 1], (ALIGNED,), fp8[i - 2], fp8[i - 3], alpha=0.125, is_quick=i == 0
        )
    yield Case("float16", "bfloat16", (AWKWARD,), "float64", "bfloat16")
    yield Case("float64", "float16", (AWKWARD,), "bfloat16", "float64")
    yield Case(fp8[0], "float16", (ALIGNED,), "float16")


def _layouts() -> Iterator[Case]:
    for layouts in ("rrrr", "crbc", "ccrr", "rccc", "ssss", "nnnn", "mmmm", "bbbr"):
        for name in ("float32", "bfloat16"):
            quick = layouts in (("nnnn",) if name == "float32" else ("crbc", "rrrr"))
            yield Case(name, name, (ALIGNED,), name, name, layouts, is_quick=quick)
    # These are large enough for a GPU to copy their strided operands to contiguous ones first.
    for name, layouts in (("float32", "ssrr"), ("bfloat16", "nsrc")):
        yield Case(name, name, ((264, 257, 300),), name, layouts=layouts, batches=((2,), ()))
    for b, layouts in (("bfloat16", "pppp"), ("mxfp4", "pcbp")):
        yield Case("bfloat16", b, (AWKWARD,), "bfloat16", None, layouts, is_quick=b == "mxfp4")
    for layouts in ("rcbr", "ccrc", "scss", "ncnn", "mcmm"):
        quick = layouts == "rcbr"
        yield Case(
            "bfloat16", "mxfp4", (FEW, ALIGNED), "bfloat16", "bfloat16", layouts, is_quick=quick
        )


def _formats() -> Iterator[Case]:
    formats = (*FORMATS.values(), *CUSTOM_FORMATS, JOINED, *INTEGER_FORMATS)
    others = cycle(("float32", "float16", "float64", "bfloat16", "float8_e4m3fn"))
    for i, format in enumerate(formats):
        is_main = (
            format.name in ("mxfp6", "nvfp4", "mxfp8", "fp8_block", "int4_zp") or format == Q4_K
        )
        yield Case("bfloat16", format, (FEW, ALIGNED), is_quick=is_main)
        yield Case("float16", format, ((13, *FEW[1:]), ALIGNED), "float16", is_quick=i == 0)
        yield Case(format, next(others), (AWKWARD,), layouts="rrrr", is_quick=i == 0)
        yield Case("bfloat16", format, (ALIGNED,), layouts="rrrr", is_quick=i == 1)
        yield Case(format, formats[i - 1], (FEW, AWKWARD), is_quick=i in (1, 3, 10))
        layouts = "crrr" if i % 3 == 2 else "rcrr"
        yield Case(format, format, (AWKWARD,), layouts=layouts, is_quick=i in (0, 6))


def _integers() -> Iterator[Case]:
    """Yields products that are long enough for a kernel to cross many blocks, or to split them."""
    for format in ("int4", "int4_zp", "fp8_block", Q4_K, ACT_ORDER):
        for a in ("bfloat16", "float16"):
            yield Case(a, format, ((260, 136, 1312), (24, 40, 2368)), a, a, "rcbr")
    for format in (Q4_K, ACT_ORDER):
        yield Case("bfloat16", format, ((40, 72, 288),), batches=((2, 1), (3,)))
        yield Case("bfloat16", format, ((50, 72, 288),), c="bfloat16", groups=(9, 0, 40))
        yield Case("bfloat16", format, ((40, 136, 72),), "bfloat16", "float32", "rrrr")
        yield Case(format, "bfloat16", ((136, 40, 72),), "bfloat16", "float32", "crrr")
        yield Case("fp8_row", format, ((40, 72, 288), (5, 72, 288)))
    yield Case("bfloat16", ACT_ORDER, (FEW,), layouts="scrr", is_quick=True)


def _narrow_pairs() -> Iterator[Case]:
    """Yields quantized pairs with a 16-bit D and enough rows for the FP8 tensor-core kernels."""
    pairs = [
        ("fp8_row", "mxfp4"),
        ("mxfp6", "mxfp6_e3m2"),
        ("fp8_group", "fp8_block"),
        ("mxfp4", "fp8_group"),
        ("fp8_row", "fp8_row"),
        ("fp8_block", "mxfp6"),
    ]
    for i, (a, b) in enumerate(pairs):
        yield Case(a, b, ((530, 520, 1100),), "bfloat16", "bfloat16" if i == 0 else None, "rcbr")
    yield Case("mxfp4", "mxfp4", ((512, 512, 64),), "float16", scale_bytes=(0, 116, 127, 131, 140))
    yield Case("mxfp4", "fp8", ((40, 72, 400),), "float16", "float32", batches=((2,), (2,)))


def _scales() -> Iterator[Case]:
    for format in (*FORMATS.values(), CUSTOM_FORMATS[0]):
        if isinstance(format.scale, NumberType):
            for a, rows in (
                ("bfloat16", 2),
                ("float16", 2),
                ("float16", 40),
                ("float32", 2),
                (format, 2),
            ):
                if a == "bfloat16" or format.element.bits == 4 or format.name == "mxfp8":
                    yield Case(a, format, ((rows, 16, 64),), scale_bytes=tuple(range(256)))
    extremes = (0, 1, 9, 140, 152, 254, 255)
    yield Case("bfloat16", "mxfp4", ((3, 16, 64),), scale_bytes=extremes, is_quick=True)


def _shapes() -> Iterator[Case]:
    small = (40, 72, 144)
    for a, b in (
        ("float32", "float32"),
        ("bfloat16", "bfloat16"),
        ("bfloat16", "nvfp4"),
        ("mxfp8", "mxfp4"),
    ):
        for batches in (((3,), (3,)), ((2, 1), (3,)), ((3,), ()), ((2, 1, 2), (2, 2, 1))):
            quick = b == "nvfp4" and batches[0] == (2, 1)
            sizes = small, (2, *small[1:])
            yield Case(a, b, sizes, "bfloat16", "float32", batches=batches, is_quick=quick)
        for groups in ((2, 0, 1, 5), (0, 150, 3, 0, 41)):
            quick = (b == "nvfp4") != (groups[0] == 0) and b in ("nvfp4", "mxfp4")
            yield Case(
                a, b, ((sum(groups) + 2, 72, 144),), c="bfloat16", groups=groups, is_quick=quick
            )
    yield Case("bfloat16", "mxfp4", ((50, 72, 144),), layouts="crrc", groups=(9, 41))
    yield Case("fp8_group", "fp8_block", ((50, 200, 272),), groups=(9, 41))
    yield Case("complex64", "complex64", ((53, 30, 40),), "complex64", "complex64", groups=(9, 41))
    yield Case("float32", "float32", ((3, 5, 70_000),))
    # These have so many groups that a pre-pass schedules their tiles.
    many = (0, 1, 0, 3, 0, 0) * 50
    yield Case("bfloat16", "mxfp4", ((203, 24, 64),), "bfloat16", "bfloat16", groups=many)
    yield Case("float32", "float32", ((200, 24, 20),), groups=many)
    tall = (300, 0, 77, 130, 1)
    yield Case("bfloat16", "mxfp4", ((520, 136, 200),), "bfloat16", "bfloat16", groups=tall)
    yield Case("float16", "int4", ((508, 136, 264),), groups=tall)


def _epilogues() -> Iterator[Case]:
    size = ((40, 72, 144),)
    for epilogue, (a, b) in product(
        ("relu", "gelu", "gelu_tanh", "silu"), (("bfloat16", "mxfp4"), ("float64",) * 2)
    ):
        quick = (epilogue, a) == ("gelu", "bfloat16")
        yield Case(
            a, b, (*size, (128, 72, 144)), a, a, "rcbr", 1 / 64, epilogue=epilogue, is_quick=quick
        )
    for (a, b), (alpha, beta) in product(
        (("float32", "float32"), ("bfloat16", "nvfp4")), ((0, 2), (2, 0), (0, 0), (-0.5, 3))
    ):
        for on_device in (False, True):
            quick = on_device and b == "nvfp4" and alpha + beta == 2
            case = Case(a, b, (*size, (3, 72, 144)), c=a, alpha=alpha, beta=beta)
            yield replace(case, scalars_on_device=on_device, is_quick=quick)


def _gates() -> Iterator[Case]:
    """N counts the gate's columns and up's. With 2 * 70, up does not start on a panel."""
    sizes = (5, 2 * 144, 1100), (136, 2 * 144, 328), (20, 2 * 70, 200)
    gates = cycle(("swiglu", "geglu", "geglu_tanh"))
    for a, b in (
        ("bfloat16", "mxfp4"),
        ("float16", "nvfp4"),
        ("bfloat16", JOINED),
        ("bfloat16", "int4_zp"),
        ("float16", Q4_K),
        ("bfloat16", ACT_ORDER),
        ("bfloat16", "fp8_block"),
        ("bfloat16", "bfloat16"),
        ("float32", "mxfp6"),
        ("float64", "float64"),
    ):
        yield Case(a, b, sizes, a, a, "rcbr", 1 / 64, epilogue=next(gates), is_quick=b == "mxfp4")
    gated = partial(Case, d="bfloat16", c="float32", alpha=1 / 16, epilogue="swiglu")
    yield gated("fp8_row", "mxfp4", sizes[:2])
    yield gated("mxfp4", "mxfp4", sizes[1:])
    # Up's scales start within a panel of their plane, and go on into the next.
    yield gated("bfloat16", "fp8_block", ((5, 2 * 1152, 264), (70, 2 * 1152, 264)))
    yield gated("float32", Format("e2m3", "e8m0", (32, 32)), ((5, 2 * 288, 72), (70, 2 * 288, 72)))
    yield gated("int8", "int8", sizes[1:], alpha=2.0**-14)
    yield gated("bfloat16", "mxfp4", sizes[1:], layouts="rrrr")
    yield gated("bfloat16", "bfloat16", sizes[1:], layouts="crsc")
    yield gated("bfloat16", "nvfp4", ((40, 96, 144),), batches=((2, 1), (3,)))
    yield gated("bfloat16", "mxfp4", ((3, 32, 64),), scale_bytes=(0, 120, 127, 160, 255))
    for b, groups in product(("mxfp4", "bfloat16"), ((2, 0, 1, 5), (0, 150, 3, 0, 41))):
        size = sum(groups) + 2, 2 * 80, 144
        yield gated("bfloat16", b, (size,), groups=groups, is_quick=b == "mxfp4" and not groups[0])
