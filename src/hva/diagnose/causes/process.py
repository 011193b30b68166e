"""Causes in what a job inherits: limits, permissions and variables."""

from hva.diagnose.table import Cause

TITLE = "The job's limits and settings"
CAUSES = (
    Cause(
        "memlock-low",
        "The locked-memory limit is low",
        symptoms="`ibv_reg_mr` or `ibv_create_cq` fails with ENOMEM as NCCL starts, while perftest's small buffers "
        "pass.",
        remedy="make memlock unlimited where the job starts: limits.conf and a new login, LimitMEMLOCK=infinity for"
        " slurmd, or docker --ulimit memlock=-1",
    ),
    Cause(
        "open-files-low",
        "The limit on open files is low",
        symptoms="`Too many open files` from `accept` or `socket` as NCCL starts on more nodes, or from a data loader.",
        remedy="raise it to 65536 or more where the job starts: `ulimit -n`, nofile in limits.conf, LimitNOFILE for "
        "slurmd, or docker --ulimit nofile",
    ),
    Cause(
        "thread-limit-low",
        "The limit on processes and threads is low",
        symptoms="`pthread_create` or `fork` fails with EAGAIN, `Resource temporarily unavailable`.",
        remedy="raise it to 16384 or more: `ulimit -u` or nproc in limits.conf; for pids.max, TasksMax in systemd, "
        "docker --pids-limit, or the kubelet's podPidsLimit",
    ),
    Cause(
        "memory-limit-low",
        "The job's address space or memory is limited",
        symptoms="`out of memory` from the first GPU call although the GPUs are empty, or the job is killed.",
        remedy="make `ulimit -v` and `ulimit -d` unlimited, and in Slurm unset VSizeFactor; for a cgroup, ask the "
        "scheduler or container for more memory",
    ),
    Cause(
        "stack-limit-unsafe",
        "Threads get a small stack",
        symptoms="A segmentation fault in NCCL's search for rings, as it starts. An unlimited stack gives threads "
        "only 2 MiB.",
        remedy="set `ulimit -s 8192` where the job starts, or use NCCL 2.28 or later",
    ),
    Cause(
        "file-size-limited",
        "The size of files is limited",
        symptoms="`File too large` or SIGXFSZ, from a file in /dev/shm or from a checkpoint.",
        remedy="make `ulimit -f` unlimited where the job starts; Slurm passes the login node's limits on",
    ),
    Cause(
        "cpu-time-limited",
        "CPU time is limited",
        symptoms="Ranks die of SIGXCPU or SIGKILL after a fixed time, because NCCL's threads poll all the time.",
        remedy="make `ulimit -t` unlimited where the job starts; Slurm passes the login node's limits on",
    ),
    Cause(
        "map-count-low",
        "A process may have few memory mappings",
        symptoms="`mmap` fails with `Cannot allocate memory` although memory is free.",
        remedy="sysctl -w vm.max_map_count=1048576",
    ),
    Cause(
        "shm-small",
        "/dev/shm is small or full",
        symptoms="`posix_fallocate` fails with ENOSPC, or a bus error, as NCCL starts in a container.",
        remedy="give it 1 GiB or more: docker --shm-size=1g, or an emptyDir with medium Memory; on a host, delete "
        "what dead jobs left in it",
    ),
    Cause(
        "shm-unwritable",
        "/dev/shm can't be written",
        symptoms="`shm_open` fails with EACCES, EROFS or ENOENT.",
        remedy="mount a tmpfs on /dev/shm with mode 1777",
    ),
    Cause(
        "device-permission",
        "No permission to open a device",
        symptoms="Root sees the devices and this user doesn't. ROCm reports HSA_STATUS_ERROR_OUT_OF_RESOURCES; "
        "`ibv_open_device` fails.",
        remedy="join the group that owns the node (`ls -l` shows it; for AMD GPUs, render or video) and log in "
        "again, or give the node mode 0666",
    ),
    Cause(
        "device-node-missing",
        "A device has no node in /dev",
        symptoms="sysfs shows the device, and its library finds none.",
        remedy="pass the node into the container with --device; on a host, load the driver's module and run "
        "`udevadm trigger`",
    ),
    Cause(
        "rdma-not-in-container",
        "The container has no RDMA device",
        symptoms="The job runs, slowly: NCCL logs `NET/Socket` although RDMA works on the host.",
        remedy="if the job spans nodes, start the container with --device /dev/infiniband, or request the RDMA "
        "resource in the pod",
    ),
    Cause(
        "masks-stacked",
        "Two visibility masks filter in turn",
        symptoms="Workers find no HIP GPU, or too few. ROCR_VISIBLE_DEVICES numbers the GPUs that it leaves from 0, "
        "and HIP_ or CUDA_VISIBLE_DEVICES picks among those.",
        remedy="set only one of them, or count the second from 0",
    ),
    Cause(
        "mask-names-no-gpu",
        "A visibility mask names a GPU that isn't there",
        symptoms="The runtime drops that entry and all after it, without a word.",
        remedy="correct the mask; inside a cgroup or container, the job's GPUs count from 0",
    ),
    Cause(
        "nccl-setting-unmatched",
        "An NCCL setting matches nothing",
        symptoms="`Bootstrap : no socket interface found`, or NCCL uses fewer NICs than it was given.",
        remedy="correct the setting or unset it; `hva topo` and `ip link` show the names",
    ),
    Cause(
        "nccl-conf-misread",
        "A file of NCCL's settings doesn't do what it says",
        symptoms="A setting in nccl.conf or rccl.conf has no effect, or NCCL logs it with quotes or a stray character.",
        remedy="write each setting once, as NAME=value, with no `export`, quotes, spaces or comment, in a plain file "
        "with Unix line ends: nccl.conf for NCCL, rccl.conf for RCCL",
    ),
    Cause(
        "socket-interface-local",
        "Ranks would connect over an interface that no other host reaches",
        symptoms="One node works. With two, NCCL hangs or logs `Connection refused` for 127.0.0.1 or 172.17.0.1.",
        remedy="name the interface that joins the hosts in NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME; a list that "
        "starts with ^ must also exclude lo and docker",
    ),
    Cause(
        "socket-interface-down",
        "The interface that ranks would connect over is down",
        symptoms="`Bootstrap : no socket interface found`, or `No route to host` as the job starts.",
        remedy="bring the interface up and check its cable, or name another one in the setting",
    ),
    Cause(
        "socket-interface-no-address",
        "The interface that ranks would connect over has no IP address",
        symptoms="`Bootstrap : no socket interface found`, or Gloo's `Unable to find address for`.",
        remedy="give the interface an address, or name the one that has it: the bond, bridge or VLAN above it",
    ),
    Cause(
        "gloo-interface-missing",
        "GLOO_SOCKET_IFNAME names an interface that isn't there",
        symptoms="`Unable to find address for`, as PyTorch makes a Gloo process group.",
        remedy="give whole names from `ip link`, with commas between them; Gloo knows no prefix, ^ or =",
    ),
    Cause(
        "nccl-net-unavailable",
        "NCCL_NET asks for a network that NCCL can't have",
        symptoms="`Failed to initialize any NET plugin`, or `Error: network IB not found`.",
        remedy="unset NCCL_NET, or give the job the RDMA devices or the plugin that it names",
    ),
    Cause(
        "partition-key-unusable",
        "NCCL would take a partition key with which hosts can't talk",
        symptoms="Status 12 (RETRY_EXC_ERR) between nodes, or EINVAL from `ibv_modify_qp`, while IPoIB works.",
        remedy="set NCCL_IB_PKEY to the index of the job's key in /sys/class/infiniband/*/ports/*/pkeys, not to the "
        "key itself",
    ),
    Cause(
        "partition-missing",
        "A port is not in the fabric's partition",
        symptoms="Status 12 (RETRY_EXC_ERR) on a port that is ACTIVE, often after its card was replaced.",
        remedy="have the subnet manager make the port's GUID a full member of the partition, at the same index as on "
        "the other ports",
    ),
    Cause(
        "nccl-file-unreadable",
        "A file that an NCCL setting names can't be read",
        symptoms="`Could not open XML graph file`. Without its topology or settings file, NCCL goes on, more slowly.",
        remedy="correct the path, mount the file into the container, or unset the setting",
    ),
    Cause(
        "nccl-file-malformed",
        "NCCL can't parse its topology or graph file",
        symptoms="`XML Parse error`, or `XML Topology has wrong version`, as NCCL starts.",
        remedy="install the file for this kind of machine again, as its vendor ships it, or unset the setting",
    ),
    Cause(
        "nccl-file-of-another-machine",
        "NCCL's topology or graph file describes another machine",
        symptoms="`XML Import Channel : dev 2 not found`, or GPUs use distant NICs. Often an image that was made for "
        "another size of VM.",
        remedy="use the file that was made for this kind of machine and number of GPUs, or unset the setting",
    ),
    Cause(
        "nccl-transport-disabled",
        "An NCCL setting turns a fast path off",
        symptoms="Collectives work, at a fraction of their speed.",
        remedy="unset it, unless it works around a fault that is still there",
    ),
    Cause(
        "hostname-loopback",
        "The host's name resolves to loopback",
        symptoms="One node works. With two, the rendezvous gets ECONNREFUSED from 127.0.1.1 or 127.0.0.1.",
        remedy="give the name its real address in /etc/hosts, or set GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME",
    ),
    Cause(
        "numa-balancing",
        "Automatic NUMA balancing is on",
        symptoms="Latency spikes of many milliseconds, with `task_numa_work` in profiles.",
        remedy="sysctl -w kernel.numa_balancing=0",
    ),
    Cause(
        "numa-node-empty",
        "A GPU's NUMA node has no memory or no CPU",
        symptoms="Some ranks fail to attach a garbled /dev/shm/nccl- name, although there is room.",
        remedy="set NCCL_CUMEM_HOST_ENABLE=0 on all ranks, or populate that node's memory channels",
    ),
)
