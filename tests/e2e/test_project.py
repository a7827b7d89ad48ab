"""The tree keeps to its layering, and the manual to the tree."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize(
    ("path", "header", "complaint"),
    [
        ("gpuclient/engine/a.c", '"model/model.h"', None),
        ("gpuclient/model/a.c", '"engine/engine.h"', "model may not include engine"),
        ("gpuclient/engine/a.c", '"store/store.h"', "store belongs to expertd"),
        ("expertd/main.c", '"engine/plan/plan.h"', "plan belongs to gpuclient"),
        ("protocol/wire/a.c", "<cuda_runtime.h>", "know CUDA"),
        ("protocol/wire/a.c", '"../../kernels/ops/ops.h"', "must start at a module"),
        ("gpuclient/text/chat/a.c", '"text/chat/conversation.h"', None),
        ("gpuclient/server/a.c", '"text/chat/conversation.h"', "private to its module"),
        ("gpuclient/novel/a.c", "<stdio.h>", "is not in the table"),
        ("gpuclient/text/novel/a.c", "<stdio.h>", "is not in the table"),
        ("gpuclient/experts/decode/a.c", '"experts/policy/cache.h"', None),
        ("gpuclient/experts/policy/a.c", '"experts/experts.h"', "experts/policy may not include experts"),
    ],
)
def test_the_layering_check_refuses_just_what_goes_against_the_table(tmp_path, path, header, complaint):
    for folder in ("docs", "protocol", "kernels", "expertd", "gpuclient/text/chat", Path(path).parent):
        (tmp_path / folder).mkdir(parents=True, exist_ok=True)
    for kept in ("docs/architecture.md", "gpuclient/text/chat/conversation.h"):
        shutil.copy(ROOT / kept, tmp_path / kept)
    (tmp_path / path).write_text(f"#include {header}\n")
    result = subprocess.run([ROOT / ".ci/layering", tmp_path], capture_output=True, text=True)
    assert result.returncode == bool(complaint)
    assert (complaint or "") in result.stdout


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    names = [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]
    return {*names, *(f"{name}-1" for name in names if names.count(name) > 1)}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_troubleshooting_quotes_messages_that_the_programs_have():
    sources = (
        path for folder in ("protocol", "kernels", "expertd", "gpuclient") for path in (ROOT / folder).rglob("*.c")
    )
    text = re.sub(r'"\s+"', "", "".join(path.read_text() for path in sources))
    quotes = re.findall(r"^\| `([^`]+)`", (ROOT / "docs/troubleshooting.md").read_text(), re.MULTILINE)
    assert len(quotes) > 20
    assert [part for quote in quotes for part in quote.split("...") if part.strip() not in text] == []
