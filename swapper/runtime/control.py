"""Loading, resizing, unloading and planning, on request."""

from collections.abc import Iterable
from typing import Any

import anyio
from anyio.to_thread import run_sync

from swapper.config.types import Model
from swapper.engines import engine_for
from swapper.engines.base import Size
from swapper.errors import Refusal
from swapper.memory.budget import Setting
from swapper.memory.fit_warnings import shortfall
from swapper.memory.needs import need_of
from swapper.memory.plan import describe_plan
from swapper.runtime.calls import Call
from swapper.runtime.core import Runtime
from swapper.runtime.sizing import Sizing
from swapper.scheduling import messages


async def load(runtime: Runtime, model: Model) -> None:
    """Wait in line like any request, until the model is ready."""
    waiting, refusals = anyio.CancelScope(), []

    def interrupt(refusal: Refusal) -> None:
        refusals.append(refusal)
        waiting.cancel()

    call = Call(model.id, "load", interrupt=interrupt)
    with runtime.tracking(call, publish=False), waiting:
        async with runtime.lease(call):
            pass
    if refusals:
        raise refusals[0]


async def resize(runtime: Runtime, model: Model, options: Size) -> None:
    """Restart with these options after a drain. If they don't work, the old ones come back."""
    history = runtime.histories[model.id]
    before, sizing = history.sizing, Sizing(options)
    if sizing.applied_to(model) == before.applied_to(model):
        await load(runtime, model)
        return
    if not engine_for(model).can_resize:
        message = f'"{model.id}" does not run llama-server directly. Change its `cmd` instead.'
        raise Refusal("invalid_request", message)
    await _check_fit(runtime, sizing.applied_to(model))
    history.sizing = sizing
    history.previous_sizing, history.resize_failure = before, ""
    runtime.restart(model.id, "it is being resized")
    await load(runtime, model)
    if history.resize_failure:
        raise Refusal("model_failed", f"{history.resize_failure} It is back at its earlier size.")


async def _check_fit(runtime: Runtime, model: Model) -> None:
    accountant = runtime.accountant
    facts, budget = await accountant.examine(model), accountant.budget or {}
    need = need_of(model, facts, accountant.devices, budget).memory or {}
    if cause := shortfall(need, budget, accountant.taken):
        advice = (
            facts.estimator.advice(budget, ("--context", "--gpu-layers")) if facts.estimator else ""
        )
        message = f'"{model.id}" stays as it is, as that size does not fit: {cause}. {advice}'
        raise Refusal("model_never_fits", message.strip())


async def unload(runtime: Runtime, names: Iterable[str]) -> None:
    """Wait until their running replies have finished and they have stopped."""
    instances = [runtime.instances[name] for name in names if name in runtime.instances]
    for instance in instances:
        runtime.dispatch(messages.UnloadAsked(instance.model.id, "an unload was asked for"))
    for instance in instances:
        await instance.gone.wait()


async def plan(runtime: Runtime, only: str | None, setting: Setting) -> dict[str, Any]:
    accountant = runtime.accountant
    await accountant.refresh()
    models = [runtime.as_run(name) for name in runtime.config.models]
    examined = [(m, await accountant.examine(m, precise=m.id == only)) for m in models]
    return await run_sync(describe_plan, accountant, examined, only, setting)
