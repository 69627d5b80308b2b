"""The example page in headless Chromium, with its imitation of a microphone. Run with `pytest -m browser`."""

import runpy
import shutil

import pytest

from tests.helpers import ROOT

pytestmark = pytest.mark.browser

FLAGS = ["--use-fake-device-for-media-stream", "--use-fake-ui-for-media-stream", "--disable-background-networking"]
IS_PLAYING = "[...document.querySelectorAll('#spoken audio')].some(audio => audio.currentTime > 0.3 && !audio.ended)"


def test_a_recording_is_answered_in_text_and_sound(model, processor, tmp_path, monkeypatch):
    monkeypatch.setenv("GRADIO_ANALYTICS_ENABLED", "False")
    monkeypatch.setenv("GRADIO_TEMP_DIR", str(tmp_path))
    pytest.importorskip("gradio")
    playwright = pytest.importorskip("playwright.sync_api")
    if (chromium := shutil.which("chromium")) is None or shutil.which("ffmpeg") is None:
        pytest.skip("needs chromium and ffmpeg on PATH")
    asked, stream = [], model.stream
    monkeypatch.setattr(model, "stream", lambda **inputs: asked.append(inputs) or stream(**inputs))
    limits = {"max_new_tokens": 8, "talker_max_new_tokens": 40, "talker_min_new_tokens": 40}
    blocks = runpy.run_path(str(ROOT / "examples/talk.py"))["page"](model, processor, **limits)
    url = blocks.launch(server_name="127.0.0.1", share=False, prevent_thread_lock=True, quiet=True)[1]

    def expect_reply(number):
        page.get_by_role("button", name="Send").click()
        page.wait_for_function(IS_PLAYING)
        ids = model.generate_text(**asked[number])[0, -8:]
        playwright.expect(page.get_by_label("Reply")).to_have_value(processor.decode(ids, skip_special_tokens=True))
        page.wait_for_function("document.querySelector('#spoken audio').ended")
        assert page.evaluate("document.querySelector('#spoken audio').currentTime") == pytest.approx(3.1, abs=0.5)

    try:
        with playwright.sync_playwright() as driver:
            page = driver.chromium.launch(executable_path=chromium, args=FLAGS).new_page()
            page.route(lambda address: not address.startswith(url), lambda route: route.abort())
            page.goto(url)
            page.get_by_role("button", name="Record", exact=True).click()
            page.wait_for_timeout(1500)
            page.locator(".stop-button").first.click()
            page.get_by_label("Play", exact=True).first.wait_for()
            try:
                expect_reply(0)
            finally:
                page.screenshot(path=tmp_path / "page.png")
            assert asked[0]["input_features"].shape[2] > 50
            page.get_by_label("Or type").fill("And now?")
            expect_reply(1)
            assert asked[1]["input_ids"].shape[1] > asked[0]["input_ids"].shape[1]  # it remembers the first turn
    finally:
        blocks.close()
