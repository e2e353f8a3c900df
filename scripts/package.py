"""Build ensemble_lib.zip for --py-files, and environment.tar.gz for --archives.

The zip holds this package and the pure-Python libraries that its driver needs. The environment
holds all the libraries, at the versions installed here. Build it on the cluster's kind of
machine, with the Python that its nodes have.
"""

import argparse
import re
import subprocess
import sys
import tarfile
import tempfile
import tomllib
import zipfile
from importlib import metadata, resources
from pathlib import Path

from ensemble_lib.core.package_zip import PACKAGE, add_to_zip

PURE_PYTHON_LIBRARIES = ("click", "jinja2", "markupsafe")
"""Dependencies of every command that import from a zip. Reading CSV needs compiled libraries."""


def read_dependency_names() -> list[str]:
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    return [re.split(r"[^\w-]", line)[0] for line in project["dependencies"]]


def build_zip(path: Path) -> None:
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name in (PACKAGE, *PURE_PYTHON_LIBRARIES):
            add_to_zip(archive, resources.files(name), name)
        for library in PURE_PYTHON_LIBRARIES:  # the metadata carries its licence
            for file in metadata.files(library) or ():
                if file.parts[0].endswith(".dist-info"):
                    archive.writestr(str(file), file.read_binary())


def build_environment(path: Path) -> None:
    """Pack a virtual environment with the dependencies at their installed versions.

    It omits pyspark, which the cluster provides, and this package, so upgrades can reuse it.
    """
    pins = [f"{name}=={metadata.version(name)}" for name in read_dependency_names()]
    if sys.version_info >= (3, 12):
        pins.append("setuptools")  # for a cluster with pyspark 3.5
    with tempfile.TemporaryDirectory() as directory:
        subprocess.run([sys.executable, "-m", "venv", "--copies", directory], check=True)
        pip = [f"{directory}/bin/python", "-m", "pip", "--disable-pip-version-check", "--quiet"]
        subprocess.run([*pip, "install", "--ignore-installed", *pins], check=True)
        with tarfile.open(path, "w:gz", compresslevel=1) as archive:
            for item in Path(directory).iterdir():
                archive.add(item, item.name)


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/package", description=__doc__)
    parser.add_argument("directory", nargs="?", type=Path, default=Path("dist"))
    parser.add_argument("--zip-only", action="store_true", help="skip the environment")
    arguments = parser.parse_args()
    arguments.directory.mkdir(parents=True, exist_ok=True)
    builds = {f"{PACKAGE}.zip": build_zip}
    if not arguments.zip_only:
        builds["environment.tar.gz"] = build_environment
    for name, build in builds.items():
        build(arguments.directory / name)
        print(arguments.directory / name)


if __name__ == "__main__":
    main()
