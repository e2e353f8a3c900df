"""This package as a zip file, from which a Python without it can import it."""

import zipfile
from importlib import resources
from importlib.resources.abc import Traversable
from pathlib import Path

PACKAGE = "ensemble_lib"


def write_package_zip(file: Path) -> str:
    """Write this package as the zip `file`, and return its path."""
    with zipfile.ZipFile(file, "w") as archive:
        add_to_zip(archive, resources.files(PACKAGE), PACKAGE)
    return str(file)


def add_to_zip(archive: zipfile.ZipFile, item: Traversable, name: str) -> None:
    """Add the file or directory `item` as `name`, recursively and without compiled files.

    Python imports no extension module from a zip.
    """
    if item.is_dir():
        for child in item.iterdir():
            add_to_zip(archive, child, f"{name}/{child.name}")
    elif not name.endswith((".pyc", ".so", ".pyd")):
        archive.writestr(name, item.read_bytes())
