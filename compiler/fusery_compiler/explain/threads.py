"""Each kernel's tasks, and how well a call could use many cores."""

from collections.abc import Mapping

from fusery.documents import Data
from fusery.options import Options
from fusery.sizes.effort import remembering
from fusery_compiler.driver import backend_of
from fusery_compiler.ir.plan import Launch, Plan
from fusery_compiler.ir.sharing import EQUAL_CORES, MIXED_CORES, Sharing


def describe_threads(
    plan: Plan, target: str, options: Options, choices: Mapping[str, Mapping[str, int]]
) -> Data:
    """`choices` has the kernels that are under the built-in schedule. The rest are left out."""
    launches = [step for step in (*plan.prepare, *plan.run) if isinstance(step, Launch)]
    at_load = sum(isinstance(step, Launch) for step in plan.prepare)
    devices = {launch.kernel: launch.device for launch in launches}
    with remembering():
        sharings = {
            name: backend_of(target, device).sharing(plan.kernels[name], options, choices[name])
            for name, device in devices.items()
            if name in choices
        }
    known = {n: found for n, each in enumerate(launches) if (found := sharings.get(each.kernel))}
    kernels: Data = {str(number): {"tasks": each.tasks} for number, each in known.items()}
    in_call = {number: each for number, each in known.items() if number >= at_load}
    call = Sharing(tuple(job for each in in_call.values() for job in each.jobs))
    if not (work := call.work):
        return {"kernels": kernels, "call": None}
    for number, each in in_call.items():
        kernels[str(number)]["share"] = each.work / work
    estimates = {
        "serial": call.serial_work / work,
        "busy_on_16": work / call.occupied(EQUAL_CORES),
        "busy_on_mixed": work / call.occupied(MIXED_CORES),
    }
    return {"kernels": kernels, "call": estimates}
