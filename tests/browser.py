"""Reading the reports: their data as it is written, or the page itself in Chromium, with no network."""

import base64
import contextlib
import io
import json
import re

import numpy as np
from PIL import Image
from support import tool


def listing(path):
    """The table of scans in a report."""
    return json.loads(re.search(r'id="listing">(.*?)</script>', path.read_text("utf-8"), re.S)[1])


def viewable(path):
    """How many scans of a report have slices."""
    return sum(bool(line["slices"]) for line in listing(path)["lines"])


@contextlib.contextmanager
def chromium():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=tool("chromium"))


@contextlib.contextmanager
def tab(browser):
    """A page that must raise no error and ask for nothing but files."""
    faults = []
    with browser.new_context(offline=True, viewport={"width": 1280, "height": 760}) as context:
        page = context.new_page()
        page.on("pageerror", faults.append)
        page.on("request", lambda request: request.url.startswith(("file:", "data:")) or faults.append(request.url))
        yield page
    assert not faults


def column(page, title):
    """The texts of a column, from top to bottom."""
    titles = page.locator("#scans th .title").all_text_contents()
    return page.locator(f"#scans td:nth-child({titles.index(title) + 1})").all_text_contents()


def open_row(page, number=0):
    page.locator("#scans tbody tr").nth(number).click()
    page.locator("#stack").wait_for()


def shown(page):
    """The viewer's main picture as (rows, columns, 3)."""
    png = base64.b64decode(page.locator("#stack").evaluate("canvas => canvas.toDataURL()").partition(",")[2])
    return np.asarray(Image.open(io.BytesIO(png)).convert("RGB")).astype(int)


def where(picture, colour):
    """The rows and the columns of the pixels that have this colour."""
    return np.nonzero(np.abs(picture - colour).max(axis=2) < 25)
