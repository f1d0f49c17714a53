"""The 3D view and the explorers, and both in a real JupyterLab in a real browser, on loopback."""

import io
import os
import secrets
import shutil
import socket
import subprocess
import sys
import time

import nbformat
import numpy as np
import pytest
from PIL import Image, ImageColor

from watchstep import make_tile, viz
from watchstep.sim.mujoco.playback import walk
from watchstep.viz.replay import Replay

CHROMIUM = os.environ.get("WATCHSTEP_CHROMIUM") or shutil.which("chromium") or shutil.which("chromium-browser")
STAIRS = make_tile("stairs_up", 0.0)


@pytest.fixture(scope="module")
def episode(exported):
    return walk(exported, STAIRS, (0.6, 0, 0.2), seconds=3)


def count(picture, colour):
    return (abs(np.asarray(picture.convert("RGB"), int) - ImageColor.getrgb(colour)).max(-1) < 30).sum()


def test_a_replay_puts_the_patches_on_the_ground_that_the_policy_was_shown(episode):
    replay = Replay.of(episode, STAIRS)
    for frame in (100, 120, 140):
        shown, footholds = episode.inputs[frame]["heights"][0], episode.outputs[frame][1][0]
        rows, columns = np.rint(footholds / 0.05).astype(int).T + np.array([[24], [16]])
        patches = np.array([shown[i - 3 : i + 4, j - 3 : j + 4].ravel() for i, j in zip(rows, columns, strict=True)])
        assert (abs(replay.points[frame, ..., 2] - episode.qpos[frame, 2] - patches) < 0.02).mean() > 0.85
    assert replay.points[140, ..., 2].max() >= 0.2 and replay.ends[0, ..., 2].min() == pytest.approx(0.03, abs=0.015)


def test_the_page_is_whole_and_a_title_stays_text(episode, tmp_path):
    view = viz.View3D(episode, STAIRS, title="</script><img src=x>")
    page = view.save(tmp_path / "walk.html").read_text(encoding="utf-8")
    assert page.count("</script>") == 1 and "<img" not in page and "://" not in page.replace("///", "")
    assert view._repr_html_().count("<") == 2


def test_a_gif_moves_at_true_speed(episode, tmp_path):
    with Image.open(viz.save_gif(episode, STAIRS, tmp_path / "walk.gif", every=25)) as gif:
        assert (gif.n_frames, gif.info["duration"]) == (6, 500) and count(gif, viz.PREDICTED) > 50


def test_every_control_of_every_explorer_changes_its_picture(walking, pretrained, exported):
    explorers = [
        viz.explore.rollout(walking, pretrained, robot=1), viz.explore.command(exported),
        viz.explore.coverage(walking, 3), viz.explore.playground(exported, "flat"),
    ]  # fmt: skip
    for explorer in explorers:
        for name, control in reversed(explorer.controls.items()):
            if name == "difficulty":
                explorer.controls["terrain"].value = "boxes"
            before, control.value = explorer.png, "stones" if name == "terrain" else control.min
            assert explorer.png != before, name


@pytest.mark.slow
@pytest.mark.skipif(not CHROMIUM, reason="there is no chromium on PATH, and WATCHSTEP_CHROMIUM is not set")
def test_in_jupyterlab_a_slider_changes_the_figure_after_a_reload_too_and_the_3d_view_draws(exported, tmp_path):
    from playwright.sync_api import expect, sync_playwright

    cells = [
        "from watchstep import make_tile, viz\nfrom watchstep.sim.mujoco.playback import walk\n"
        f"path = {str(exported)!r}\nviz.use_style()\nviz.explore.command(path)",
        "tile = make_tile('stones')\nviz.View3D(walk(path, tile, seconds=3), tile)",
    ]
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python", "language": "python"}}
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)), metadata=kernel)
    nbformat.write(notebook, tmp_path / "look.ipynb")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port, token = free.getsockname()[1], secrets.token_hex()
    options = [
        "--ip=127.0.0.1", f"--port={port}", "--no-browser", "--allow-root", "--LabApp.news_url=None",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate", "--LabApp.extension_manager=readonly",
    ]  # fmt: skip
    homes = {f"JUPYTER{name}_DIR": str(tmp_path / name) for name in ("_CONFIG", "_DATA", "_RUNTIME")}
    environment = os.environ | homes | {"JUPYTER_TOKEN": token}
    server = subprocess.Popen([sys.executable, "-m", "jupyterlab", *options], cwd=tmp_path, env=environment)
    try:
        while server.poll() is None and not list((tmp_path / "_RUNTIME").glob("jpserver-*.json")):
            time.sleep(0.2)
        with sync_playwright() as playwright:
            page = playwright.chromium.launch(executable_path=CHROMIUM).new_page(
                viewport={"width": 1300, "height": 1400}
            )
            page.route(lambda url: not url.startswith(f"http://127.0.0.1:{port}/"), lambda route: route.abort())
            page.set_default_timeout(120_000)
            page.goto(f"http://127.0.0.1:{port}/lab/tree/look.ipynb?token={token}")
            page.get_by_text("| Idle").wait_for()
            page.get_by_role("menuitem", name="Run").click()
            page.get_by_text("Run All Cells", exact=True).click()

            picture = page.locator("img.widget-image")
            before = picture.get_attribute("src")
            page.locator(".noUi-handle").first.drag_to(page.get_by_text("forward (m/s)"))
            expect(picture).not_to_have_attribute("src", before, timeout=60_000)

            frame = page.frame_locator("iframe[title='3D view']")
            frame.locator("input").fill("10")
            early = Image.open(io.BytesIO(frame.locator("canvas").screenshot()))
            frame.locator("input").fill("60")
            late = Image.open(io.BytesIO(frame.locator("canvas").screenshot()))

            page.get_by_title("Save and create checkpoint").click()
            while "widget-view" not in (tmp_path / "look.ipynb").read_text(encoding="utf-8"):
                page.wait_for_timeout(200)
            page.reload()
            before = picture.screenshot()
            source = picture.get_attribute("src")
            page.locator(".noUi-handle").nth(1).drag_to(page.get_by_text("left (m/s)"))
            expect(picture).not_to_have_attribute("src", source, timeout=60_000)
            assert picture.screenshot() != before
            page.screenshot(path=tmp_path / "page.png")
        assert early.tobytes() != late.tobytes()
        assert all(count(late, colour) > 50 for colour in (viz.PREDICTED, "#009E73", "#0072B2", "#c9ced6"))
    finally:
        server.terminate()
        server.wait()


def test_a_video_moves_at_true_speed(exported, tmp_path):
    import av

    with av.open(viz.save_mp4(walk(exported, STAIRS, seconds=0.4), STAIRS, tmp_path / "walk.mp4")) as video:
        frames = list(video.decode())
    assert (len(frames), frames[-1].time) == (10, 0.36) and count(frames[-1].to_image(), viz.PREDICTED) > 20
