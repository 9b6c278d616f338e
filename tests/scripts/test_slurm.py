"""scripts/slurm.sbatch and plain srun, on a throw-away two-node SLURM on this machine."""

import contextlib
import getpass
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest
from running import NANO, ROOT, assert_same_run, checkpoint, finish, free_port, resumed_steps, torchrun

PATH = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"], "/usr/sbin"])
JOB_SCRIPT = ROOT / "scripts" / "slurm.sbatch"
MISSING = [name for name in ("munged", "slurmctld", "slurmd", "sbatch") if not shutil.which(name, path=PATH)]
pytestmark = [
    pytest.mark.slurm,
    pytest.mark.xdist_group("waiting"),
    pytest.mark.skipif(bool(MISSING), reason=f"{', '.join(MISSING)} not found: install slurm-wlm and munge"),
]

CONFIG = """
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={home}/munge.sock,cred_expire=5
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
StateSaveLocation={home}/state
SlurmdSpoolDir={home}/%n
SlurmctldPidFile={home}/ctld.pid
SlurmdPidFile={home}/%n.pid
SlurmctldLogFile={home}/ctld.log
SlurmdLogFile={home}/%n.log
ProctrackType=proctrack/linuxproc
MailProg=/bin/true
KillWait=30
SchedulerParameters=sched_interval=1,batch_sched_delay=0
NodeName=n1 NodeHostname=localhost NodeAddr=127.0.0.1 Port={ports[1]} CPUs=1
NodeName=n2 NodeHostname=localhost NodeAddr=127.0.0.1 Port={ports[2]} CPUs=1
PartitionName=main Nodes=n1,n2 Default=YES
"""


def wait_for(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)
    return result


class Cluster:
    def __init__(self, home):
        outside = {name: value for name, value in os.environ.items() if not name.startswith(("SLURM_", "SBATCH_"))}
        self.env = outside | {"SLURM_CONF": f"{home}/slurm.conf", "PATH": PATH}

    def call(self, *command, **options):
        return finish(command, env=self.env, **options)

    def submit(self, folder, flags, *options, script=ROOT / "main_pretrain.py", job_script=JOB_SCRIPT):
        command = ["sbatch", "--parsable", "--nodes=2", "--output=job.out", *options, job_script]
        (folder / "job.out").touch()
        return self.call(*command, script, *flags.split(), "--output_dir", "run", cwd=folder).strip()

    def outcome(self, job):
        """The final state and the number of restarts, once the job has left the queue."""

        def ended():
            time.sleep(0.3)
            facts = dict(word.partition("=")[::2] for word in self.call("scontrol", "show", "job", job).split())
            return facts["JobState"] in ("COMPLETED", "FAILED", "CANCELLED") and (facts["JobState"], facts["Restarts"])

        return wait_for(ended)


@contextlib.contextmanager
def running_cluster():
    with tempfile.TemporaryDirectory() as home, contextlib.ExitStack() as daemons:
        os.chmod(home, 0o755)
        for name in ("state", "n1", "n2"):
            Path(home, name).mkdir()
        Path(home, "munge.key").write_bytes(os.urandom(128))
        Path(home, "munge.key").chmod(0o600)
        ports = [free_port() for _ in range(3)]
        Path(home, "slurm.conf").write_text(CONFIG.format(home=home, user=getpass.getuser(), ports=ports))
        cluster = Cluster(home)

        def start(*command):
            process = subprocess.Popen(command, env=cluster.env, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
            daemons.callback(process.wait)
            daemons.callback(process.terminate)

        files = [f"--{kind}-file={home}/munge.{kind}" for kind in ("key", "pid", "seed", "log")]
        start("munged", "-F", f"--socket={home}/munge.sock", *files)
        wait_for(Path(home, "munge.sock").exists, 30)
        start("slurmctld", "-D")
        start("slurmd", "-D", "-N", "n1")
        start("slurmd", "-D", "-N", "n2")
        wait_for(lambda: cluster.call("sinfo", "-h", "-o", "%t %D").split() == ["idle", "2"], 60)
        try:
            yield cluster
        finally:
            cluster.call("scancel", "--partition=main")
            wait_for(lambda: not cluster.call("squeue", "-h"), 90)


@pytest.fixture(scope="module")
def cluster():
    with running_cluster() as found:
        yield found


@pytest.fixture(scope="module")
def flags(tiny):
    return f"{tiny} {NANO} --max_epoch 12 --batch_size 8 --num_workers 1 --knn_images 20"


@pytest.fixture(scope="module")
def unbroken(flags, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    torchrun(2, ("pretrain", f"{flags} --output_dir {folder}"))
    return folder


def faulty_script(folder, **faults):
    code = f"import sys; sys.path[:0] = ['{ROOT}', '{ROOT}/tests/support']\n"
    code += f"import faults; faults.perform('pretrain', sys.argv[1:], {faults})"
    (folder / "faulty.py").write_text(code)
    return folder / "faulty.py"


def submit_and_interrupt(cluster, folder, flags, *command, **options):
    job = cluster.submit(folder, flags, **options)
    wait_for(lambda: "epoch 1/" in (folder / "job.out").read_text())
    cluster.call(*command, job)
    return cluster.outcome(job), (folder / "job.out").read_text()


@pytest.mark.parametrize(
    "command",
    [("scancel", "--batch", "--signal=USR1"), ("scontrol", "requeue"), ("scancel", "--signal=TERM")],
    ids=["warning signal", "requeue from outside", "grace time"],
)
def test_a_stopped_job_comes_back_and_ends_with_the_same_weights(command, cluster, flags, unbroken, tmp_path):
    outcome, printed = submit_and_interrupt(cluster, tmp_path, flags, *command)
    assert outcome == ("COMPLETED", "1"), printed
    (step,) = resumed_steps(printed)
    assert 8 <= step < 96 and f"Saved step {step} " in printed
    assert "This is restart 1 of job" in printed and "To continue" not in printed
    assert_same_run(unbroken, tmp_path / "run")
    assert not list(tmp_path.glob(".selfsight-stop*"))


def test_a_stalled_job_is_restarted_a_bounded_number_of_times(cluster, flags, tmp_path):
    options = ["--export=ALL,MAX_STALL_RESTARTS=1"]
    job = cluster.submit(
        tmp_path, f"{flags} --stall_minutes 0.2", *options, script=faulty_script(tmp_path, stall_data=3)
    )
    assert cluster.outcome(job) == ("FAILED", "1")
    printed = (tmp_path / "job.out").read_text()
    assert printed.count("The run is saved") == 2 and "stalled 2 times" in printed and resumed_steps(printed), printed
    assert "No --cpus-per-task" in printed and not list(tmp_path.glob(".selfsight-st*"))


def test_a_site_that_hides_its_nodes_and_has_uneven_gpus(cluster, flags, tmp_path):
    """The test cluster has no GPUs and runs as its own operator, so two small wrappers play that site."""
    wrappers = {
        "scontrol": "[[ $2 == hostnames ]] && echo localhost",
        "torchrun": 'echo "$@"',
    }
    for name, code in wrappers.items():
        (tmp_path / name).write_text(f"#!/bin/bash\n{code}\n")
        (tmp_path / name).chmod(0o755)
    (tmp_path / "gpus.sh").write_text("export SLURM_GPUS_ON_NODE=$((4 + 4 * ${SLURM_NODEID:-0}))")
    job = cluster.submit(tmp_path, flags, f"--export=ALL,PATH={tmp_path}:{PATH},BASH_ENV={tmp_path}/gpus.sh")
    assert cluster.outcome(job) == ("COMPLETED", "0")
    printed = (tmp_path / "job.out").read_text()
    for words in ("--node_rank=0 --nproc_per_node=4", "--node_rank=1 --nproc_per_node=8", "--master_addr=localhost"):
        assert words in printed


def submit_in_place_of_torchrun(cluster, folder, code, *options, **keywords):
    (folder / "torchrun").write_text(f"#!/bin/bash\n{code}")
    (folder / "torchrun").chmod(0o755)
    return cluster.submit(folder, "", "--nodes=1", *options, f"--export=ALL,PATH={folder}:{PATH}", **keywords)


def test_a_job_that_is_stopped_at_every_start_ends(cluster, tmp_path):
    """As when one node crashes each time, and srun stops the others, which save."""
    job = submit_in_place_of_torchrun(cluster, tmp_path, 'touch "${@: -1}.saved"; exit 1')
    assert cluster.outcome(job) == ("FAILED", "2")
    assert "three times in a row" in (tmp_path / "job.out").read_text() and not list(tmp_path.glob(".selfsight*"))


def test_a_cancelled_job_is_not_requeued_though_no_signal_reaches_its_shell(cluster, tmp_path):
    script = JOB_SCRIPT.read_text().replace("""'cancelled=true; touch "$stop_file"' TERM""", "'' TERM")
    (tmp_path / "deaf.sbatch").write_text(script)
    code = 'trap "" TERM; echo advanced >"${@: -1}.saved"; scancel "$SLURM_JOB_ID"'
    job = submit_in_place_of_torchrun(cluster, tmp_path, code, job_script=tmp_path / "deaf.sbatch")
    assert cluster.outcome(job) == ("CANCELLED", "0")
    assert "Requeueing" not in (tmp_path / "job.out").read_text()


def test_several_tasks_on_a_node_are_refused(cluster, tmp_path):
    job = submit_in_place_of_torchrun(cluster, tmp_path, "exit 0", "--ntasks-per-node=2", "--overcommit")
    assert cluster.outcome(job) == ("FAILED", "0")
    assert "Leave out --ntasks-per-node" in (tmp_path / "job.out").read_text()


def test_a_task_of_an_array_requeues_only_itself(cluster, tmp_path):
    """In place of training, task 1 stops once, as at the time limit. It is the one with the array's own job id."""
    code = """echo "$SLURM_ARRAY_TASK_ID" >>starts
        if [[ $SLURM_ARRAY_TASK_ID == 1 && -z $SLURM_RESTART_COUNT ]]; then echo advanced >"${@: -1}.saved"; fi"""
    job = submit_in_place_of_torchrun(cluster, tmp_path, code, "--array=0-1%1")
    wait_for(lambda: (tmp_path / "starts").exists() and (tmp_path / "starts").read_text().count("1") == 2)
    assert cluster.outcome(f"{job}_1") == ("COMPLETED", "1")
    assert (tmp_path / "starts").read_text().split() == ["0", "1", "1"]


def test_a_cancelled_job_ends_a_save_of_five_seconds_and_stays_cancelled(cluster, flags, tmp_path):
    script = faulty_script(tmp_path, slow_save=5)
    outcome, printed = submit_and_interrupt(cluster, tmp_path, flags, "scancel", script=script)
    wait_for(lambda: not cluster.call("squeue", "-h"), 90)
    printed = (tmp_path / "job.out").read_text()
    assert outcome == ("CANCELLED", "0") and "Requeueing" not in printed
    assert f"Saved step {checkpoint(tmp_path / 'run')['step']} " in printed


@pytest.mark.parametrize(
    ("extra", "words"),
    [("--mask_ratio 2", "from 0 to 1"), ("--overwrite", "Every restart"), ("--resume mine.pt", "Every restart")],
)
def test_a_failed_job_is_not_requeued(extra, words, cluster, flags, tmp_path):
    assert cluster.outcome(cluster.submit(tmp_path, f"{flags} {extra}")) == ("FAILED", "0")
    assert words in (tmp_path / "job.out").read_text()


def test_a_job_that_is_warned_before_any_progress_is_not_requeued_for_ever(cluster, flags, tmp_path):
    job = cluster.submit(tmp_path, flags, "--hold")
    (tmp_path / f".selfsight-stop-{job}-0").touch()  # as the warning does at once under a limit of five minutes
    cluster.call("scontrol", "release", job)
    assert cluster.outcome(job) == ("FAILED", "0")
    assert "longer --time" in (tmp_path / "job.out").read_text()


def test_plain_srun_with_a_task_per_device(cluster, flags, unbroken, tmp_path):
    command = ["srun", "--nodes=2", "--ntasks=2", "python", ROOT / "main_pretrain.py", *flags.split()]
    assert "ranks: 2" in cluster.call(*command, "--output_dir", tmp_path)
    assert_same_run(unbroken, tmp_path)
