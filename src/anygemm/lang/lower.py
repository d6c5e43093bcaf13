"""Lowers a traced kernel to LLVM IR, one operation at a time. LLVM does the optimising."""

from __future__ import annotations

import math
import re
import struct
from collections.abc import Sequence

import numpy as np

from anygemm.lang.instructions import Assembly, Instruction, Intrinsic
from anygemm.lang.trace import Argument, Kernel, Op, Register
from anygemm.lang.types import Type, f32, f64, u16, u32, u64
from anygemm.lang.versions import PTX_BARRIER, ptx_annotations

# Each operator has one LLVM instruction for floats, one for signed integers and one for the rest.
_BINARY = {
    "add": ("fadd", "add nsw", "add"),
    "sub": ("fsub", "sub nsw", "sub"),
    "mul": ("fmul", "mul nsw", "mul"),
    "div": ("fdiv", "", ""),
    "floordiv": ("", "udiv", "udiv"),
    "mod": ("", "urem", "urem"),
    "and": ("", "and", "and"),
    "or": ("", "or", "or"),
    "xor": ("", "xor", "xor"),
    "shl": ("", "shl", "shl"),
    "shr": ("", "ashr", "lshr"),
    "eq": ("fcmp oeq", "icmp eq", "icmp eq"),
    "ne": ("fcmp une", "icmp ne", "icmp ne"),
    "lt": ("fcmp olt", "icmp slt", "icmp ult"),
    "le": ("fcmp ole", "icmp sle", "icmp ule"),
    "gt": ("fcmp ogt", "icmp sgt", "icmp ugt"),
    "ge": ("fcmp oge", "icmp sge", "icmp uge"),
}
_MATH = {"fma": "fmuladd", "abs": "fabs", "sqrt": "sqrt"}
_PTX_CONSTRAINTS = {u16: "h", u32: "r", u64: "l", f32: "f", f64: "d"}


def lower(kernel: Kernel) -> str:
    return _Lowering(kernel).module()


class _Lowering:
    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.gpu = kernel.target.is_gpu
        self.nvidia = kernel.target.triple.startswith("nvptx")
        self.amd = kernel.target.triple.startswith("amdgcn")
        self.names: dict[int, str] = {}
        self.entry: list[str] = []
        self.lines: list[str] = []
        self.declarations: dict[str, None] = {}
        self.counter = 0
        self.wave: str | None = None

    def module(self) -> str:
        kernel = self.kernel
        parameters = self.gpu_parameters() if self.gpu else self.cpu_parameters()
        self.block(kernel.body)
        convention, attributes, footer = self.conventions()
        return "\n".join(
            [
                f'define {convention} void @"{kernel.name}"({parameters}) #0 {{',
                *self.entry,
                *self.lines,
                "ret void\n}",
                *self.declarations,
                f"attributes #0 = {{ nounwind {attributes} }}",
                footer,
            ]
        )

    def conventions(self) -> tuple[str, str, str]:
        """Gives the kernel's calling convention, its function attributes and its globals."""
        kernel = self.kernel
        if self.nvidia:
            records = [i for i, x in enumerate(kernel.arguments.values(), 1) if x.record_bytes]
            return (
                "ptx_kernel",
                f'convergent "nvvm.maxntid"="{kernel.threads}" '
                f'"nvvm.minctasm"="{kernel.blocks_per_sm}"',
                "@shared = external addrspace(3) global [0 x i8], align 1024\n"
                + ptx_annotations(kernel.name, kernel.threads, kernel.blocks_per_sm, records),
            )
        if self.amd:
            return (
                "protected amdgpu_kernel",
                f'convergent "amdgpu-flat-work-group-size"="{kernel.threads},{kernel.threads}" '
                '"uniform-work-group-size"="true"',
                f"@shared = internal addrspace(3) global [{kernel.shared_bytes} x i8] poison, "
                "align 16\n!llvm.module.flags = !{!0}\n"
                '!0 = !{i32 1, !"amdhsa_code_object_version", i32 500}\n'
                "!10 = distinct !{!10}\n!11 = distinct !{!11, !10}\n!12 = !{!11}\n"
                "!13 = distinct !{!13, !10}\n!14 = !{!13}",
            )
        # Without these attributes, LLVM splits 512-bit vectors on some chips.
        return "", '"min-legal-vector-width"="512" "prefer-vector-width"="512"', ""

    def cpu_parameters(self) -> str:
        """Unpacks the arguments. Every CPU kernel takes (argument buffer, task, scratch)."""
        for argument, offset in self.kernel.argument_offsets():
            found = self.compute(f"getelementptr i8, ptr %arguments, i32 {offset}")
            if not argument.record_bytes:
                type = self.type(argument.register.type)
                found = self.compute(f"load {type}, ptr {found}, align 1")
            self.names[argument.register.number] = found
        return "ptr %arguments, i32 %block, ptr noalias %shared"

    def gpu_parameters(self) -> str:
        return ", ".join(map(self.parameter, self.kernel.arguments.values()))

    def parameter(self, argument: Argument) -> str:
        register = argument.register
        self.names[register.number] = name = f"%a{register.number}"
        if not argument.record_bytes:
            return self.typed(register)
        self.entry.append(f"{name} = addrspacecast ptr {name}.record to ptr addrspace(1)")
        size = argument.record_bytes
        return f'ptr byval([{size} x i8]) align 64 "nvvm.grid_constant" {name}.record'

    # Text

    def type(self, type: Type) -> str:
        if type.is_address:
            return f"ptr addrspace({1 if type.kind == 'global' else 3})" if self.gpu else "ptr"
        floats = {16: "half", 32: "float", 64: "double"}
        name = {"float": floats.get(type.bits), "bfloat": "bfloat"}.get(type.kind)
        name = name or f"i{type.bits}"
        return name if type.length == 1 else f"<{type.length} x {name}>"

    def name(self, register: Register) -> str:
        return self.names[register.number]

    def typed(self, *registers: Register) -> str:
        return ", ".join(f"{self.type(r.type)} {self.name(r)}" for r in registers)

    def fresh(self) -> str:
        self.counter += 1
        return f"v{self.counter}"

    def compute(self, expression: str) -> str:
        name = f"%{self.fresh()}"
        self.lines.append(f"{name} = {expression}")
        return name

    def call(self, function: str, result: str, arguments: Sequence[tuple[str, str]]) -> str:
        """Spells a call. LLVM completes an overloaded intrinsic's name from its signature."""
        return f"call {result} @{function}({', '.join(f'{t} {v}' for t, v in arguments)})"

    def pairs(self, registers: Sequence[Register]) -> list[tuple[str, str]]:
        return [(self.type(r.type), self.name(r)) for r in registers]

    def block(self, body: list[Op]) -> None:
        for op in body:
            if op.name in _BINARY:
                result = self.binary(op)
            elif op.name in _MATH:
                type = self.type(op.results[0].type)
                result = self.compute(
                    self.call(f"llvm.{_MATH[op.name]}", type, self.pairs(op.operands))
                )
            else:
                result = getattr(self, f"op_{op.name}")(op)
            if result is not None:
                self.names[op.results[0].number] = result

    # Values

    def binary(self, op: Op) -> str:
        a, b = op.operands
        column = 0 if a.type.is_float else 1 if a.type.kind == "int" else 2
        return self.compute(f"{_BINARY[op.name][column]} {self.typed(a)}, {self.name(b)}")

    def op_constant(self, op: Op) -> str:
        element = op.results[0].type.element
        literals = {repr(number): _literal(number, element) for number in op.detail}
        if len(op.detail) == 1:
            return literals[repr(op.detail[0])]
        type = self.type(element)
        return f"<{', '.join(f'{type} {literals[repr(number)]}' for number in op.detail)}>"

    def op_neg(self, op: Op) -> str:
        return self.compute(f"fneg {self.typed(*op.operands)}")

    def op_where(self, op: Op) -> str:
        return self.compute(f"select {self.typed(*op.operands)}")

    def op_convert(self, op: Op) -> str:
        (source,), old, new = op.operands, op.operands[0].type, op.results[0].type
        if old.is_float and new.is_float:
            cast = "fpext" if new.bits > old.bits else "fptrunc"
        elif old.is_float:
            cast = "fptosi" if new.kind == "int" else "fptoui"
        elif new.is_float:
            cast = "sitofp" if old.kind == "int" else "uitofp"
        elif new.bits <= old.bits:
            cast = "trunc" if new.bits < old.bits else "bitcast"
        else:
            cast = "sext" if old.kind == "int" else "zext"
        return self.compute(f"{cast} {self.typed(source)} to {self.type(new)}")

    def op_view(self, op: Op) -> str:
        (source,), new = op.operands, op.results[0].type
        cast = "ptrtoint" if source.type.is_address else "inttoptr" if new.is_address else "bitcast"
        return self.compute(f"{cast} {self.typed(source)} to {self.type(new)}")

    def op_repeat(self, op: Op) -> str:
        type = op.results[0].type
        text = self.type(type)
        first = self.compute(f"insertelement {text} poison, {self.typed(*op.operands)}, i32 0")
        return self.compute(
            f"shufflevector {text} {first}, {text} poison, <{type.length} x i32> zeroinitializer"
        )

    def op_shuffle(self, op: Op) -> str:
        if len(op.detail) == 1:
            which, position = divmod(op.detail[0], op.operands[0].type.length)
            return self.compute(f"extractelement {self.typed(op.operands[which])}, i32 {position}")
        picks = ", ".join(f"i32 {pick}" for pick in op.detail)
        return self.compute(
            f"shufflevector {self.typed(*op.operands)}, <{len(op.detail)} x i32> <{picks}>"
        )

    def op_vector(self, op: Op) -> str:
        return self.join(op.results[0].type, [self.name(r) for r in op.operands])

    def join(self, type: Type, elements: Sequence[str]) -> str:
        if type.length == 1:
            return elements[0]
        whole, text, element = "poison", self.type(type), self.type(type.element)
        for i, name in enumerate(elements):
            whole = self.compute(f"insertelement {text} {whole}, {element} {name}, i32 {i}")
        return whole

    def op_pin(self, op: Op) -> str:
        registers = "w" if "neon" in self.kernel.target.features else "v"
        call = f'call {self.type(op.results[0].type)} asm sideeffect "", "={registers},0"'
        return self.compute(f"{call}({self.typed(*op.operands)}) memory(inaccessiblemem: write)")

    # Control

    def op_variable(self, op: Op) -> str:
        name = f"%{self.fresh()}"
        space = ", addrspace(5)" if self.amd else ""
        self.entry.append(f"{name} = alloca {self.type(op.results[0].type)}{space}")
        return f"ptr{space.lstrip(',')} {name}"

    def op_read(self, op: Op) -> str:
        (cell,) = op.operands
        return self.compute(f"load {self.type(cell.type)}, {self.name(cell)}")

    def op_write(self, op: Op) -> None:
        cell, value = op.operands
        self.lines.append(f"store {self.typed(value)}, {self.name(cell)}")

    def op_loop(self, op: Op) -> None:
        start, stop, step = op.operands
        type = self.type(start.type)
        before, test, body, latch, done = (self.fresh() for _ in range(5))
        self.lines.append(f"br label %{before}\n{before}:\nbr label %{test}\n{test}:")
        counter = self.compute(
            f"phi {type} [{self.name(start)}, %{before}], [%{latch}.i, %{latch}]"
        )
        self.names[op.results[0].number] = counter
        more = self.compute(f"icmp slt {type} {counter}, {self.name(stop)}")
        self.lines.append(f"br i1 {more}, label %{body}, label %{done}\n{body}:")
        self.block(op.bodies[0])
        self.lines.append(f"br label %{latch}\n{latch}:")
        self.lines.append(f"%{latch}.i = add nsw {type} {counter}, {self.name(step)}")
        node = 100 + self.counter
        self.counter += 1
        self.declarations[f"!{node} = distinct !{{!{node}, !99}}"] = None
        self.declarations['!99 = !{!"llvm.loop.unroll.disable"}'] = None
        self.lines.append(f"br label %{test}, !llvm.loop !{node}\n{done}:")

    def op_while(self, op: Op) -> None:
        test, body, done = (self.fresh() for _ in range(3))
        self.lines.append(f"br label %{test}\n{test}:")
        self.lines.append(f"br i1 {self.op_read(op)}, label %{body}, label %{done}\n{body}:")
        self.block(op.bodies[0])
        self.lines.append(f"br label %{test}\n{done}:")

    def op_when(self, op: Op) -> None:
        yes, no, done = (self.fresh() for _ in range(3))
        self.lines.append(f"br {self.typed(*op.operands)}, label %{yes}, label %{no}")
        for label, body in zip((yes, no), op.bodies, strict=True):
            self.lines.append(f"{label}:")
            self.block(body)
            self.lines.append(f"br label %{done}")
        self.lines.append(f"{done}:")

    # Threads

    def op_block(self, op: Op) -> str:
        if not self.gpu:
            return "%block"
        name = "nvvm.read.ptx.sreg.ctaid.x" if self.nvidia else "amdgcn.workgroup.id.x"
        return self.compute(f"call i32 @llvm.{name}()")

    def op_thread(self, op: Op) -> str:
        name = "nvvm.read.ptx.sreg.tid.x" if self.nvidia else "amdgcn.workitem.id.x"
        return self.compute(f"call range(i32 0, {self.kernel.threads}) i32 @llvm.{name}()")

    def op_wave(self, op: Op) -> str:
        """Computes the wave's index once, at the kernel's entry, where every lane is active."""
        if self.wave is None:
            body, self.lines = self.lines, self.entry
            number = self.compute(f"udiv i32 {self.op_thread(op)}, {self.kernel.target.wave_size}")
            self.wave, self.lines = self.first_lanes(number), body
        return self.wave

    def op_uniform(self, op: Op) -> str:
        return self.first_lanes(self.name(op.operands[0]))

    def op_from_lane(self, op: Op) -> str:
        x, source = op.operands
        if self.nvidia:
            return self.compute(
                f"call i32 @llvm.nvvm.shfl.sync.idx.i32(i32 -1, {self.typed(x, source)}, i32 31)"
            )
        address = self.compute(f"shl {self.typed(source)}, 2")
        return self.compute(f"call i32 @llvm.amdgcn.ds.bpermute(i32 {address}, {self.typed(x)})")

    def first_lanes(self, x: str) -> str:
        if self.nvidia:
            return self.compute(
                f"call i32 @llvm.nvvm.shfl.sync.idx.i32(i32 -1, i32 {x}, i32 0, i32 31)"
            )
        return self.compute(f"call i32 @llvm.amdgcn.readfirstlane(i32 {x})")

    def op_barrier(self, op: Op) -> None:
        if self.nvidia:
            self.lines.append(f"call void @{PTX_BARRIER}")
            return
        fence = 'fence syncscope("workgroup")'
        self.lines += [f"{fence} release", "call void @llvm.amdgcn.s.barrier()", f"{fence} acquire"]

    # Memory

    def op_shared(self, op: Op) -> str:
        return "@shared" if self.gpu else "%shared"

    def op_advance(self, op: Op) -> str:
        return self.compute(f"getelementptr i8, {self.typed(*op.operands)}")

    def op_load(self, op: Op) -> str:
        (address,), type = op.operands, op.results[0].type
        load = f"load {self.type(type)}, {self.typed(address)}, align {op.detail}"
        # Without alias scopes, LLVM would wait for every load into LDS before each read of it.
        is_lds = self.amd and address.type.kind == "shared"
        return self.compute(load + ", !alias.scope !14, !noalias !12" * is_lds)

    def op_store(self, op: Op) -> None:
        address, value = op.operands
        self.lines.append(f"store {self.typed(value, address)}, align {op.detail}")

    @property
    def ordering(self) -> str:
        """The order of atomics: CPU threads synchronize by them, but a GPU's may be relaxed."""
        if not self.gpu:
            return "seq_cst"
        return f'syncscope("{"device" if self.nvidia else "agent"}") monotonic'

    def op_atomic(self, op: Op) -> str:
        type = op.results[0].type
        name = {"exchange": "xchg"}.get(op.detail, op.detail)
        prefix = "f" if type.is_float else "u" if (type.kind, name) == ("uint", "max") else ""
        return self.compute(f"atomicrmw {prefix}{name} {self.typed(*op.operands)} {self.ordering}")

    def op_compare_and_swap(self, op: Op) -> str:
        pair = self.compute(f"cmpxchg {self.typed(*op.operands)} {self.ordering} monotonic")
        return self.compute(f"extractvalue {{{self.type(op.results[0].type)}, i1}} {pair}, 0")

    def op_observe(self, op: Op) -> str:
        type = op.results[0].type
        return self.compute(
            f"load atomic {self.type(type)}, {self.typed(*op.operands)} {self.ordering}, "
            f"align {type.size}"
        )

    # Instructions

    def op_instruction(self, op: Op) -> str | None:
        instruction: Instruction = op.detail
        spelling = instruction.spelling
        if isinstance(spelling, Assembly):
            self.assembly(op, spelling, instruction.pure)
            return None
        result = self.type(op.results[0].type) if op.results else "void"
        if isinstance(spelling, Intrinsic):
            text = self.call(spelling.name, result, self.pairs(op.operands))
            text += ", !alias.scope !12" * spelling.fills_shared
        else:
            text = f"call {result} {self.name(op.operands[0])}({self.typed(*op.operands[1:])})"
        if op.results:
            return self.compute(text)
        self.lines.append(text)
        return None

    def assembly(self, op: Op, spelling: Assembly, pure: bool) -> None:
        shapes = [_ptx_registers(r.type) for r in op.results + op.operands]
        starts = np.cumsum([0, *(shape.length for shape in shapes)])
        text = re.sub(
            r"%(\d+)",
            lambda match: ", ".join(f"${n}" for n in range(*starts[int(match[1]) :][:2])),
            spelling.text,
        )
        every = [shape.element for shape in shapes for _ in range(shape.length)]
        outputs, inputs = every[: starts[len(op.results)]], every[starts[len(op.results)] :]
        tied = len(outputs) if spelling.in_place else 0
        constraints = [
            *(f"={_PTX_CONSTRAINTS[type]}" for type in outputs),
            *map(str, range(tied)),
            *(_PTX_CONSTRAINTS[type] for type in inputs[tied:]),
            *([] if pure else ["~{memory}"]),
        ]
        arguments = ", ".join(part for operand in op.operands for part in self.parts(operand))
        result = ", ".join(map(self.type, outputs)) or "void"
        result = f"{{{result}}}" if len(outputs) > 1 else result
        effects, attribute = ("", "") if pure else ("sideeffect", "convergent")
        call = f'call {result} asm {effects} "{text}", "{",".join(constraints)}"({arguments})'
        if not outputs:
            self.lines.append(f"{call} {attribute}")
            return
        values = [self.compute(f"{call} {attribute}")]
        if len(outputs) > 1:
            values = [
                self.compute(f"extractvalue {result} {values[0]}, {i}") for i in range(len(outputs))
            ]
        for register, shape, start in zip(op.results, shapes, starts, strict=False):
            whole = self.join(shape, values[start : start + shape.length])
            self.names[register.number] = self.compute(
                f"bitcast {self.type(shape)} {whole} to {self.type(register.type)}"
            )

    def parts(self, register: Register) -> list[str]:
        """Splits a value into the PTX registers that hold it."""
        shape = _ptx_registers(register.type)
        cast = "ptrtoint" if register.type.is_address else "bitcast"
        whole = self.compute(f"{cast} {self.typed(register)} to {self.type(shape)}")
        names = [whole]
        if shape.length > 1:
            extract = f"extractelement {self.type(shape)} {whole}, i32"
            names = [self.compute(f"{extract} {i}") for i in range(shape.length)]
        return [f"{self.type(shape.element)} {name}" for name in names]


def _ptx_registers(type: Type) -> Type:
    if type.element in (f32, f64):
        return type
    if type.bits == 64:
        return u64.x(type.length)
    return u16 if type.size == 2 else u32.x(type.size // 4)


def _literal(number: float, type: Type) -> str:
    """Spells a constant. It rounds in float64, which a caller's flush-to-zero mode leaves alone."""
    if not type.is_float:
        return str(number)
    if type.bits < 64 and math.isfinite(number) and number:
        last_place = max(math.frexp(number)[1] - 1, 1 - type.bias) - type.mantissa_bits
        size = math.ldexp(round(math.ldexp(abs(number), -last_place)), last_place)
        number = math.copysign(size if size < 2.0 ** (type.bias + 1) else math.inf, number)
    return f"0x{struct.pack('>d', number).hex().upper()}"
