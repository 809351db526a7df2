"""A file for --api-key-file, as PowerShell's `>` writes it."""

from tests.support.servers import llama


def test_a_key_file_in_utf_16_is_named_and_works_once_it_is_saved_again(serve, tmp_path):
    file = tmp_path / "keys.txt"
    file.write_text("its-own-key\n", encoding="utf-16")
    swapper = serve({"a": llama(flags=f"--api-key-file {file}")})
    headers = {"authorization": "Bearer its-own-key"}
    message = swapper.post("a", headers=headers).json()["error"]["message"]
    assert f'"{file}" is not UTF-8' in message
    file.write_text("its-own-key\n", encoding="utf-8")
    swapper.unload()
    assert swapper.chat("a", headers=headers).text
