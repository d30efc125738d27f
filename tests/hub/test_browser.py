"""The console in Chromium."""

import threading

import pytest
from playwright.sync_api import expect, sync_playwright

from sedna_like.analyses import Regression
from sedna_like.data import load
from tests.support.cluster import tool
from tests.support.hubs import SITES
from tests.support.jobs import Adder, finish, rows
from tests.support.sites import write_site
from tests.support.waiting import PATIENCE_SECONDS

pytestmark = pytest.mark.slow
expect.set_options(timeout=1000 * PATIENCE_SECONDS)

MARKUP = "<img src=x id=made>`</code><b id=made>"
PHONE = {"width": 360, "height": 640}


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=tool("chromium"))


@pytest.fixture
def net(unstarted, http):
    return unstarted.start(http=http)


@pytest.fixture
def page(browser, net, http):
    """A page that must break no rule of its security policy, and ask only the hub for anything."""
    page, faults = browser.new_page(base_url=f"http://{http}"), []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda line: "Security Policy" in line.text and faults.append(line.text))
    page.on("request", lambda asked: http in asked.url or faults.append(asked.url))
    yield page
    page.close()
    assert not faults


def fits(page):
    return page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def test_an_update_leaves_the_reader_where_they_are(net, page):
    net.site("north")
    for job in ("old", "risk", "other"):
        net.submit(job)
    net.stop("old")
    page.set_viewport_size(PHONE)
    page.goto("/")
    page.locator("#site-north summary").click()
    page.locator("#search").fill("ri")
    page.evaluate("scrollTo(0, 120)")
    net.site("south")
    expect(page.locator("#site-south")).to_contain_text("online")
    expect(page.locator("#search")).to_be_focused()
    assert page.locator("#search").input_value() == "ri"
    assert page.get_by_text("Heart Rate").first.is_visible()
    assert page.evaluate("scrollY") == 120

    page.locator("#job-other .prose p").first.select_text()
    selected = page.evaluate("String(getSelection())")
    net.site("north").decide("other")
    net.submit("new")
    expect(page.locator("#job-new")).to_be_visible()
    assert page.evaluate("String(getSelection())") == selected
    page.evaluate("getSelection().empty()")
    expect(page.locator("#job-other")).not_to_contain_text(selected)

    page.locator("#open-risk").focus()
    net.stop("risk")
    expect(page.locator("#ended #open-risk")).to_be_focused()
    assert page.locator("#active tbody th").all_inner_texts() == ["new", "other"]


def test_the_page_says_when_the_hub_has_gone_and_recovers(net, page, http):
    net.submit()
    page.goto("/jobs/risk")
    expect(page.locator("#live")).to_have_text("Live")
    net.close()
    expect(page.get_by_role("alert")).to_contain_text("The hub has not answered since")
    expect(page.get_by_role("heading", level=1)).to_have_text("risk waiting")
    net.start(http=http).stop()
    expect(page).to_have_title("risk: stopped · net")
    expect(page.get_by_role("alert")).to_be_empty()


def test_the_curves_grow_and_the_report_opens_from_the_keyboard(net, page):
    may_go_on = threading.Event()

    class Held(Adder):
        def train(self, data, round_number=None):
            assert round_number < 3 or may_go_on.wait(PATIENCE_SECONDS)
            return super().train(data) | {MARKUP: 1.0}

    net.open(rounds=4)
    net.site("north").decide("risk", "running")
    workers = [net.worker(name, estimator=Held, valid=rows(1)) for name in SITES[:2]]
    page.goto("/")
    expect(page.locator("#job-risk")).to_contain_text("2 of 4")
    for key in ("Tab", "Enter", "Tab", "Enter"):  # Skip to the content, and open the first job.
        page.keyboard.press(key)
    early = page.get_by_alt_text("Chart: step").get_attribute(
        "src", timeout=1000 * PATIENCE_SECONDS
    )
    expect(page.locator("#site-north")).to_contain_text("north is at work")
    may_go_on.set()
    finish(*workers)
    expect(page.get_by_alt_text("Chart: step")).not_to_have_attribute("src", early)
    page.get_by_role("link", name="Open the report").press("Enter")
    expect(page.get_by_role("heading", name="Who took part")).to_be_visible()
    assert page.evaluate("[...document.images].every((image) => image.naturalWidth)")
    assert MARKUP in page.inner_text("main")
    assert not page.locator("#made").count()
    page.set_viewport_size(PHONE)
    assert fits(page)


def test_an_analysis_shows_its_result(net, page):
    net.open(analysis="regression", sites=SITES)
    page.goto("/jobs/risk")
    for seed, name in enumerate(SITES):
        data = load(
            write_site(net.folder / name, seed=seed).path / "heart.csv", label="ill", ignore="id"
        )
        net.worker(name, estimator=Regression(), data=data)
    expect(page.get_by_alt_text("Chart: Coefficient")).to_be_visible()
    expect(page.get_by_role("cell", name="pulse")).to_be_visible()


def test_a_sites_text_stays_text_and_long_names_fit_a_phone_in_both_schemes(net, page):
    name = "w" * 63
    net.site("north", columns=[MARKUP, "x" * 300])
    net.submit(name)
    net.site("north").decide(name, "refused", MARKUP + "x" * 200)
    page.set_viewport_size(PHONE)
    for path in ("/", f"/jobs/{name}", f"/jobs/{MARKUP.replace('/', '')}"):
        page.goto(path)
        page.evaluate("document.querySelectorAll('details').forEach((each) => each.open = true)")
        expect(page.locator("main")).to_contain_text("<img src=x id=made>")
        assert not page.locator("#made").count()
        assert fits(page), path
    for scheme, colour in (("light", "rgb(244, 246, 248)"), ("dark", "rgb(11, 14, 18)")):
        page.emulate_media(color_scheme=scheme)
        expect(page.locator("body")).to_have_css("background-color", colour)
