import re

from tests.support.farm import ROOT, command

PAGES = [ROOT / "README.md", *ROOT.glob("docs/*.md")]


def test_the_python_example_runs(home):
    code = re.search(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.DOTALL)[1]
    done = command("-c", code, program="python")
    assert (done.returncode, "4 ok" in done.stdout) == (0, True), done.stderr


def test_every_link_leads_somewhere():
    links = [
        (page, *x)
        for page in PAGES
        for x in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text())
    ]
    assert links
    for page, name, anchor in links:
        target = page.parent / name if name else page
        headings = re.findall(r"(?m)^#+ (.*)", target.read_text())
        assert anchor in ["", *(h.lower().replace(" ", "-") for h in headings)], (
            page,
            name,
            anchor,
        )
