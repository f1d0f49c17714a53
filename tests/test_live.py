"""`watchstep play` in a real browser, which may reach nothing but the viewer on loopback."""

import io
import re
import signal
import socket
import subprocess
import sys
import time

import pytest
from PIL import Image
from test_viewers import CHROMIUM, count

import watchstep
from watchstep import viz


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


def test_playing_again_on_a_port_closes_the_earlier_viewer_and_bad_input_opens_none(exported):
    port = free_port()
    with pytest.raises(watchstep.InputError, match="Did you mean 'stones'"):
        watchstep.play(exported, "stone", port=port)
    first = watchstep.play(exported, port=port)
    with watchstep.play(exported, "stones", port=port) as second:
        assert first.closed.is_set() and second.server.get_host() == "127.0.0.1" and second.url in second._repr_html_()
    assert not second.thread.is_alive()


@pytest.mark.realtime
@pytest.mark.skipif(not CHROMIUM, reason="there is no chromium on PATH, and WATCHSTEP_CHROMIUM is not set")
def test_the_keys_steer_the_robot(exported, tmp_path):
    from playwright.sync_api import sync_playwright

    command = [sys.executable, "-m", "watchstep", "play", exported, "--terrain", "flat", "--port", str(free_port())]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server, sync_playwright() as playwright:
        try:
            url, elsewhere = re.search(r"http://127\.0\.0\.1:\d+", server.stdout.readline())[0], []
            browser = playwright.chromium.launch(executable_path=CHROMIUM, args=["--enable-unsafe-swiftshader"])
            page = browser.new_page(viewport={"width": 900, "height": 600})
            page.route(
                lambda to: not to.startswith(url), lambda route: (elsewhere.append(route.request.url), route.abort())
            )
            page.set_default_timeout(90_000)
            page.goto(url)

            def status(until):
                """Wait until the seconds and the heading on show are as wanted."""
                deadline = time.monotonic() + 90
                while not until(*(shown := [float(x) for x in pattern.search(line.inner_text()).groups()])):
                    assert time.monotonic() < deadline, line.inner_text()
                return shown

            pattern, line = re.compile(r"([\d.]+) s: .* heading (-?\d+)"), page.get_by_text("heading")
            assert abs(status(lambda seconds, heading: seconds > 1)[1]) < 15
            for key in "iijjm":
                page.keyboard.press(key)
            status(lambda seconds, heading: heading > 60)
            print(line.inner_text())
            picture = Image.open(io.BytesIO(page.screenshot(path=tmp_path / "page.png")))
            page.keyboard.press("x")
            page.get_by_role("button", name="Reset").click()
            status(lambda seconds, heading: abs(heading) < 15)
        finally:
            server.send_signal(signal.SIGINT)
    assert server.returncode == 0 and not elsewhere and count(picture, viz.PREDICTED) > 10
