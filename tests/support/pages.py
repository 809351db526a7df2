"""Looking at the dashboard. SCREENSHOTS=FOLDER keeps pictures."""

import contextlib
import os

from playwright.sync_api import Error


def check_layout(page, name):
    for width in (1280, 390):
        page.set_viewport_size({"width": width, "height": 900})
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        for scheme in ("light", "dark") if "SCREENSHOTS" in os.environ else ():
            page.emulate_media(color_scheme=scheme)
            page.screenshot(
                path=f"{os.environ['SCREENSHOTS']}/{name}-{width}-{scheme}.png", full_page=True
            )


def row(page, name):
    return page.locator(f'#models [data-key="{name}"]')


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def sign_in(page, key):
    page.get_by_label("API key").fill(key)
    page.keyboard.press("Enter")


class PasswordPrompt:
    """The browser's own prompt in one tab. It is cancelled unless there is a `password` to type."""

    def __init__(self, page):
        self.password, self.count = None, 0
        self._session = page.context.new_cdp_session(page)
        self._session.on("Fetch.requestPaused", self._go_on)
        self._session.on("Fetch.authRequired", self._answer)
        self._session.send("Fetch.enable", {"handleAuthRequests": True})

    def _go_on(self, event):
        with contextlib.suppress(Error):  # the page has left
            self._session.send("Fetch.continueRequest", {"requestId": event["requestId"]})

    def _answer(self, event):
        self.count += 1
        answer = {"response": "CancelAuth"}
        if self.password:
            answer = {"response": "ProvideCredentials", "username": "", "password": self.password}
        self.password = None
        reply = {"requestId": event["requestId"], "authChallengeResponse": answer}
        self._session.send("Fetch.continueWithAuth", reply)
