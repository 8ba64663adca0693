"""A sandbox's page in Chromium: opened from the panel, and kept apart from Jupyter and from other hosts."""

import socket
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect

from kernel_provisioner import Sandbox
from tests.browser.lab import WAIT
from tests.browser.panel import Panel
from tests.gates.ports.clients import SERVER, is_listening

PAGES = {
    "empty": ([], "<title>Guest</title>"),
    "cookies": ([("Set-Cookie", "header=1; Domain=localhost; Path=/")], "<title>Guest</title>"),
    "worker.js": ([("Content-Type", "text/javascript")], ""),
}
SERVE = f"{SERVER}\npages.update({PAGES}); serve(8000)"
ECHO = """() => new Promise((resolve, reject) => {
  const socket = new WebSocket(`ws://${location.host}/socket`);
  socket.onopen = () => socket.send('hello');
  socket.onmessage = event => resolve(event.data);
  socket.onerror = reject;
})"""
LOADS = """url => {
  const failed = tag => new Promise(resolve => {
    const node = Object.assign(document.createElement(tag), {src: `${url}/${tag}`});
    node.onload = node.onerror = resolve;
    document.body.append(node);
  });
  const socket = new Promise(resolve => new WebSocket(`${url.replace('http', 'ws')}/ws`).onerror = resolve);
  const fetched = fetch(`${url}/fetch`, {mode: 'no-cors'});
  return Promise.allSettled([fetched, socket, ...['img', 'script'].map(failed)]);
}"""
CALL = """async port => {
  const peer = new RTCPeerConnection({iceServers: [{urls: `stun:127.0.0.1:${port}`}]});
  peer.createDataChannel('');
  await peer.setLocalDescription();
}"""


def test_the_panel_lists_opens_and_closes_a_port(lab, page):
    lab.configure(ports=[8000])
    notebook = lab.create(page, [f"{SERVE}; serve(8001); serve(0); import time; time.sleep(0.2)"])
    expect(notebook.run(0)).to_contain_text("port 8000, inside the sandbox. Open it under Ports")
    panel = Panel(page).open()
    ports = panel.fact("Ports").get_by_role("listitem")
    expect(ports).to_have_text(["8000kernel", "8001kernelnot allowed", "Show 1 with high numbers"])

    panel.button("Open port 8001").click()
    expect(panel.dialog).to_contain_text("`ports = [8000, 8001]` in ")
    panel.answer("Close")

    with page.context.expect_page() as opened:
        panel.button("Open port 8000").click()
    tab = opened.value
    expect(tab.locator("body")).to_contain_text('"uri": "/"')
    assert urlsplit(tab.url).hostname.endswith(".localhost") and urlsplit(tab.url).path == "/"
    assert page.context.cookies(lab.url) and "Cookie" not in tab.locator("body").inner_text()
    assert tab.evaluate("[window.opener, document.referrer, document.cookie]") == [None, "", ""]
    assert tab.evaluate(ECHO) == "hello"

    panel.button("Close port 8000").click()
    expect(ports.first).to_have_text("8000kernel")
    assert not is_listening(tab.url, "127.0.0.1")

    # As for a browser on another machine, which reaches only Jupyter's port through a tunnel.
    page.route("**/.jupyter-sandbox/probe", lambda route: route.abort())
    panel.button("Open port 8000").click()
    expect(panel.dialog).to_contain_text("If you use an SSH tunnel")
    expect(ports.first).to_have_text("8000kernel")


@pytest.fixture(scope="module")
def site(sandbox_home):
    with Sandbox(ports=[8000]) as box:
        assert box.run(SERVE).ok
        yield box.forward(8000).browser_url


def test_a_page_sets_no_cookie_for_another_host(site, page):
    page.goto(f"{site}page/cookies")
    page.evaluate("document.cookie = 'script=1; Domain=localhost; Path=/'")
    found = {each["name"]: each["domain"] for each in page.context.cookies()}
    assert found == dict.fromkeys(["header", "jupyter-sandbox-token"], urlsplit(site).hostname)


def test_a_page_installs_no_service_worker(site, page):
    page.goto(f"{site}page/empty")
    outcome = page.evaluate("navigator.serviceWorker.register('worker.js').then(() => 'installed', String)")
    assert "403" in outcome


def test_a_page_reaches_no_other_host(site, page, markers):
    page.goto(f"{site}page/empty")
    # Other browsers have only the content security policy, so that must stop each load by itself.
    page.evaluate(
        "document.onsecuritypolicyviolation = event => fired[event.blockedURI.split('/').pop()] = 1; 0"
    )
    page.evaluate(LOADS, markers.url)
    page.wait_for_function("Object.keys(fired).sort().join() === 'fetch,img,script,ws'")
    assert page.evaluate("fetch('/own').then(answer => answer.status)") == 200
    assert markers.requested == set()


def test_in_chromium_a_page_can_neither_navigate_away_nor_use_webrtc(site, page, markers):
    with socket.socket(type=socket.SOCK_DGRAM) as guests, socket.socket(type=socket.SOCK_DGRAM) as control:
        for each in guests, control:
            each.bind(("127.0.0.1", 0))
        page.goto(f"{site}page/empty")
        page.evaluate(CALL, guests.getsockname()[1])
        other = page.context.new_page()
        other.goto(f"{markers.url}/control")
        other.evaluate(CALL, control.getsockname()[1])
        control.settimeout(WAIT)
        assert control.recv(100)
        with pytest.raises(BlockingIOError):
            guests.recv(100, socket.MSG_DONTWAIT)
    with page.expect_event("framenavigated"):
        page.evaluate("url => setTimeout(() => location = url)", f"{markers.url}/away")
    assert "away" not in markers.requested
