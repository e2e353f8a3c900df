"""Run the guides in docs/guides, and update their printed output and report screenshots.

    python scripts/write_guides.py [GUIDE...]

Each `text` block is replaced by the output of the preceding block. Needs playwright and chromium.
"""

import io
import re
import shlex
import shutil
import sys
import tempfile
from contextlib import chdir, redirect_stderr, redirect_stdout
from pathlib import Path

from PIL import Image

from ensemble_lib.cli.main import main as ensemble

GUIDES = Path(__file__).parents[1] / "docs" / "guides"
BLOCK = re.compile(r"^```(\w+)\n(.*?)^```$", re.M | re.S)
SCREENSHOT_REGIONS = {
    "customers": ("segments", "header", "article"),
    "topics": ("topics", "header", "article"),
    "steering": ("segments", "header", "#sizes"),
    "nightly": ("segments", "#drift", "#lineage"),
}
"""Per guide: its output directory, and CSS selectors of the first and last elements to capture."""


def run_command(line: str) -> None:
    """Run a `cat` or `ensemble` line; raise unless it exits with 0 or its `# exit code N`."""
    program, *arguments = shlex.split(line, comments=True)
    if program == "cat":
        print(Path(arguments[0]).read_text(), end="")
        return
    with redirect_stderr(log := io.StringIO()):
        exit_code = ensemble(arguments)
    annotation = re.search(r"# exit code (\d)", line)
    expected_code = int(annotation[1]) if annotation else 0
    if program != "ensemble" or exit_code != expected_code:
        raise RuntimeError(f"{line} exited with code {exit_code}:\n{log.getvalue()}")
    print(re.sub(r"(?m)^\w+ +[\d.]+ s\n", "", log.getvalue()), end="")


def run_guide(page: str) -> str:
    """Run the code blocks of `page` in the working directory; return it with their output."""
    namespace, printed = {"__name__": "__main__"}, ""

    def run_block(block: re.Match[str]) -> str:
        nonlocal printed
        language, code = block.groups()
        if language == "text":
            return f"```text\n{printed}```"
        with redirect_stdout(stdout := io.StringIO()):
            if language == "python":
                exec(code, namespace)
            elif language == "sh":
                for line in code.replace("\\\n", " ").splitlines():
                    run_command(line)
        printed = stdout.getvalue().replace(f"{Path.cwd()}/", "")
        return block[0]

    return BLOCK.sub(run_block, page)


def save_screenshot(name: str) -> None:
    """Save a region of the report that guide `name` wrote as docs/guides/NAME.png."""
    from check_report import CHROMIUM_FLAGS
    from playwright.sync_api import sync_playwright

    output_directory, first, last = SCREENSHOT_REGIONS[name]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=CHROMIUM_FLAGS
        )
        page = browser.new_page(viewport={"width": 1140, "height": 800})
        page.goto(Path(output_directory, "report.html").resolve().as_uri())
        boxes = [page.locator(selector).first.bounding_box() for selector in (first, last)]
        top = boxes[0]["y"] - 10
        bottom = max(box["y"] + box["height"] for box in boxes) + 10
        clip = {"x": 0, "y": top, "width": 1140, "height": bottom - top}
        picture = Image.open(io.BytesIO(page.screenshot(full_page=True, clip=clip)))
    picture = picture.convert("RGB").quantize(128, Image.Quantize.MAXCOVERAGE, kmeans=1)
    picture.save(GUIDES / f"{name}.png", optimize=True)


if __name__ == "__main__":
    for name in sys.argv[1:] or [path.stem for path in GUIDES.glob("*.md")]:
        guide = GUIDES / f"{name}.md"
        page = guide.read_text(encoding="utf-8")
        if "pyspark" in page:  # the guide then gets this session, which is bound to 127.0.0.1
            from ensemble_lib.engines.spark.session import start_spark

            start_spark("local[2]", small=True)
        with tempfile.TemporaryDirectory() as directory, chdir(directory):
            guide.write_text(run_guide(page), encoding="utf-8")
            if name in SCREENSHOT_REGIONS:
                save_screenshot(name)
