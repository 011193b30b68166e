"""Runs the GPU checks on the simulator as a release of ROCm, and says which of them that release's bugs fail."""

from hva.runner.policy import SHIPPED

POLICIES = sorted(file.stem for file in SHIPPED.glob("mi*.csv"))

_RANGE, _MAP = "PointerGetAttributes_DeviceVsHost", "Vmm_Map_NoDeadlock_KernelInFlight"
_LEAK, _SHARED_LEAK = "Vmm_Reclaim_Cycles_InProcess", "Vmm_Reclaim_Cycles_CrossProcess"
_GROWTH, _EXPORTS = "growing_reservations_are_usable_at_once", "Ipc_Export_PeerImports_MultiProcess"
_COOPERATIVE = "Launch_Cooperative_AfterQueueReclaim"
RELEASES = {
    "6.4.0": {_RANGE, _MAP, _LEAK, _SHARED_LEAK},
    "6.4.4": {_RANGE, _MAP, _SHARED_LEAK},
    "7.0.0": {_RANGE, _MAP, _SHARED_LEAK, _GROWTH},
    "7.0.2": {_RANGE, _MAP, _SHARED_LEAK, _GROWTH},
    "7.1.1": {_RANGE, _MAP, _GROWTH},
    "7.2.4": {_RANGE, _MAP, _LEAK, _SHARED_LEAK, _GROWTH, _EXPORTS},
    "7.9.0": {_RANGE, _MAP, _LEAK, _SHARED_LEAK, _GROWTH, _EXPORTS},
    "7.10.0": {_RANGE, _MAP, _LEAK, _SHARED_LEAK, _GROWTH, _EXPORTS},
    "7.11.0": {_RANGE, _MAP, _LEAK, _SHARED_LEAK, _EXPORTS, _COOPERATIVE},
    "7.12.0": {_RANGE, _MAP, _LEAK, _SHARED_LEAK, _EXPORTS, _COOPERATIVE},
    "7.13.0": {_MAP, _EXPORTS, _COOPERATIVE},
    "7.14.0": {_EXPORTS, _COOPERATIVE, "Vmm_PosixFd_Export_Import", "Vmm_PosixFd_Import_D2D_Copy"},
}
# Where a map never returns while the kernel runs, the result is the same after any wait.
_IMPATIENT = """
    from hva import check
    from hva.checks.gpu import virtual
    from hva.drivers.gpu.sim import variants

    if variants.has("vmm-map-waits"):
        virtual._MAP_PATIENCE_S = 0.2

    @check(category="site/x")
    def nothing():
        pass
"""


def run_as(hva, rocm, policy, *flags):
    small = "--max-bytes", "4KiB", "--set", "rerun_failed=false", "--checks", hva.write("site.py", _IMPATIENT)
    chosen = "--backend", "sim-hip", "--vendor", policy, "--filter-category", "gpu/*"
    return hva(*chosen, *small, *flags, env={"HVA_SIM_MACHINE": f"rocm={rocm}"})


def failures_of(run):
    """Returns the checks that failed as a known bug, which must be all that failed."""
    assert all(run.checks[name]["note"] == "known failure" for name in run.with_status("fail")), run
    return run.with_status("fail")
