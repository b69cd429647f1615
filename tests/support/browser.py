"""A real Chromium, which can reach nothing but loopback."""

import shutil
from contextlib import contextmanager

from playwright.sync_api import sync_playwright

from tests.support.pythons import unavailable

# Otherwise Chromium calls its makers. No name resolves, so a page cannot call anyone either.
QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@contextmanager
def browser_page():
    program = shutil.which("chromium") or shutil.which("google-chrome")
    if not program:
        unavailable("needs chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=QUIET).new_page()
