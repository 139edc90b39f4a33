"""A Workbench on a page, as a user sees it."""

from playwright.sync_api import expect


class Bench:
    def __init__(self, area):
        self.area, self.find = area, area.locator
        controls = self.find(".ortlab-controls")
        self.status, self.error = controls.get_by_role("status"), controls.get_by_role("alert")

    def button(self, name):
        return self.area.get_by_role("button", name=name, exact=isinstance(name, str))

    def field(self, name):
        return self.area.get_by_label(name, exact=True)

    def enter(self, name, text):
        self.field(name).fill(text), self.field(name).press("Enter")

    def tab(self, name):
        self.area.get_by_role("tab", name=name).click()

    def train(self, until="finished"):
        self.button("Start").click()
        expect(self.status).to_contain_text(until)

    def download_script(self, path):
        self.tab("Code")
        with self.area.page.expect_download() as download:
            self.button("Download").click()
        download.value.save_as(path)
