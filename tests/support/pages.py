"""Looking at the dashboard. SCREENSHOTS=FOLDER keeps pictures."""

import os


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
