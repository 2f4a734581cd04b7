"""Ways to reach a Mali driver that is installed but not registered, without root."""

import os
from pathlib import Path

LIBRARY_FOLDERS = (
    *("usr/lib/*-linux-*", "usr/lib/*-linux-*/*mali*", "usr/share/mali"),
    *("usr/lib64", "usr/lib", "usr/local/lib", "lib", "lib64"),
)
LIBRARY_NAMES = ("libmali.so*", "libmali-*.so*", "libMali.so*", "libGLES_mali.so")


def mali_libraries(root: Path) -> list[Path]:
    paths = (
        path.resolve()
        for folder in LIBRARY_FOLDERS
        for name in LIBRARY_NAMES
        for path in sorted(root.glob(f"{folder}/{name}"))
        if path.is_file() and "hook" not in path.name  # Rockchip's helper, which has no OpenCL
    )
    return list(dict.fromkeys(paths))


def environments(root: Path) -> list[dict[str, str]]:
    """Variables for the worker, to try in turn until one of them shows a Mali."""
    # Mesa's OpenCL hides every GPU unless asked. The variable means nothing to other drivers.
    plain = {"RUSTICL_ENABLE": os.environ.get("RUSTICL_ENABLE", "panfrost")}
    choices = [plain]
    for library in mali_libraries(root):
        # Some builds of libmali have no ICD entry point, and must stand in for the loader itself.
        choices += [{**plain, name: str(library)} for name in ("OCL_ICD_VENDORS", "LD_PRELOAD")]
    return choices
