"""The report of a history, open in a browser."""

import json

import browser
from nights import store

from truestep.cli import main


class Page:
    def __init__(self, driver, folder):
        self.driver, self.folder = driver, folder

    def after(self, *runs):
        store(self.folder, *runs)
        assert main(["report", str(self.folder)]) == 0
        browser.show(self.driver, self.folder / "report.html")

    def of(self, results, **view):
        """The report of one results file."""
        (self.folder / "report.json").write_text(json.dumps(results))
        assert main(["report", str(self.folder / "report.json")]) == 0
        browser.show(self.driver, self.folder / "report.html", **view)

    def find(self, selector):
        return self.driver.find_element("xpath" if selector[0] == "/" else "css selector", selector)

    def __getitem__(self, selector):
        return self.find(selector).text

    def every(self, selector):
        """The text of each such element that can be seen."""
        script = """return [...document.querySelectorAll(arguments[0])]
            .filter((part) => part.checkVisibility()).map((part) => part.innerText.trim())"""
        return self.driver.execute_script(script, selector)

    def click(self, selector):
        self.find(selector).click()
        browser.settle(self.driver)

    def follow(self, fragment):
        """As from a message: in a page that is loaded anew."""
        self.driver.get("about:blank")
        self.driver.get((self.folder / "report.html").as_uri() + fragment)
        browser.settle(self.driver)

    def has_green(self, selector):
        script = """const probe = document.body.appendChild(document.createElement("i"));
            probe.style.color = "var(--good)";
            return [arguments[0], ...arguments[0].querySelectorAll("span, a")]
                .some((part) => getComputedStyle(part).color === getComputedStyle(probe).color)"""
        return self.driver.execute_script(script, self.find(selector))

    @property
    def is_green(self):
        script = """const tone = (name) => getComputedStyle(arguments[0]).getPropertyValue(name);
            return tone("--tone") === tone("--good")"""
        return self.driver.execute_script(script, self.find("header"))
