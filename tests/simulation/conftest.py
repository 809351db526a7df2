import pytest

from tests.simulation import virtual_time
from tests.simulation.in_process import isolated, serving, write_config
from tests.simulation.machine import FakeMachine, MachineWatcher
from tests.simulation.world import command


@pytest.fixture
def simulated(tmp_path):
    """Runs an async function with a swapper that has one model, and with its machine."""

    def run(story, speeds, model=None, **config):
        (tmp_path / "ram").mkdir()
        folders = {"dir": str(tmp_path / "disk"), "memoryDir": str(tmp_path / "ram")}
        models = {"a": {"cmd": command("small", "tiny-a"), **(model or {})}}
        write_config(tmp_path / "swapper.yaml", {"models": models, "snapshots": folders, **config})

        async def main():
            machine = FakeMachine(lambda _: speeds, MachineWatcher())
            async with serving(tmp_path / "swapper.yaml", machine, []) as swapper:
                await story(swapper, machine)
                assert swapper.runtime.status().totals.faults == 0

        with isolated(tmp_path):
            virtual_time.run(main)

    return run
