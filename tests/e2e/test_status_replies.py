"""What the command line makes of a status: for a user, and from a server of another version."""

from tests.support.servers import fake


def test_a_user_is_told_which_models_have_failed(serve):
    models = {name: {"cmd": "false ${PORT}"} for name in "ab"} | {"c": fake()}
    keys = ["admins-key", {"key": "kids-key", "role": "user"}]
    swapper = serve(models, apiKeys=keys, key="admins-key")
    for name in "ab":
        assert swapper.post(name).status_code == 502
    for command in (["status"], ["models", "list"]):
        lines = swapper.cli(*command, SWAPPER_API_KEY="kids-key").stdout.splitlines()
        assert [line for line in lines if "has failed" in line] == [
            f'Model "{name}" has failed. An admin can read the cause in the log.' for name in "ab"
        ]


def test_a_command_says_that_an_earlier_server_needs_a_restart(serve, release):
    old = serve({"a": fake()}, env=release)
    run = old.cli("status", PYTHONPATH="")
    assert (run.returncode, run.stdout) == (1, "")
    assert "is version 0.1.0" in run.stderr
    assert "restart the service" in run.stderr
    assert "Restart it to run version" in old.cli("doctor", PYTHONPATH="").stdout
