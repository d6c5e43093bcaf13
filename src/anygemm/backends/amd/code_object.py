"""Links LLVM's object file for one kernel into the shared object that HIP loads.

A kernel has no calls and no tables, so the only relocation is in its descriptor, which says
how far away its code is.
"""

from __future__ import annotations

import struct
from typing import NamedTuple

from anygemm.lang import Kernel, llvm, round_up

_HEADER = struct.Struct("<16sHHIQQQIHHHHHH")
_SEGMENT = struct.Struct("<IIQQQQQQ")
_SECTION = struct.Struct("<IIQQQQIIQQ")
_SYMBOL = struct.Struct("<IBBHQQ")
_RELOCATION = struct.Struct("<QIIq")

_SHARED_OBJECT, _RELATIVE_64, _GLOBAL, _PAGE = 3, 5, 1, 4096
_PROGBITS, _SYMTAB, _STRTAB, _RELA, _HASH, _DYNAMIC, _NOTE, _DYNSYM = 1, 2, 3, 4, 5, 6, 7, 11
_WRITTEN, _LOADED, _EXECUTED = 1, 2, 4
_LOAD_SEGMENT, _DYNAMIC_SEGMENT, _NOTE_SEGMENT = 1, 2, 4
_RUN, _WRITE, _READ = 1, 2, 4
_DT_HASH, _DT_STRTAB, _DT_SYMTAB, _DT_STRSZ, _DT_SYMENT = 4, 5, 6, 10, 11


class _Section(NamedTuple):
    type: int
    flags: int
    alignment: int
    link: str = ""
    entry_size: int = 0


_SECTIONS = {
    ".note": _Section(_NOTE, _LOADED, 4),
    ".dynsym": _Section(_DYNSYM, _LOADED, 8, ".dynstr", _SYMBOL.size),
    ".hash": _Section(_HASH, _LOADED, 4, ".dynsym", 4),
    ".dynstr": _Section(_STRTAB, _LOADED, 1),
    ".rodata": _Section(_PROGBITS, _LOADED, 64),
    ".text": _Section(_PROGBITS, _LOADED | _EXECUTED, _PAGE),
    ".dynamic": _Section(_DYNAMIC, _LOADED | _WRITTEN, _PAGE, ".dynstr", 16),
    # HIP looks symbols up in these, not in the dynamic ones.
    ".symtab": _Section(_SYMTAB, 0, 8, ".strtab", _SYMBOL.size),
    ".strtab": _Section(_STRTAB, 0, 1),
    ".shstrtab": _Section(_STRTAB, 0, 1),
}
_SEGMENTS = (
    (_LOAD_SEGMENT, _READ, "", ".rodata"),
    (_LOAD_SEGMENT, _READ | _RUN, ".text", ".text"),
    (_LOAD_SEGMENT, _READ | _WRITE, ".dynamic", ".dynamic"),
    (_DYNAMIC_SEGMENT, _READ | _WRITE, ".dynamic", ".dynamic"),
    (_NOTE_SEGMENT, _READ, ".note", ".note"),
)
"""Each segment's type, access, and first and last sections. Addresses are file offsets."""
_INDEX = {"": 0} | {name: i + 1 for i, name in enumerate(_SECTIONS)}


def code_object(kernel: Kernel) -> bytes:
    unlinked = llvm.object_code(kernel)
    given = _read_sections(unlinked)
    names, symbols = list(given), list(_SYMBOL.iter_unpack(given[".symtab"]))
    exported = [symbol for symbol in symbols if symbol[1] >> 4 == _GLOBAL]
    if any(names[symbol[3]] not in _SECTIONS for symbol in exported) or ".rela.text" in given:
        raise ValueError(f"kernel {kernel.name} calls a function or reads a table, and must not")

    count = len(exported) + 1
    contents = {name: given.get(name, b"") for name in _SECTIONS}
    contents[".dynsym"] = contents[".symtab"] = bytes(count * _SYMBOL.size)
    contents[".hash"] = struct.pack(f"<{count + 3}I", 1, count, count - 1, 0, *range(count - 1))
    contents[".dynstr"], contents[".dynamic"] = given[".strtab"], bytes(6 * 16)
    contents[".shstrtab"] = "\0".join(["", *_SECTIONS, ""]).encode()
    starts, end = {"": 0}, _HEADER.size + len(_SEGMENTS) * _SEGMENT.size
    for name, section in _SECTIONS.items():
        starts[name] = round_up(end, section.alignment)
        end = starts[name] + len(contents[name])

    def address(symbol: tuple[int, ...]) -> int:
        return starts[names[symbol[3]]] + symbol[4]

    descriptors = bytearray(given[".rodata"])
    for offset, type, symbol, addend in _RELOCATION.iter_unpack(given[".rela.rodata"]):
        assert type == _RELATIVE_64
        distance = address(symbols[symbol]) + addend - (starts[".rodata"] + offset)
        struct.pack_into("<q", descriptors, offset, distance)
    placed = (_SYMBOL.pack(*s[:3], _INDEX[names[s[3]]], address(s), s[5]) for s in exported)
    contents[".dynsym"] = contents[".symtab"] = bytes(_SYMBOL.size) + b"".join(placed)
    contents[".rodata"] = bytes(descriptors)
    tags = {_DT_HASH: starts[".hash"], _DT_STRTAB: starts[".dynstr"], _DT_SYMTAB: starts[".dynsym"]}
    tags |= {_DT_STRSZ: len(contents[".dynstr"]), _DT_SYMENT: _SYMBOL.size, 0: 0}
    contents[".dynamic"] = b"".join(struct.pack("<qQ", *tag) for tag in tags.items())
    return _image(unlinked, contents, starts, round_up(end, 8))


def _read_sections(elf: bytes) -> dict[str, bytes]:
    header = _HEADER.unpack_from(elf)
    table, count, names_in = header[6], header[12], header[13]
    sections = list(_SECTION.iter_unpack(elf[table : table + count * _SECTION.size]))
    names = elf[sections[names_in][4] :]
    return {names[s[0] : names.index(0, s[0])].decode(): elf[s[4] : s[4] + s[5]] for s in sections}


def _image(elf: bytes, contents: dict[str, bytes], starts: dict[str, int], table: int) -> bytes:
    identity, _, machine, version, _, _, _, flags, *_ = _HEADER.unpack_from(elf)
    counts = _SEGMENT.size, len(_SEGMENTS), _SECTION.size, len(_INDEX), _INDEX[".shstrtab"]
    file_type, places = (_SHARED_OBJECT, machine, version), (0, _HEADER.size, table)
    image = _HEADER.pack(identity, *file_type, *places, flags, _HEADER.size, *counts)
    for type, access, first, last in _SEGMENTS:
        start, size = starts[first], starts[last] + len(contents[last]) - starts[first]
        alignment = {_LOAD_SEGMENT: _PAGE, _DYNAMIC_SEGMENT: 8, _NOTE_SEGMENT: 4}[type]
        image += _SEGMENT.pack(type, access, start, start, start, size, size, alignment)
    for name, content in contents.items():
        image = image.ljust(starts[name], b"\0") + content
    image = image.ljust(table, b"\0") + bytes(_SECTION.size)
    for name, (type, section_flags, alignment, link, entry_size) in _SECTIONS.items():
        label = contents[".shstrtab"].index(f"\0{name}\0".encode()) + 1
        extent = starts[name] if section_flags else 0, starts[name], len(contents[name])
        first_global = int(type in (_SYMTAB, _DYNSYM))
        fields = _INDEX[link], first_global, min(alignment, 256), entry_size
        image += _SECTION.pack(label, type, section_flags, *extent, *fields)
    return image
