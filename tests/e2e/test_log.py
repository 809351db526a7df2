"""The log says what happened to a request."""

from tests.support.servers import fake, llama, system, user, wait_until


def test_a_models_own_error_is_logged_as_that_and_without_the_prompt(serve, tmp_path):
    (tmp_path / "t").write_text(
        "{% for m in messages %}{% if 'bad' in m.content %}{{ raise_exception('No such talk.') }}"
        "{% endif %}{{ m.content }}{% endfor %}"
    )
    swapper = serve({"a": llama(flags=f"--chat-template-file {tmp_path / 't'}")})
    call = {"id": "c", "type": "function", "function": {"name": "f", "arguments": "my secret"}}
    failures = {
        r"request \(30\d\d tokens\) exceeds the available context": [user("x" * 3000)],
        "No such talk": [system("bad"), user("Hi")],
        "": [user([{"type": "my secret"}]), {"role": "assistant", "tool_calls": [call]}],
    }
    for words, messages in failures.items():
        status = swapper.post("a", messages).status_code
        request = swapper.last_request()
        assert (request["error"], request["cache"]) == (f"upstream_{status // 100}xx", None)
        swapper.wait_for_log(f"WARN  a: .* {status} {request['error']} .*the model said: {words}")
    assert ("cache miss" in swapper.log, "secret" in swapper.log) == (False, False)


def test_an_unknown_model_is_named(serve):
    swapper = serve({"a": fake()})
    swapper.post("gpt-9\nmini")
    swapper.wait_for_log(r'404 model_not_found: There is no model "gpt-9\\nmini"')


def test_a_slow_request_says_what_it_waited_behind(serve, threads, gate):
    swapper = serve({"busy": fake(), "a": llama()})
    with swapper.stream("busy", gate=str(gate)) as stream:
        waiting = threads.submit(swapper.chat, "a", "x" * 1500, max_tokens=200)
        wait_until(lambda: any(r["seconds"] > 0.5 for r in swapper.status()["queue"]))
        gate.touch()
        stream.rest()
    waiting.result()
    behind = r'\(waiting for "busy" to finish 1 reply\)'
    swapper.wait_for_log(rf"a: .* queue [\d.]+ m?s {behind}, .*prompt \d.*, generation \d")
