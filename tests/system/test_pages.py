"""The web pages, in Chromium. With FUSERY_SCREENSHOTS set to a folder, each is saved there."""

import os
import re
import shutil
from dataclasses import dataclass

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright

import fusery as fy
from fusery import schedule as fs
from fusery.service import calls
from fusery_registry.access.tokens import open_tokens
from tests.deployments import Site, faults
from tests.networks import affine
from tests.servers import Fusery

pytestmark = pytest.mark.skipif(
    not shutil.which("chromium"), reason="install Debian's chromium, as .ci/run does"
)

MARKUP = "<img src=x onerror=alert(1)>"
TAG = "search/ranker:prod"


@dataclass
class Contents:
    site: Site
    client: fy.Client
    tokens: dict
    builds: list


def ranker(rows):
    w, b = np.ones((16, 16), np.float32), np.ones(16, np.float32)

    def scores(x):
        hidden = np.exp(x @ w + b)
        return hidden / hidden.sum(-1, keepdims=True)

    return fy.trace(scores, fy.Spec((rows, 16)))


@pytest.fixture(scope="module")
def contents(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pages")
    ask = open_tokens(folder / "data").ask
    holders = {"alice": ("admin", None), MARKUP: ("admin", None), "ads": ("read", "ads")}
    tokens = {
        name: ask(calls.CreateToken(name, *rights))["token"] for name, rights in holders.items()
    }
    with Fusery("serve", folder, settings=faults(folder)) as service:
        client = fy.Client(service.url, tokens["alice"])
        builds = [client.compile(ranker(8)), client.compile(ranker(8), ["host", "aarch64"])]
        for build in builds:
            client.tag(TAG, build)
        client.rollback(TAG)
        yield Contents(Site(service, service, token=tokens["alice"]), client, tokens, builds)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        expect.set_options(timeout=30_000)
        offline = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=[offline])


@pytest.fixture
def page(browser, contents):
    """Signed in. It fails the test on a script's error, or a request to any other place."""
    url, complaints = contents.site.api.url, []
    with browser.new_context(base_url=url) as context:
        context.set_default_timeout(60_000)
        page = context.new_page()
        page.on("pageerror", lambda error: complaints.append(error))
        page.on("dialog", lambda dialog: complaints.append(dialog))
        page.on("request", lambda sent: sent.url.startswith(url) or complaints.append(sent))
        page.on("console", lambda said: "Policy" in said.text and complaints.append(said.text))
        context.request.post("/sign-in", form={"token": contents.tokens["alice"]}, max_redirects=0)
        yield page
    assert not complaints


def shows(page, name):
    """Nothing may stick out sideways, even on a phone."""
    for width in (390, 1280):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        if folder := os.environ.get("FUSERY_SCREENSHOTS"):
            page.screenshot(path=f"{folder}/{name}-{width}.png", full_page=True)


def enter(page, label, text):
    page.get_by_label(label, exact=True).fill(text)
    with page.expect_navigation():
        page.keyboard.press("Enter")


def test_signing_in_returns_to_the_page_and_shows_only_one_s_project(page, contents):
    page.goto("/")
    expect(page.locator("#releases")).to_contain_text(TAG)
    page.get_by_role("button", name="Sign out").click()
    assert page.goto("/?q=ranker").status == 401
    enter(page, "Token", "fy_wrong")
    expect(page.locator("main")).to_contain_text("unknown or revoked")
    shows(page, "sign-in")
    enter(page, "Token", contents.tokens["ads"])
    expect(page.locator("h1")).to_contain_text("ranker")
    expect(page.locator("#releases")).to_contain_text("No tag matches")
    enter(page, "Search", contents.builds[0].id[:12])
    expect(page.locator("#releases")).to_contain_text("No tag matches")
    assert page.goto(f"/tags/{TAG}").status == 403
    shows(page, "forbidden")
    assert page.goto("/nowhere").status == 404
    expect(page.locator("h1")).to_have_text("Not found")


def test_search_by_name_target_and_digest(page, contents):
    first, second = contents.builds
    kernel = first.variants[0].artifact().manifest.kernels[0].hash
    page.goto("/")
    shows(page, "search")
    for query, section, found in [
        ("RANK", "#releases", TAG),
        ("aarch", "#builds", second.id[:12]),
        (first.variants[0].graph_hash[:12], "#builds", first.id[:12]),
        (kernel, "#builds", first.id[:12]),
        (second.id, "h1", f"Build {second.id[:12]}"),
    ]:
        enter(page, "Search", query)
        expect(page.locator(section)).to_contain_text(found)


def test_from_a_tag_s_history_to_the_code_of_a_kernel(page, contents):
    manifest = contents.builds[0].variants[0].artifact().manifest
    (key,) = contents.client.connection.ask(calls.GetKeys())["keys"]
    page.goto(f"/tags/{TAG}")
    expect(page.locator("#history .state")).to_have_text(["rollback", "tag", "tag"])
    expect(page.locator("#history")).to_contain_text("alice")
    shows(page, "tag")
    page.locator("dd a").first.click()
    expect(page.locator("#shapes")).to_contain_text("f32[8,16]")
    shows(page, "release")

    page.locator("dd a").first.click()
    expect(page.locator("#signature")).to_have_text(f"valid Ed25519 key {key}")
    expect(page.locator("#graph svg")).to_contain_text("matmul")
    expect(page.locator("#kernels tbody tr")).to_have_count(len(manifest.kernels))
    page.get_by_label("Show all of it").check()
    assert page.locator(".picture").evaluate("box => box.scrollHeight <= box.clientHeight")
    shows(page, "build")
    page.locator("#kernels a").first.click()
    expect(page.locator("#listing")).to_contain_text("fusery.")
    page.get_by_label("Kernel").select_option(index=1)
    page.wait_for_url(re.compile("stage=fusery&kernel="))
    page.get_by_role("link", name="llvm", exact=True).click()
    expect(page.locator("#listing")).to_contain_text("define")
    shows(page, "stages")
    page.get_by_role("link", name="linalg", exact=True).click()
    page.get_by_label("Show what the stage changed").click()
    expect(page.locator("#listing .added").first).to_be_visible()
    shows(page, "diff")


def test_jobs_appear_and_can_be_cancelled_without_a_reload(page, contents):
    page.goto("/jobs")
    expect(page.locator("#active")).to_contain_text("Nothing is running")
    job, _ = contents.site.hold()
    expect(page.locator("#active .state")).to_have_text("running")
    shows(page, "jobs")
    page.locator("#active a").click()
    page.get_by_role("button", name="Cancel job").click()
    expect(page.locator("#state")).to_have_text("cancelled")
    contents.site.release()
    assert job.state == "failed"


def test_a_tuning_run_is_plotted(page, contents):
    sizes = fs.define(
        lambda root: fs.tile(fs.match(root, "linalg.matmul"), [fs.knob("size", [1, 2, -1, 4])])
    )
    graph = fy.trace(np.matmul, fy.Spec((8, 16)), fy.Spec((16, 16)))
    result = contents.client.tune(graph, 600, schedule=sizes)
    junk = {"type": "candidate_stop", "kernel": result.kernels[0].kernel, "status": "ok"}
    contents.client.connection.ask(calls.AddEvent(result.job, junk))
    page.goto("/jobs")
    page.locator("#tunings a").first.click()
    expect(page.locator(".plot circle")).to_have_count(3)
    expect(page.locator(".plot .miss")).to_have_count(1)
    dots = page.locator(".plot circle").all()
    lowest = max(dots, key=lambda dot: float(dot.get_attribute("cy")))
    best = min(trial.score for trial in result.trials if trial.status == "ok")
    assert f": {best:.3f}" in lowest.locator("..").text_content()
    shows(page, "tuning")


def test_names_stay_text(page, contents):
    client = fy.Client(contents.site.api.url, contents.tokens[MARKUP])
    build = client.compile(affine(7, names=(MARKUP, "w", "b")))
    release = client.tag("names:prod", build)
    client.revoke(build, reason=MARKUP)
    paths = ["/", f'/?q=">{MARKUP}', "/tags/names:prod", f"/tags/{MARKUP}"]
    for path in (*paths, f"/releases/{release.reference}", f"/builds/{build.id}"):
        page.goto(path)
        expect(page.locator("main")).to_contain_text(MARKUP)
        expect(page.locator("img[onerror]")).to_have_count(0)
    expect(page.locator("main .banner")).to_contain_text("Revoked")
