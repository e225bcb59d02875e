"""Headless Chromium, for looking at a report as a reader does."""

import contextlib
import os
import shutil

from environments import lacking
from selenium import webdriver
from selenium.webdriver.support.wait import WebDriverWait

_QUIET = (
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-dev-shm-usage",
)


@contextlib.contextmanager
def chromium():
    programs = [shutil.which("chromium") or shutil.which("google-chrome")]
    programs.append(shutil.which("chromedriver"))
    if not all(programs):
        lacking("Chromium is not on PATH (apt-get install chromium chromium-driver)")
    options = webdriver.ChromeOptions()
    options.binary_location = programs[0]
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    for flag in (*_QUIET, *["--no-sandbox"] * (os.geteuid() == 0)):
        options.add_argument(flag)
    with webdriver.Chrome(options, webdriver.ChromeService(programs[1])) as driver:
        yield driver


def show(driver, path, width=1200, height=900, theme="light"):
    size = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
    driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)
    set_theme(driver, theme)
    driver.get(path.as_uri())
    settle(driver)


def set_theme(driver, theme):
    features = [{"name": "prefers-color-scheme", "value": theme}]
    driver.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})


def settle(driver):
    """Wait until every chart in view is drawn."""
    script = """return [...document.querySelectorAll("canvas")].every((canvas) =>
        !canvas.checkVisibility() || canvas.getBoundingClientRect().top > innerHeight
        || canvas.getBoundingClientRect().bottom < 0 || Chart.getChart(canvas))"""
    WebDriverWait(driver, 60, 0.02).until(lambda _: driver.execute_script(script))
