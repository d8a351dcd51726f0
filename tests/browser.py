"""Pages in headless Chromium."""

import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager

import pytest


@contextmanager
def driven():
    """A browser to click in."""
    from playwright.sync_api import sync_playwright

    chromium = shutil.which("chromium") or pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-quic"])


def rendered(page, *flags):
    """The page's DOM after it has loaded and run its scripts."""
    chromium = shutil.which("chromium") or pytest.skip("Chromium is not installed")
    as_root = ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    quiet = (
        "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
        "--disable-component-update --disable-sync"
    )
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        command = [chromium, *quiet.split(), *as_root, f"--user-data-dir={profile}", *flags]
        command += ["--dump-dom", page.absolute().as_uri()]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout
