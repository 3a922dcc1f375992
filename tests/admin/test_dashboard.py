import pytest
from playwright.sync_api import expect, sync_playwright
from starlette.applications import Starlette
from starlette.responses import HTMLResponse
from starlette.routing import Mount, Route

from caudal.engine.keys import digest
from caudal.server.admin import AdminApp
from tests.admin.test_api import POLICY, TOKEN
from tests.support.processes import program

pytestmark = pytest.mark.parametrize("store", ["embedded"], indirect=True)
expect.set_options(timeout=30_000)


# For this module only: Playwright keeps an event loop running, which would break others' asyncio.run.
@pytest.fixture(scope="module")
def browser():
    chromium = program("chromium", "apt-get install chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def limiter(limiter_for):
    return limiter_for(POLICY)


@pytest.fixture
def url(limiter, serve):
    return serve(Starlette(routes=[Mount("/ops", AdminApp(limiter, TOKEN))])) + "/ops/"


@pytest.fixture
def page(browser, url):
    with browser.new_context(http_credentials={"username": "", "password": TOKEN}) as context:
        yield context.new_page()


def apply(page, action, **fields):
    page.select_option("[name=action]", action)
    for name, value in fields.items():
        field = page.locator(f"#change [name={name}]")
        field.select_option(value) if name == "plan" else field.fill(value)
    page.get_by_role("button", name="Apply").click()


def test_it_shows_traffic_as_it_comes_and_loads_nothing_from_outside(page, url, limiter):
    requests, complaints = [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: complaints.append(message.text))
    page.on("pageerror", lambda error: complaints.append(error.message))
    page.goto(url)
    expect(page.locator("#heavy")).to_contain_text("Nobody")
    for _ in range(13):
        limiter.admit("standard", client="acme")
    expect(page.locator("figure", has_text="standard").locator(".key")).to_have_text(["10 admitted", "3 refused"])
    expect(page.locator("#heavy td")).to_have_text(["client acme", "standard", "10 / 10", "60 s"])
    expect(page.locator("#health")).to_have_text("Store healthy")
    assert [request for request in requests if not request.startswith(url)] == complaints == []


def test_a_ceiling_can_be_raised_by_keyboard_alone(page, url, limiter):
    limiter.require("standard", client="acme", cost=10)
    page.goto(url)
    caller = page.get_by_role("button", name="client acme")
    caller.wait_for()

    def tab_to(target):
        for _ in range(15):
            page.keyboard.press("Tab")
            if target.evaluate("node => node === document.activeElement"):
                return
        pytest.fail(f"Tab never reaches {target}")

    tab_to(caller)
    limiter.require("keyed", key="later")
    expect(page.locator("#heavy tr")).to_have_count(2)  # a refresh must not lose the keyboard's place
    page.keyboard.press("Enter")
    expect(page.locator("#usage")).to_contain_text("10 / 10")
    tab_to(page.get_by_role("spinbutton", name="Ceiling"))
    page.keyboard.type("25\n")
    expect(page.locator("#usage")).to_contain_text("10 / 25")
    expect(page.locator("#changes")).to_contain_text("admin 127.0.0.1")
    assert limiter.admit("standard", client="acme").remaining == {"standard": 14}


def test_the_form_resets_plans_and_bans_and_explains_mistakes(page, url, limiter):
    limiter.require("standard", client="acme", cost=7)
    page.goto(url)
    page.get_by_role("button", name="client acme").click()
    apply(page, "reset")
    expect(page.locator("#usage")).to_contain_text("0 / 10")
    apply(page, "plan", plan="large")
    expect(page.locator("#usage")).to_contain_text("plan large")
    apply(page, "ban", duration="soon")
    expect(page.locator("#outcome")).to_contain_text("is not a duration")
    apply(page, "ban", duration="1h")
    expect(page.locator("#subject")).to_contain_text("banned")
    assert limiter.admit("standard", client="acme").retry_after == 3600
    apply(page, "unban")
    expect(page.locator("#subject")).not_to_contain_text("banned")


def test_an_address_can_be_banned_though_no_limit_counts_by_it(page, url, limiter):
    page.goto(url)
    page.locator("#lookup [name=ip]").fill("203.0.113.9")
    page.keyboard.press("Enter")
    apply(page, "ban")
    expect(page.locator("#outcome")).to_have_text("Done: not banned → banned.")
    assert limiter.admit("standard", client="acme", ip="203.0.113.9").refused_by == ("ban",)


def test_a_typed_api_key_gives_way_to_its_digest(page, url):
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.goto(url)
    page.locator("#lookup [name=key]").fill("sk-live-secret")
    page.keyboard.press("Enter")
    expect(page.locator("#subject")).to_contain_text(digest("sk-live-secret"))
    expect(page.locator("#lookup [name=key]")).to_have_value("")
    assert "sk-live" not in page.content() + " ".join(requests)


def test_a_callers_id_stays_text(page, url, limiter):
    markup = '"><img src=x onerror=alert(1)><b>bold</b>'
    limiter.grant("standard", 5, client=markup)
    limiter.require("standard", client=markup)
    page.goto(url)
    page.locator("#heavy button").click()
    expect(page.locator("bdi")).to_have_text([markup] * 3)
    assert page.locator("main img, main b").count() == 0


def test_another_site_can_neither_drive_it_nor_frame_it(page, url, limiter, serve):
    # As text/plain, this form's one field spells a JSON body.
    field = """<input name='{"subject": {"client": "acme' value='"}}'>"""
    html = (
        f'<iframe src="{url}"></iframe><form method=post enctype=text/plain action="{url}api/ban">{field}</form>'
    )
    other_site = serve(Starlette(routes=[Route("/", HTMLResponse(html))]))
    page.goto(url)
    expect(page.locator("#health")).to_have_text("Store healthy")

    page.goto(other_site)
    assert page.frames[1].locator("#health").count() == 0
    with page.expect_response(f"{url}api/ban") as answer:
        page.evaluate("document.forms[0].submit()")
    assert answer.value.status == 403  # not 401: the browser did send the password
    assert list(limiter.changes()) == []


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_text_has_enough_contrast(page, url, limiter, scheme):
    limiter.require("standard", client="acme")
    page.emulate_media(color_scheme=scheme)
    page.goto(url)
    page.locator("#heavy button").wait_for()
    page.locator("#health.good").wait_for()

    def luminance(selector, style):
        colour = page.locator(selector).first.evaluate(f"node => getComputedStyle(node).{style}")
        channels = [((int(value) / 255 + 0.055) / 1.055) ** 2.4 for value in colour[4:-1].split(",")]
        return 0.2126 * channels[0] + 0.7152 * channels[1] + 0.0722 * channels[2] + 0.05

    background = luminance(".card", "backgroundColor")
    assert (background > 0.5) == (scheme == "light")
    for selector in ("h2", "th", "bdi", "#health"):
        darker, lighter = sorted([background, luminance(selector, "color")])
        assert lighter / darker >= 4.5, selector
