"""Runs the scripts in tpu/ against the stand-ins in gcloud.sh."""

import os
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the workers' half needs Linux")

TPU = Path(__file__).parents[2] / "tpu"
STAND_IN = Path(__file__).with_name("gcloud.sh")
SLICE = ["--name=pod", "--zone=zone-a", "--project=proj"]
TYPE = "--accelerator-type=v5litepod-8"
JOB = ["--", "--workdir=gs://bucket/run"]
AWKWARD = ["--a=(1, 2)", "two  spaces", 'it\'s "so"', "$HOME `id` \\ & *", "", "line\nbreak\n"]
DELETE = (
    "gcloud compute tpus queued-resources delete pod --zone=zone-a --project=proj --force --quiet"
)
REQUIRED = {
    "create.sh": [TYPE],
    "install.sh": [],
    "launch.sh": JOB,
    "logs.sh": [],
    "stop.sh": [],
    "delete.sh": [],
    "supervise.sh": [TYPE, *JOB],
}
LAUNCHED = ["create", "scp", "install", "start"]
# Only these programs are on the PATH, so a real gcloud, pip or srun is out of reach.
TOOLS = """awk bash cat cksum cp cut date dirname env flock git grep gzip head ln mkdir mktemp nohup
rm sed setsid sort stdbuf tail tar tee timeout touch tr true wc"""


@pytest.fixture(scope="module")
def tools(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bin")
    for tool in TOOLS.split():
        (folder / tool).symlink_to(shutil.which(tool))
    for tool in ["gcloud", "sleep", "python3", "event"]:
        (folder / tool).symlink_to(STAND_IN)
    for tool, status in [("srun", "$SRUN_STATUS"), ("scontrol", "0")]:
        record = f'printf "%s\\0" "$JAX_COMPILATION_CACHE_DIR" "$@" >"$CLOUD/{tool}"'
        (folder / tool).write_text(f"#!/bin/sh\n{record}\nexit {status}\n")
        (folder / tool).chmod(0o755)
    return folder


class Cloud:
    def __init__(self, folder, tools):
        self.folder = folder
        self.checkout = folder / "my checkout"
        self.env = {"PATH": str(tools), "CLOUD": str(folder), "HOME": str(folder)}
        self.env["TMPDIR"] = str(folder / "tmp")
        (folder / "tmp").mkdir()
        shutil.copytree(TPU, self.checkout / "tpu")
        self.execute("git", "init", "--quiet", "--template=")
        for name in ["calls", "events", "jobs", "rejected"]:
            (folder / name).touch()
        for worker in range(2):
            os.mkfifo(folder / f"w{worker}.pipe")

    def execute(self, *command, status=0):
        result = subprocess.run(
            command,
            cwd=self.checkout,
            env=self.env,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=60,
            start_new_session=True,
        )
        assert result.returncode == status, result.stdout
        return result.stdout

    def run(self, script, *arguments, events=(), status=0):
        (self.folder / "events").write_text("\n".join(events))
        output = self.execute(f"tpu/{script}", *SLICE, *arguments, status=status)
        assert not self.read("events").strip(), output
        return output

    def supervise(self, *events, options=(), status=0):
        return self.run("supervise.sh", TYPE, *options, *JOB, events=events, status=status)

    def launch(self, *arguments):
        self.run("create.sh", TYPE)
        self.run("install.sh")
        self.run("launch.sh", *JOB, *arguments)
        self.execute("event", "running")

    def read(self, name):
        return (self.folder / name).read_text()

    def words(self, name):
        return self.read(name).split("\0")[:-1]

    def changes(self):
        """The calls to gcloud, less the queries."""
        return [call for call in self.read("calls").split() if call in [*LAUNCHED, "delete"]]


@pytest.fixture
def cloud(tmp_path, tools):
    cloud = Cloud(tmp_path, tools)
    yield cloud
    cloud.execute("event", "power_off 0 1")
    assert not cloud.read("rejected")
    assert not list((tmp_path / "tmp").iterdir())


def test_shellcheck_passes():
    shellcheck = Path(sys.executable).with_name("shellcheck")
    scripts = [*TPU.glob("*.sh"), TPU / "slurm.sbatch"]
    result = subprocess.run([shellcheck, "-x", *scripts], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


def test_the_stand_in_rejects_an_unknown_flag(cloud):
    output = cloud.run("create.sh", TYPE, "--create-flag=--version=x", status=2)
    assert "unknown flag: --version" in output
    (cloud.folder / "rejected").write_text("")


@pytest.mark.parametrize("script", REQUIRED)
def test_help_print_and_bad_options_run_nothing(cloud, script):
    assert "--print" in cloud.execute(f"tpu/{script}", "--help")
    assert "gcloud compute tpus" in cloud.run(script, "--print", *REQUIRED[script])
    assert "unknown option --sopt" in cloud.run(script, "--sopt", *REQUIRED[script], status=2)
    assert not cloud.read("calls")


def test_mistakes_are_named_before_anything_is_created(cloud):
    for arguments, message in [
        (JOB, "--accelerator-type is required"),
        (["--accelerator-type=v3-8", *JOB], "--runtime-version is required"),
        ([TYPE], "--workdir=gs://"),
        ([TYPE, "--", "--workdir=runs/a"], "--workdir=gs://"),
        ([TYPE, "--", "--workdir=gs://bucket/"], "--workdir=gs://"),
        ([TYPE, "--poll=soon", *JOB], "--poll must be"),
        ([TYPE, "--zone", "--spot", *JOB], "--zone needs a value"),
        ([TYPE, "--spot=false", *JOB], "unknown option --spot=false"),
        ([TYPE, "--name=My pod", *JOB], "--name takes"),
    ]:
        assert message in cloud.run("supervise.sh", *arguments, status=2)
    assert "--project is required" in cloud.execute("tpu/delete.sh", *SLICE[:2], status=2)
    assert not cloud.read("calls")


def test_create_waits_and_delete_removes(cloud):
    cloud.env["GRANTED"] = "WAITING_FOR_RESOURCES"
    options = [TYPE, "--spot", "--create-flag=--network=my net"]
    output = cloud.run("create.sh", *options, events=["break_next list", "set_state ACTIVE"])
    assert f"STILL BILLING: the slice pod. To delete it: {DELETE}" in output
    flags = set(cloud.read("created").splitlines())
    assert {"--spot", "--network=my net", "--runtime-version=v2-alpha-tpuv5-lite"} <= flags
    assert "exists already" in cloud.run("create.sh", TYPE)
    for _ in range(2):
        assert "no slice or request named pod" in cloud.run("delete.sh")
    assert cloud.changes() == ["create", "delete"]


def test_install_ships_the_working_tree(cloud):
    cloud.run("create.sh", "--accelerator-type", "v6e-8")
    assert "--spot" not in cloud.read("created")
    assert "Run install.sh" in cloud.run("launch.sh", *JOB, status=1)
    for name in ["tracked", "removed", "-new file", "ignored", ".gitignore"]:
        (cloud.checkout / name).write_text("ignored")
    cloud.execute("git", "add", "tracked", "removed")
    (cloud.checkout / "removed").unlink()
    (cloud.checkout / "tracked").write_text("edited")
    cloud.run("install.sh")
    for worker in ["w0", "w1"]:
        shipped = {path.name for path in (cloud.folder / worker / "tabloop/source").iterdir()}
        assert shipped == {"tracked", "-new file", ".gitignore", "tpu"}
        assert cloud.read(f"{worker}/tabloop/source/tracked") == "edited"
        venv, install = cloud.read(f"{worker}/uv.calls").splitlines()
        assert "--python 3.14" in venv and install.endswith(".[tpu]")


def test_launch_logs_and_stop(cloud):
    cloud.execute("event", "break_next start.reply")  # So worker 0 gets the command twice.
    cloud.launch(*AWKWARD)
    for worker in ["w0", "w1"]:
        assert cloud.words(f"{worker}/arguments") == [
            str(cloud.folder / worker / "tabloop/source"),
            "gs://bucket/run-compile-cache",
            *["-m", "experiments.launch", JOB[1], *AWKWARD],
            *["--distributed", "--platform=tpu", "--paused_status=75"],
        ]
    assert "a job is running" in cloud.run("launch.sh", *JOB, status=1)
    assert "a job is running" in cloud.run("install.sh", status=1)
    assert "other arguments" in cloud.supervise(options=["--delete-when-done"], status=1)
    assert sorted(cloud.read("jobs").split()) == ["w0", "w1"]

    output = cloud.run("logs.sh", "--no-follow", "--last=1")
    assert "[w0] step 2" in output and "[w1] step 2" in output and "step 1" not in output
    assert "STILL BILLING" in cloud.run("stop.sh")
    assert [cloud.read(f"w{worker}/tabloop/job/status") for worker in range(2)] == ["75\n"] * 2

    cloud.supervise("end_all 0")  # An earlier stop does not end a new supervisor.
    assert cloud.changes() == [*LAUNCHED, *LAUNCHED[1:]]


def test_printed_commands_work_and_logs_follow_the_job(cloud):
    cloud.execute("bash", "-c", cloud.run("create.sh", "--print", TYPE))
    cloud.run("install.sh")
    cloud.execute("bash", "-c", cloud.run("launch.sh", "--print", *JOB, *AWKWARD))
    cloud.execute("event", "running")
    assert cloud.words("w1/arguments")[5:-3] == AWKWARD

    command = ["timeout", "30", "tpu/logs.sh", *SLICE, "--worker=1", "--last=1"]
    with subprocess.Popen(
        command, cwd=cloud.checkout, env=cloud.env, stdout=subprocess.PIPE, text=True
    ) as logs:
        try:
            assert logs.stdout.readline() == "[w1] step 2\n"
            cloud.execute("event", "end 1 3")
            assert logs.stdout.readline().endswith("exit status 3\n")
        finally:
            logs.terminate()  # timeout passes the signal to its whole process group.


def test_a_preemption_is_resumed_even_if_the_job_fails_first(cloud):
    output = cloud.supervise(
        "end_all 1 && echo edit >later",
        "set_state SUSPENDING SERVICE",  # During the grace period.
        "set_state SUSPENDED SERVICE && break_next delete",
        "end_all 0",
    )
    assert cloud.changes() == [*LAUNCHED, "delete", "delete", *LAUNCHED]
    assert not (cloud.folder / "w0/tabloop/source/later").exists()
    assert "the job finished" in output and "STILL BILLING: the slice" in output
    assert "gcloud storage rm --recursive gs://bucket/run/ " in output


def test_a_preempted_node_under_an_active_request_is_replaced(cloud):
    preempt = "running && power_off 0 1 && echo PREEMPTED >$CLOUD/node"
    cloud.supervise(preempt, "[[ -f $CLOUD/state ]] && set_state FAILED", status=1)
    assert cloud.changes() == [*LAUNCHED, "delete", "create"]


def test_a_restarted_supervisor_attaches_and_rides_out_failed_queries(cloud):
    cloud.launch()
    outage = "break_next list 2; break_next status; break_next describe; break_next status.1"
    output = cloud.supervise(f"{outage}; end_all 0")
    assert "attached" in output and "could not query" in output and "could not reach" in output
    assert cloud.changes() == LAUNCHED


@pytest.mark.parametrize(
    "events",
    [
        ["running && end 0 75", "true", "end 1 75"],
        ["running && power_off 0", "true", "end 1 1"],
        ["break_next start.1", "end 0 1"],
    ],
    ids=["paused", "rebooted", "half launched"],
)
def test_an_interrupted_job_is_relaunched_once_every_worker_has_stopped(cloud, events):
    cloud.supervise(*events, "end_all 0")
    assert cloud.changes() == [*LAUNCHED, "start"]


def test_a_failed_job_ends_supervision_after_the_grace_period(cloud):
    output = cloud.supervise("running && end 0 75 && end 1 3", options=["--grace=77"], status=1)
    assert "the job failed" in output and "w1 exit-3" in output and "[w1] step 2" in output
    assert "sleep-77" in cloud.read("calls") and DELETE in output
    assert cloud.changes() == LAUNCHED


def test_a_stop_ends_supervision(cloud):
    # The inner script gets no events, or its own sleep would run this one again.
    stop = f"running && : >$CLOUD/events && tpu/stop.sh {shlex.join(SLICE)}"
    output = cloud.supervise(stop, options=["--delete-when-done"])
    assert "the job was stopped" in output and "no slice or request named pod" in output
    assert cloud.changes() == [*LAUNCHED, "delete"]


@pytest.mark.parametrize(
    ("event", "message"),
    [
        ("set_state FAILED", "the request is FAILED"),
        ("set_state SUSPENDED USER", "someone deleted"),
        ("rm $CLOUD/state", "someone deleted"),
    ],
)
def test_a_failed_or_deleted_request_is_not_recreated(cloud, event, message):
    assert message in cloud.supervise(event, status=1)
    assert cloud.changes() == ["create"]


def test_the_supervisor_gives_up_on_an_install_that_keeps_failing(cloud):
    output = cloud.supervise("break_next install 9", status=1)
    assert "could not install the project in 5 attempts" in output and DELETE in output


@pytest.mark.parametrize(
    ("event", "status", "message"),
    [
        ("kill -INT $PPID", 130, "STILL QUEUED"),
        ("set_state ACTIVE; kill -TERM $PPID", -signal.SIGTERM, "STILL BILLING: the slice"),
        ("break_next list; kill -INT $PPID", 130, "MAY STILL BE BILLING"),
    ],
)
def test_a_signal_deletes_nothing_and_reports_the_bill(cloud, event, status, message):
    cloud.env["GRANTED"] = "WAITING_FOR_RESOURCES"
    output = cloud.supervise(event, options=["--delete-when-done"], status=status)
    assert message in output and DELETE in output
    assert cloud.changes() == ["create"]


@pytest.mark.parametrize(("launcher", "script"), [(0, 0), (75, 0), (1, 1)])
def test_slurm_requeues_only_a_paused_run(cloud, launcher, script):
    (cloud.checkout / "experiments").mkdir()
    (cloud.checkout / "experiments/launch.py").touch()
    cloud.env.update(SLURM_JOB_ID="42", SLURM_NTASKS="16", SRUN_STATUS=str(launcher))
    cloud.execute("tpu/slurm.sbatch", "--", "--workdir", "my run/", *AWKWARD, status=script)
    assert cloud.words("srun") == [
        *["my run-compile-cache", "--kill-on-bad-exit=0", "--wait=0"],
        *["python", "-m", "experiments.launch", "--workdir", "my run/", *AWKWARD],
        *["--distributed", "--platform=gpu", "--devices=16", "--paused_status=75"],
    ]
    if launcher == 75:
        assert cloud.words("scontrol")[1:] == ["requeue", "42"]
    else:
        assert not (cloud.folder / "scontrol").exists()


def test_slurm_help_print_and_mistakes_run_nothing(cloud):
    assert "--print" in cloud.execute("tpu/slurm.sbatch", "--help")
    output = cloud.execute("tpu/slurm.sbatch", "--print", *JOB, "--a=(1, 2)")
    assert "--a=(1, 2)" in shlex.split(output) and "scontrol requeue" in output
    assert "--workdir" in cloud.execute("tpu/slurm.sbatch", status=2)
    assert "with sbatch" in cloud.execute("tpu/slurm.sbatch", *JOB, status=2)
    assert not (cloud.folder / "srun").exists()
