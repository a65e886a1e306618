"""`--ray`, on a real cluster of two nodes that listens and talks on loopback alone."""

import os
import shutil
import socket
import subprocess
import sys
import tempfile

import psutil
import pytest
from support import COMMAND

from moehunt.cases.errors import InvalidInput
from moehunt.harness.faults.planting import COPY, catalog, plant
from moehunt.harness.hunt.session import SAVED_CASES
from moehunt.harness.jobs import CheckJob, RoundingQuery
from moehunt.harness.workers.hosting import pack
from moehunt.harness.workers.pool import Pool
from moehunt.reports.records.findings import load_case
from moehunt.reports.records.run import load_run

LOOPBACK = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too: no search for the machine's outside address
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_enable_worker_prestart": "0",
}
NODE = {
    "node_ip_address": "127.0.0.1",
    "num_cpus": 1,
    "num_gpus": 0,
    "resources": {"TPU": 0},  # a node with a TPU asks a metadata server about it
    "object_store_memory": 80 * 2**20,
    "include_log_monitor": False,
}
QUICK_OBITUARIES = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 500}


@pytest.fixture(scope="module")
def patch():
    # Not pytest's folder, whose path is too long for Ray's sockets.
    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory() as folder:
        for name, value in (LOOPBACK | {"RAY_TMPDIR": folder, "TMPDIR": folder}).items():
            patch.setenv(name, value)
        pytest.importorskip("ray")
        patch.setattr("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False)
        # With no dashboard and no statistics, this process would still ask metadata servers for the cloud.
        patch.setattr("ray._private.node.Node.start_api_server", lambda *_, **__: None)
        yield patch


@pytest.fixture(scope="module")
def cluster(patch):
    from ray.cluster_utils import Cluster

    cluster = Cluster(shutdown_at_exit=False)
    try:
        cluster.add_node(**NODE, include_dashboard=False, no_monitor=True, _system_config=QUICK_OBITUARIES)
        yield cluster
    finally:
        cluster.shutdown()


def addresses(process):
    found = set()
    for each in process.children(recursive=True):
        try:
            found |= {end.ip for link in each.net_connections() for end in (link.laddr, link.raddr) if end}
        except psutil.NoSuchProcess:
            continue
    return {address.removeprefix("::ffff:") for address in found}


@pytest.mark.slow
def test_a_cluster_hunts_through_the_deaths_of_a_worker_an_actor_and_a_node(cluster, patch, trapped):
    with patch.context() as there:
        there.setenv("TEST_NODE", "second")
        second = cluster.add_node(**NODE)
    options = ["--examples", "40", "--seed", "1", "--out", "run", "--timeout", "10m"]
    command = [*COMMAND, "hunt", trapped.target, "--ray", cluster.address, "--only", "tokens=3,300", *options]
    trapped.set_trap("second")
    with subprocess.Popen(command, cwd=trapped.folder, stderr=subprocess.PIPE, text=True) as hunt:
        try:
            on_the_second_node = trapped.caught()  # the hunt cannot end while it waits
            assert addresses(psutil.Process()) <= {"127.0.0.1", "::1"}
            trapped.set_trap()
            psutil.Process(on_the_second_node).kill()
            worker = psutil.Process(trapped.caught())
            trapped.set_trap("second")
            worker.parent().parent().kill()
            trapped.caught()
            cluster.remove_node(second, allow_graceful=False)
            assert hunt.wait(300) == 1, hunt.stderr.read()
        finally:
            hunt.kill()
    run = load_run(trapped.folder / "run")
    (finding,) = run.findings
    assert (finding.failure.summary, finding.case.tokens) == ("the process was killed by SIGSEGV", 300)
    assert str(trapped.code / "kernel.py") in finding.failure.evidence
    assert (run.counts.judged, run.counts.failed, finding.flaky) == (40, finding.occurrences, False)
    assert "killed from outside" in str(run.notes) and "actor or node died" in str(run.notes)
    assert not (trapped.folder / "ran from").read_text().startswith(str(trapped.folder))


def test_a_planted_fault_reaches_a_node(cluster, tmp_path):
    name = "output-truncated"
    target = plant(catalog()[name], tmp_path)
    request = CheckJob(load_case(SAVED_CASES / f"{name}.json").case, 0, rounding=RoundingQuery())
    with Pool(target, ray=cluster.address) as pool:
        shutil.rmtree(tmp_path / COPY)
        assert pool.submit(request, after=()).result().verdict.failure.check == "rounding"


def test_a_cluster_that_does_not_fit_is_refused(cluster, monkeypatch):
    monkeypatch.setattr("moehunt.harness.workers.ray_cluster.release", lambda: "moehunt 9")
    with pytest.raises(InvalidInput, match=r"node .* has moehunt \S+ \(code .* this machine has moehunt 9"):
        Pool("triton", ray=cluster.address)
    with pytest.raises(InvalidInput, match="has no GPU; try --device cpu"):
        Pool("triton", device="cuda", ray=cluster.address)


def test_a_wrong_address_is_named(patch):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))  # ours, and not listening
        for address, words in (
            (f"127.0.0.1:{unused.getsockname()[1]}", "nothing answers there"),
            ("local", "is no address"),
            ("127.0.0.1:port", "is no address"),
        ):
            with pytest.raises(InvalidInput, match=words):
                Pool("triton", ray=address)


def test_without_ray_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    monkeypatch.delitem(sys.modules, "moehunt.harness.workers.ray_cluster", raising=False)
    with pytest.raises(InvalidInput, match="`ray` extra"):
        Pool("triton", ray="auto")


def test_code_is_shipped_and_data_and_environments_are_not(tmp_path, monkeypatch):
    code = {"pack/__init__.py", "pack/kernel.py", "pack/tiles.json", "helper.py", "csrc/gemm.cu"}
    for name in (
        *code,
        "model.safetensors",
        ".git/hook.py",
        ".keys.json",
        "env/pyvenv.cfg",
        "env/lib/big.py",
    ):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(name)
    monkeypatch.chdir(tmp_path)
    assert pack(f"{tmp_path}/pack/kernel.py:f").target == "pack/kernel.py:f"
    assert pack("pack/kernel.py:f").files.keys() == pack("pack.kernel:f").files.keys() == code
    assert pack("triton").files == pack("installed.elsewhere:f").files == {}
    os.truncate(tmp_path / "helper.py", 2**29)
    with pytest.raises(InvalidInput, match="over 256 MiB"):
        pack("pack.kernel:f")
