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
    """Wait until a link has been followed, and every chart in view is drawn."""
    driver.execute_async_script("requestAnimationFrame(() => setTimeout(arguments[0]))")
    script = """return [...document.querySelectorAll("canvas")].every((canvas) =>
        !canvas.checkVisibility() || canvas.getBoundingClientRect().top > innerHeight
        || canvas.getBoundingClientRect().bottom < 0 || Chart.getChart(canvas))"""
    WebDriverWait(driver, 60, 0.02).until(lambda _: driver.execute_script(script))


def faint_text(driver):
    """Each text whose contrast with what is behind it is under 4.5, as WCAG 2 reckons that."""
    script = """const often = { willReadFrequently: true };
        const pen = new OffscreenCanvas(1, 1).getContext("2d", often);
        const known = new Map();
        function luminance(colours) {
            if (known.has(`${colours}`)) return known.get(`${colours}`);
            for (pen.fillStyle of colours) pen.fillRect(0, 0, 1, 1);
            const [r, g, b] = [...pen.getImageData(0, 0, 1, 1).data].map((byte) => byte / 255)
                .map((c) => (c <= 0.04045 ? c / 12.92 : ((c + 0.055) / 1.055) ** 2.4));
            known.set(`${colours}`, 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05);
            return luminance(colours);
        }
        const behind = (part) =>
            part ? [...behind(part.parentElement), getComputedStyle(part).backgroundColor] : [];
        return [...document.querySelectorAll("main *")].flatMap((part) => {
            if (![...part.childNodes].some((node) => node.data?.trim())) return [];
            const ground = behind(part);
            const [a, b] = [ground, [...ground, getComputedStyle(part).color]].map(luminance);
            const contrast = Math.max(a / b, b / a);
            return contrast < 4.5 ? [[part.textContent, contrast]] : [];
        })"""
    return driver.execute_script(script)


def small_targets(driver):
    """The text of each link or control that is too low for a finger, as WCAG 2.2 has it."""
    script = """return [...document.querySelectorAll("a, button, select, summary, input")]
        .filter((part) => part.checkVisibility() && part.getBoundingClientRect().height < 24)
        .map((part) => part.textContent)"""
    return driver.execute_script(script)
