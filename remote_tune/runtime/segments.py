"""Weights too large for a linker, as the last segment of a 64-bit library.

The library is linked with one byte in their place. Its headers are then made to say that they
follow it in the file, so the loader maps them as it does any other constant.
"""

import struct

SECTION, PAGE_BYTES = ".weights", 1 << 16
SCRIPT = f"SECTIONS {{ {SECTION} ALIGN({PAGE_BYTES}) : {{ *({SECTION}) }} }} INSERT AFTER .bss;"
PT_LOAD, READ_ONLY = 1, 4
TABLES = struct.Struct(
    "<32xQQ6xHHHH"
)  # where each table of headers is; then their sizes and counts
SEGMENT = struct.Struct("<IIQQQQQ")  # type, flags, offset, two addresses and two sizes
SECTION_PLACE, AT_PLACE = struct.Struct("<QQQ"), 16  # address, offset and size


def followed_by(library: bytes, nbytes: int) -> bytes:
    """The start of a file whose other `nbytes` are the weights."""
    image = bytearray(library + bytes(-len(library) % PAGE_BYTES))
    segments, sections, size, count, section_size, section_count = TABLES.unpack_from(image)
    places = range(segments, segments + size * count, size)
    last = max(at for at in places if SEGMENT.unpack_from(image, at)[0] == PT_LOAD)
    _, flags, _, address, _, _, placeholder = SEGMENT.unpack_from(image, last)
    assert (flags, placeholder, address % PAGE_BYTES) == (READ_ONLY, 1, 0)
    SEGMENT.pack_into(image, last, PT_LOAD, flags, len(image), address, address, nbytes, nbytes)
    for at in range(sections + AT_PLACE, sections + section_size * section_count, section_size):
        if SECTION_PLACE.unpack_from(image, at)[::2] == (address, 1):
            SECTION_PLACE.pack_into(image, at, address, len(image), nbytes)
    return bytes(image)
