"""The file names of shared libraries, and copying libraries into a wheel under other names."""

import shutil
import subprocess
import sys
from pathlib import Path

_MACOS = sys.platform == "darwin"

ORIGIN = "@loader_path" if _MACOS else "$ORIGIN"
"""What a library's run path says to mean the folder that the library itself is in."""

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

    The dynamic loader treats two libraries with the same name as one, whatever their folders. If
    another package had loaded its own libllama.so.0, we would get that in place of ours. So
    "llama" is copied to libllama.so.pyllama, and every copy is patched to ask for the new names.

    `modules` are ggml's back ends. They are patched too, but keep their file names, because ggml
    loads them by path. Returns the path of each library's copy.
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
    _weaken_unique_symbols(library)
    _run("patchelf", "--set-soname", library.name, library)
    changes = [word for old, new in renames.items() for word in ("--replace-needed", old, new)]
    _run("patchelf", *changes, library)


def _weaken_unique_symbols(library: Path) -> None:
    """Change the binding of each GNU "unique" symbol to "weak".

    GCC marks some static variables of C++ as unique, such as mtmd's logger. glibc then keeps one
    instance for the whole process, which even a renamed library would share with other copies.
    """
    from elftools.elf.elffile import ELFFile  # only the build has it

    unique, weak = 10, 2  # STB_GNU_UNIQUE and STB_WEAK, in the high four bits of st_info
    image = bytearray(library.read_bytes())
    with library.open("rb") as file:
        elf = ELFFile(file)
        info = 4 if elf.elfclass == 64 else 12  # the offset of st_info in a symbol's entry
        for table in elf.iter_sections("SHT_DYNSYM"):
            start = table["sh_offset"]
            for at in range(start + info, start + table["sh_size"], table["sh_entsize"]):
                if image[at] >> 4 == unique:
                    image[at] = weak << 4 | image[at] & 0xF
    library.write_bytes(image)


def _run(*command: str | Path) -> None:
    subprocess.run(command, check=True)
