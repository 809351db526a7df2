"""What swapper takes systemd to do, held to systemd."""

from tests.machine.test_faults import variables_of
from tests.support.env_files import ENV_FILES


def test_environment_files_are_read_as_the_quick_tests_expect(fresh_system):
    for number, (text, expected) in enumerate(ENV_FILES.values()):
        fresh_system.write("/run/variables", text)
        sleep = f"sleep {1000 + number}"
        fresh_system.root(f"systemd-run -p Type=exec -p EnvironmentFile=/run/variables {sleep}")
        variables = variables_of(fresh_system, f"^/[a-z/]*{sleep}")
        assert {name: value for name, value in variables.items() if len(name) == 1} == expected
