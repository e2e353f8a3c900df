"""`ensemble export` for spark-submit, with the same arguments."""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path.append(str(Path(__file__).resolve().parents[1]))  # run from an uninstalled checkout
    from ensemble_lib.cli.entry import run

    run("export")
