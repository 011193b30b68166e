from hva.machine.kfd import KFD_PROCESSES, amd_load
from hva.machine.system import process_name
from hva.model.occupancy import GpuLoad, GpuProcess
from support.sysfs import KFD, Tree


def test_an_amd_gpus_users_are_those_with_memory_on_any_of_its_partitions():
    tree = Tree()
    used, _ = tree.amd_gpu(partitions=2), tree.amd_gpu()
    tree.put(used.folder, gpu_busy_percent=88, mem_info_vram_used=5000)
    for number in (1, 2, 3):
        tree.put(f"{KFD}/{number}", gpu_id=100 + number)
    tree.put(f"{KFD_PROCESSES}/41", vram_101=1000, vram_102=3000, vram_103=0)
    tree.put(f"{KFD_PROCESSES}/42", vram_101=0, vram_102=0, vram_103=0)
    assert [amd_load(tree.root(), gpu) for gpu in tree.facts().topology.gpus] == [
        GpuLoad(percent=88, memory=5000, processes=(GpuProcess(41, 4000),)),
        GpuLoad(),
    ]


def test_a_process_is_named_only_where_its_pid_means_the_same_to_us():
    tree = Tree()
    tree.put("/proc/41", status="Name:\ttrain\nUmask:\t0022\nUid:\t0\t0\t0\t0")
    assert [process_name(tree.root(), pid) for pid in (41, 42)] == ["train (pid 41, root)", "pid 42"]
    tree.remove("/dev/kmsg")
    assert process_name(tree.root(), 41) == "the host's pid 41"
