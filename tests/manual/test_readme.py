"""The README's examples run, and the manual's links lead somewhere."""

import os
import re
import shutil
import sys
from pathlib import Path

import pytest
from support import TOP, cli, manifest

README = (TOP / "README.md").read_text()
PAGES = [TOP / "README.md", *sorted(TOP.glob("docs/*.md"))]


def test_the_examples_run(tmp_path):
    """All but the commands that set up or run these tests, which `.ci/run` itself goes through."""
    shutil.copytree(TOP / "pipelines/example", (checkout := tmp_path / "top") / "pipelines/example")
    readme, before = README.replace("/tmp/", f"{tmp_path}/"), set(checkout.rglob("*"))
    script = "".join(re.findall(r"```sh\n(.*?)```", readme, re.DOTALL))
    script = re.sub(r"(?m)^(tools/run pytest|pip install).*|^tools/run ", "", script)
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    cli("-ec", script, program=["sh"], cwd=checkout, env=os.environ | {"PATH": path})
    assert manifest(tmp_path / "shapes")["written"] == 18
    (code,) = re.findall(r"```python\n(.*?)```", readme, re.DOTALL)
    printed = cli("-c", code, program=[sys.executable], cwd=checkout).stdout
    assert printed.splitlines() == re.findall(r"print\(.*\)  # (.*)", code)
    assert set(checkout.rglob("*")) == before


def test_the_readme_lists_every_page():
    assert set(re.findall(r"\(docs/(\S+?\.md)", README)) == {page.name for page in PAGES[1:]}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text().lower())
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]
