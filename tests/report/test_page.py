"""The page, in a real browser."""

import pytest
from playwright.sync_api import expect

from tests.support import HOSTILE
from tests.support.browser import browser_page


@pytest.fixture
def page(user):
    files = {f"pkg/part{i}/leaf{j}.py": "import pkg.shared" for i in range(25) for j in range(20)}
    files |= {
        f"pkg/part{i}/__init__.py": f"from . import {', '.join(f'leaf{j}' for j in range(20))}"
        for i in range(25)
    }
    files |= {
        "pkg/__init__.py": "".join(f"from . import part{i}\n" for i in range(25)),
        "pkg/shared.py": "",
    }
    files |= {
        "pkg/part24/leaf19.py": b"\n\nimport pandas",
        "main.py": "import pkg\ndef run(): pass",
    }
    user.write({**files, f"odd/{HOSTILE}": "", "odd/<!--<script>": ""}).build(
        include=("odd",), output="b.tar.gz"
    )
    user.bundle("inspect", "b.tar.gz", "--html", "page.html")
    with browser_page() as page:
        trouble = []
        for event in ("pageerror", "dialog"):
            page.on(event, lambda happening: trouble.append(happening))
        page.on(
            "request",
            lambda request: request.url.startswith("file:") or trouble.append(request.url),
        )
        page.goto((user.folder / "page.html").as_uri())
        yield page
        assert trouble == []


def test_at_500_modules_search_leads_to_why(page):
    assert 25 < page.locator("#graph g").count() < 100
    page.fill("#search", "NUMP")
    page.click("#found button")
    steps = page.locator("#why ul").first.locator("button")
    expect(steps).to_have_text(
        ["main:run", "main", "pkg", "pkg.part24", "pkg.part24.leaf19", "pandas", "numpy"]
    )
    expect(page.locator("#why")).to_contain_text("pkg/part24/leaf19.py:3 imports pandas")
    expect(page.locator("#graph .selected")).to_be_in_viewport()


def test_clicks_open_branches_and_names_stay_text(page):
    before = page.locator("#graph g").count()
    page.locator("#graph g", has_text="pkg.part9 ").locator(".more").click()
    assert page.locator("#graph g").count() == before + 20
    page.locator("#graph .name", has_text="onerror").click()
    expect(page.locator("#why")).to_contain_text("<img src=x onerror=alert(1)>")
    assert page.locator("img").count() == 0
