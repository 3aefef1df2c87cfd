"""Builds the wheel from a checkout, with the standard library alone.

It is a PEP 517 backend, so `pip install ./python` works, and a command: `wheel_backend.py LIBRARY DIRECTORY`.
"""

import base64
import hashlib
import platform
import re
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

PROJECT = Path(__file__).resolve().parent.parent
LIBRARY = "libgpuring.so.1"


def _field(name: str) -> str:
    """Reads a string of pyproject.toml. Python 3.10 has no tomllib."""
    (value,) = re.findall(rf'^{name} = "(.*)"$', (PROJECT / "pyproject.toml").read_text(), re.MULTILINE)
    return str(value)


def _platform(library: bytes) -> str:
    """The library needs only the C library, so the newest symbol version that it names gives the tag."""
    minors = [int(minor) for minor in re.findall(rb"\0GLIBC_2\.(\d+)", library)]
    system = f"manylinux_2_{max(17, *minors)}" if minors else "linux"
    return f"{system}_{platform.machine()}"


def _pack(library: Path, directory: Path) -> str:
    package = PROJECT / "gpuring"
    files = {f"gpuring/{p.name}": p.read_bytes() for p in sorted([*package.glob("*.py"), package / "py.typed"])}
    files[f"gpuring/{LIBRARY}"] = image = library.read_bytes()
    stem, tag = f"{_field('name')}-{_field('version')}", f"py3-none-{_platform(image)}"
    info = f"{stem}.dist-info"
    files[f"{info}/METADATA"] = (
        f"Metadata-Version: 2.1\nName: {_field('name')}\nVersion: {_field('version')}\n"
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
            entry.external_attr = 0o100644 << 16
            wheel.writestr(entry, data, zipfile.ZIP_DEFLATED)
    return name


def build_wheel(wheel_directory: str, config_settings: object = None, metadata_directory: object = None) -> str:
    """Builds the library, which takes Go, make and a C compiler, and returns the wheel's file name."""
    with tempfile.TemporaryDirectory() as out:
        subprocess.run(["make", "-f", "capi/capi.mk", "lib-shared", f"LIB_OUT={out}"], cwd=PROJECT.parent, check=True)
        return _pack(Path(out, LIBRARY), Path(wheel_directory))


class UnsupportedOperation(Exception):
    """PEP 517's way to decline an sdist."""


def build_sdist(sdist_directory: str, config_settings: object = None) -> str:
    raise UnsupportedOperation("the source is the whole repository: build a wheel from a checkout")


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit("usage: wheel_backend.py LIBRARY DIRECTORY")
    print(Path(sys.argv[2], _pack(Path(sys.argv[1]), Path(sys.argv[2]))))
