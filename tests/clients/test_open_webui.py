"""Real Open WebUI in a browser, connected to swapper as to Ollama."""

import pytest
from playwright.sync_api import expect

from tests.support.servers import ROOT, Bare, llama

PROGRAM = ROOT / ".local/open-webui/bin/open-webui"
OFF = ("OPENAI_API", "VERSION_UPDATE_CHECK", "EVALUATION_ARENA_MODELS")


@pytest.mark.timeout(600)
def test_it_lists_the_models_and_chats(serve, browser, tmp_path, monkeypatch):
    monkeypatch.setattr("tests.support.servers.PATIENCE", 400)
    monkeypatch.chdir(tmp_path)
    flags = "-c 8192 -n 24 --temp 0"
    swapper = serve({"smol": llama("smollm2-135m", flags), "tiny": llama(flags=flags)})
    env = {f"ENABLE_{name}": "false" for name in OFF} | {
        "OLLAMA_BASE_URL": f"{swapper.url}/ollama",
        "DEFAULT_MODELS": "smol",
        # It offers its own tools to every model, which Ollama too refuses for one that has none.
        "DEFAULT_MODEL_METADATA": '{"capabilities": {"builtin_tools": false}}',
        "DATA_DIR": str(tmp_path),
        "WEBUI_AUTH": "false",
        "OFFLINE_MODE": "true",
        "RAG_EMBEDDING_ENGINE": "ollama",
    }
    web = Bare(f"{PROGRAM} serve --host 127.0.0.1 --port ${{PORT}}", env)
    try:
        web.ready()
        with browser.new_page() as page:
            page.set_default_timeout(120_000)
            page.goto(web.url)
            page.get_by_role("button", name="Okay, Let's Go!").click()
            page.get_by_role("button", name="Selected model").click()
            expect(page.get_by_role("option")).to_have_count(2)
            page.keyboard.press("Escape")
            page.locator("#chat-input").fill("What is the capital of France?")
            page.keyboard.press("Enter")
            expect(page.locator("#response-content-container")).to_contain_text(
                "Paris", timeout=200_000
            )
            swapper.wait_for_log("smol: /ollama/api/chat 200 in")
    finally:
        web.close()
