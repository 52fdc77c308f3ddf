"""`make docs`: write the generated pages, and add the interface's new facts to the promised ones."""

from pathlib import Path

from tools import api, flags, interface

ROOT = Path(__file__).resolve().parents[1]
PAGES = {ROOT / "docs/flags.md": flags.page, ROOT / "docs/api.md": api.page}
PROMISED = ROOT / "tests/release/interface.txt"

if __name__ == "__main__":
    for path, make in PAGES.items():
        path.write_text(make(), encoding="utf-8")
    PROMISED.write_text(
        "".join(f"{fact}\n" for fact in sorted({*PROMISED.read_text().splitlines(), *interface.promises()}))
    )
