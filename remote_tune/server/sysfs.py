"""Reading the kernel's small files, any of which a board may lack."""

from pathlib import Path


def text(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def number(path: Path) -> float:
    try:
        return float(text(path))
    except ValueError:
        return 0.0
