"""Builds the wheel from a checkout, with the standard library alone.

It is a PEP 517 backend, so pip installs the repository or ./python, and a command that packs what make has built:
`wheel_backend.py BUILT DIRECTORY`, where BUILT holds bin and lib.
"""

import base64
import hashlib
import platform
import re
import shutil
import struct
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

PROJECT = Path(__file__).resolve().parent.parent
LIBRARY = "libgpuring.so.1"
PRELOAD = "libgpuring-preload.so"


def _field(name: str, file: str = "pyproject.toml") -> str:
    """Reads a string that a line of the file assigns. Python 3.10 has no tomllib."""
    (value,) = re.findall(rf'^{name} = "(.*)"$', (PROJECT / file).read_text(), re.MULTILINE)
    return str(value)


def _dynamic_strings(image: bytes) -> bytes:
    """The names that a 64-bit ELF file gives the loader."""
    start, size, count = struct.unpack_from("=40xQ10xHH", image)
    sections = [struct.unpack_from("=4xI16xQQI", image, start + i * size) for i in range(count)]
    (strings,) = (link for kind, _, _, link in sections if kind == 11)  # SHT_DYNSYM
    _, offset, length, _ = sections[strings]
    return image[offset : offset + length]


def _platform(binaries: list[bytes]) -> str:
    """The binaries need only the C library, so the newest symbol version that they ask for gives the tag."""
    minors = [int(minor) for image in binaries for minor in re.findall(rb"GLIBC_2\.(\d+)", _dynamic_strings(image))]
    system = f"manylinux_2_{max(17, *minors)}" if minors else "linux"
    return f"{system}_{platform.machine()}"


def _pack(built: Path, directory: Path) -> str:
    package = PROJECT / "gpuring"
    files = {f"gpuring/{p.name}": p.read_bytes() for p in sorted([*package.glob("*.py"), package / "py.typed"])}
    version = _field("__version__", "gpuring/__init__.py")
    stem = f"{_field('name')}-{version}"
    # The command is no Python script, since Python would change the signals that a program starts with.
    # Installed, the last two are in the environment's bin and lib.
    binaries = {
        f"gpuring/{LIBRARY}": (built / "lib" / LIBRARY).read_bytes(),
        f"{stem}.data/scripts/gpuring": (built / "bin/gpuring").read_bytes(),
        f"{stem}.data/data/lib/{PRELOAD}": (built / "lib" / PRELOAD).read_bytes(),
    }
    files |= binaries
    tag = f"py3-none-{_platform(list(binaries.values()))}"
    info = f"{stem}.dist-info"
    files[f"{info}/METADATA"] = (
        f"Metadata-Version: 2.1\nName: {_field('name')}\nVersion: {version}\n"
        f"Summary: {_field('description')}\nRequires-Python: {_field('requires-python')}\n"
    ).encode()
    files[f"{info}/WHEEL"] = f"Wheel-Version: 1.0\nGenerator: gpuring\nRoot-Is-Purelib: false\nTag: {tag}\n".encode()
    record = ""
    for path, data in files.items():
        digest = base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=").decode()
        record += f"{path},sha256={digest},{len(data)}\n"
    files[f"{info}/RECORD"] = f"{record}{info}/RECORD,,\n".encode()

    name = f"{stem}-{tag}.whl"
    directory.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(directory / name, "w") as wheel:
        for path, data in files.items():
            entry = zipfile.ZipInfo(path)  # with a fixed date, so that builds repeat
            entry.external_attr = (0o100755 if path in binaries else 0o100644) << 16
            wheel.writestr(entry, data, zipfile.ZIP_DEFLATED)
    return name


def build_wheel(wheel_directory: str, config_settings: object = None, metadata_directory: object = None) -> str:
    """Builds for this machine's glibc, and returns the wheel's file name."""
    if missing := [tool for tool in ("go", "make", "cc", "objcopy") if not shutil.which(tool)]:
        sys.exit(f"gpuring: building from source needs {', '.join(missing)}: install what is missing, or use a wheel")
    with tempfile.TemporaryDirectory() as out:
        make = ["make", "command", "lib-shared", f"LIB_OUT={out}/lib", f"BIN_OUT={out}/bin"]
        subprocess.run(make, cwd=PROJECT.parent, check=True)
        return _pack(Path(out), Path(wheel_directory))


class UnsupportedOperation(Exception):
    """PEP 517's way to decline an sdist."""


def build_sdist(sdist_directory: str, config_settings: object = None) -> str:
    raise UnsupportedOperation("the source is the whole repository: build a wheel from a checkout")


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit("usage: wheel_backend.py BUILT DIRECTORY")
    print(Path(sys.argv[2], _pack(Path(sys.argv[1]), Path(sys.argv[2]))))
