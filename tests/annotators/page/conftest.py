import shutil
from contextlib import ExitStack

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.annotators.page.labeller import Labeller, write


@pytest.fixture(scope="module")
def browser():
    path = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    assert path, "This test needs Chromium or Chrome on the PATH."
    expect.set_options(timeout=90_000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=["--disable-gpu"])
        yield browser
        browser.close()


@pytest.fixture
def tab(browser):
    """A tab whose scripts must raise no error."""
    tab, errors = browser.new_page(viewport={"width": 800, "height": 640}), []
    tab.set_default_timeout(90_000)
    tab.on("pageerror", lambda error: errors.append(error))
    yield tab
    tab.close()
    assert errors == []


@pytest.fixture
def ann(tab, tmp_path):
    with ExitStack() as stack:
        yield Labeller(tab, write(tmp_path / "d"), stack)
