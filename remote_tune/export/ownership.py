"""Whether a file is as an export wrote it. Any other file is the user's.

Each text file carries a hash of its own contents, so it is known whatever became of the files
beside it: an export that is killed between two of them leaves a folder that the next can replace.
"""

import hashlib
import json
import mmap
import re
from pathlib import Path

UNSTAMPED = "remote-tune sha256 " + "0" * 64
STAMP = re.compile(rb"remote-tune sha256 ([0-9a-f]{64})")
NOTICE = f"A later export replaces this file only if it is unedited.\n{UNSTAMPED}"
# A message that every release's library has, even once it is stripped.
LIBRARY_MARK = b"there is no '%s' until a run has succeeded"

# Releases 0.1.0 and 0.2.0 stamped nothing. Their texts are known by the hash of what is left
# without the export's name and the lines that are about a tensor.
OLD_TEXTS = {
    "74611acf3620bad1": "0.1.0's header",
    "d237e407ec8ce8cd": "0.1.0's example",
    "a8cd5ba9c7b5f5e3": "0.2.0's header",
    "1feafb033a2bb835": "0.2.0's example",
    "369a04056d0c11fd": "0.2.0's Python module",
}
OLD_TENSOR_LINES = re.compile(
    r""" \*   (?:input|constant|output|inout) +"[^"]*"  \w+ \[[\d, ]*\]
|    data_ = load\(argc > (\d+) \? argv\[\1\] : NULL, \d+\);
    check\(\w+_set_input\(instance_, "[^"]*", data_\)\);
    free\(data_\);
|    check\(\w+_get_output\(instance_, ("[^"]*"), data_ = load\(NULL, \d+\)\)\);
    printf\("%s:", \2\);
    for \(int i = 0; i < (?:\d|10); i\+\+\) printf\(" %g", \(double\)\(\(\w+ \*\)data_\)\[i\]\);
    printf\("\\n"\);
    free\(data_\);
"""
)
OLD_SUFFIXES = (
    "open|set_input|run|get_output|device|error|close|count|describe|bind|map|set_cache|tensor"
    "|numpy|H"
)
OLD_FIELDS = {"format", "sha256", "buffers", "launches"}


def stamped(content: str | bytes) -> bytes:
    """Replace the zeros of the last UNSTAMPED in a file by the file's hash."""
    data = content.encode() if isinstance(content, str) else content
    before, _, after = data.rpartition(UNSTAMPED.encode())
    return before + (UNSTAMPED.rstrip("0") + _digest(data)).encode() + after


def stamped_c(text: str) -> bytes:
    comment = NOTICE.replace("\n", "\n * ")
    return stamped(f"{text}\n/* {comment} */\n")


def stamped_script(text: str) -> bytes:
    comment = NOTICE.replace("\n", "\n# ")
    return stamped(f"{text}\n\n# {comment}\n")


def is_exported(path: Path, name: str) -> bool:
    """Whether an export wrote this file. `name` is that of the export that would replace it."""
    try:
        if not path.is_file():
            return False
        if path.suffix == ".so":
            with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
                return data[:4] == b"\x7fELF" and data.find(LIBRARY_MARK) >= 0
        content = path.read_bytes()
        if stamps := list(STAMP.finditer(content)):
            start, end = stamps[-1].span(1)
            return _digest(content[:start] + b"0" * 64 + content[end:]).encode() == stamps[-1][1]
        return _is_from_an_old_release(path, _plain_lines(content).decode(), name)
    except (OSError, ValueError, RecursionError):
        return False


def _plain_lines(content: bytes) -> bytes:
    """Undo a checkout's change of line ends, which is no edit."""
    return content.replace(b"\r\n", b"\n")


def _digest(content: bytes) -> str:
    return hashlib.sha256(_plain_lines(content)).hexdigest()


def _is_from_an_old_release(path: Path, text: str, name: str) -> bool:
    if path.suffix == ".json":
        facts = json.loads(text)
        is_manifest = isinstance(facts, dict) and facts.keys() - {"name", "needs"} == OLD_FIELDS
        return is_manifest and text == json.dumps(facts, indent=1) + "\n"
    if path.suffix == ".cl":
        return _is_old_source(path, text, name)
    return _old_text_digest(text, name) in OLD_TEXTS


def _old_text_digest(text: str, name: str) -> str:
    """Hash a text without the export's name, which its context tells from an ordinary word."""
    places = (
        rf"{name}(?=_(?:{OLD_SUFFIXES})\b|\.so\b|\.h\"| -Wl| \*+(?:out\)|instance_|[,)]))"
        rf"|(?<=typedef struct ){name} {name}|{name}-(?=example)"
    )
    return _digest(re.sub(places, "", OLD_TENSOR_LINES.sub("", text)).encode())[:16]


def _is_old_source(path: Path, source: str, name: str) -> bool:
    """Whether the library has a copy of the source, or else the manifest's hash covers it."""
    library = path.with_name(f"lib{name}.so")
    if library.is_file():
        before, found, _ = library.read_bytes().partition(source.encode() + b"\0")
        is_only_the_end = re.fullmatch(rb"[\s!-~]*", before[-16:])
        return bool(source and found and not is_only_the_end)
    manifest = path.with_name(path.name.replace("kernels.cl", "program.json"))
    facts = json.loads(manifest.read_bytes())
    if not isinstance(facts, dict):
        return False
    content = json.dumps([facts.get("buffers"), facts.get("launches"), source])
    return _digest(content.encode()) == facts.get("sha256")
