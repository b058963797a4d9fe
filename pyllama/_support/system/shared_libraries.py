"""All that differs between operating systems. Linux is tested; macOS follows Apple's manuals."""

import shutil
import subprocess
import sys
from pathlib import Path

_MACOS = sys.platform == "darwin"

ORIGIN = "@loader_path" if _MACOS else "$ORIGIN"
"""In a run path, the folder of the file that holds it."""

LIBRARY_FOLDERS = ("lib", "lib64")


def library_patterns(name: str) -> tuple[str, str]:
    """The plain file name of a shared library, and a glob for its versioned names."""
    if _MACOS:
        return f"lib{name}.dylib", f"lib{name}.*.dylib"
    return f"lib{name}.so", f"lib{name}.so.*"


def copy_privately(
    libraries: dict[str, Path], modules: list[Path], folder: Path
) -> dict[str, Path]:
    """Copy libraries under names of our own, which no other copy in the process can have.

    The dynamic loader takes two libraries of one name to be the same, wherever they lie.
    `modules` are loaded by their paths, and keep their names.
    """
    private = {name: library_patterns(name)[1].replace("*", "pyllama") for name in libraries}
    renames = {
        alias.name: private[name]
        for name, path in libraries.items()
        for pattern in library_patterns(name)
        for alias in path.parent.glob(pattern)
    }
    copies = {path: folder / private[name] for name, path in libraries.items()}
    for path, copy in (copies | {module: folder / module.name for module in modules}).items():
        shutil.copyfile(path, copy)
        (_rename_mach_o if _MACOS else _rename_elf)(copy, renames)
    return {name: copies[path] for name, path in libraries.items()}


def _rename_mach_o(library: Path, renames: dict[str, str]) -> None:
    changes = [
        word
        for old, new in renames.items()
        for word in ("-change", f"@rpath/{old}", f"@rpath/{new}")
    ]
    _run("install_name_tool", "-id", f"@rpath/{library.name}", *changes, library)
    _run("codesign", "--force", "--sign", "-", library)


def _rename_elf(library: Path, renames: dict[str, str]) -> None:
    _unshare_statics(library)
    _run("patchelf", "--set-soname", library.name, library)
    changes = [word for old, new in renames.items() for word in ("--replace-needed", old, new)]
    _run("patchelf", *changes, library)


def _unshare_statics(library: Path) -> None:
    """Make GNU "unique" symbols weak: glibc shares them, mtmd's logger too, between all copies."""
    from elftools.elf.elffile import ELFFile  # only the build has it

    unique, weak = 10, 2
    image = bytearray(library.read_bytes())
    with library.open("rb") as file:
        elf = ELFFile(file)
        info = 4 if elf.elfclass == 64 else 12  # where st_info lies in a symbol
        for table in elf.iter_sections("SHT_DYNSYM"):
            start = table["sh_offset"]
            for at in range(start + info, start + table["sh_size"], table["sh_entsize"]):
                if image[at] >> 4 == unique:
                    image[at] = weak << 4 | image[at] & 0xF
    library.write_bytes(image)


def _run(*command: str | Path) -> None:
    subprocess.run(command, check=True)
