"""Fixtures for reports in headless Chromium, with no network. A file's tests share one browser."""

import os
import shutil
from contextlib import ExitStack

import pytest
from playwright.sync_api import sync_playwright


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")) and not os.environ.get("CI"):
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def visit(browser):
    complaints, requests = [], []

    def load(file, width=1300, **device):
        page = pages.enter_context(browser.new_page(offline=True, viewport={"width": width, "height": 900}, **device))
        page.set_default_timeout(120_000)
        page.on("console", lambda message: message.type == "error" and complaints.append(message.text))
        page.on("pageerror", lambda error: complaints.append(str(error)))
        page.on("request", lambda request: requests.append(request.url))
        page.goto(file.resolve().as_uri())
        page.evaluate("document.querySelectorAll('details.run').forEach((each) => (each.open = true))")
        page.wait_for_function("() => !document.querySelector('.plot:not(.drawn)')")
        return page

    with ExitStack() as pages:
        yield load
    assert not complaints
    assert len([url for url in requests if not url.startswith(("data:", "blob:"))]) == 1
