"""The node's condition and taint on a real API server, kept by the real daemon with the chart's account."""

import json

import pytest
import tomli

from tests.e2e.api_server import ApiServer
from tests.e2e.chart import CHART, helm, only, pod_of, render
from tests.support.lab import REPOSITORY, eventually

OURS, THEIRS = "gpuwatchd/gpu-problem", {"key": "site/reserved", "value": "ada", "effect": "NoExecute"}
ACCOUNT = "--as=system:serviceaccount:gpuwatchd:gpuwatchd"


@pytest.fixture
def cluster(tmp_path):
    (tmp_path / "kubernetes").mkdir()
    server = ApiServer(tmp_path / "kubernetes")
    try:
        server.start()
        add_nodes(server, ["n1"], taints=[THEIRS])
        yield server
    finally:
        server.stop()


def add_nodes(cluster, names, taints=(), watched=False):
    conditions = [{"type": "Ready", "status": "True"}, *[{"type": "GPUProblem", "status": "False"}] * watched]
    node = {
        "apiVersion": "v1",
        "kind": "Node",
        "spec": {"taints": list(taints)},
        "status": {"conditions": conditions},
    }
    nodes = [node | {"metadata": {"name": name}} for name in names]
    cluster.kubectl(
        "create", "--filename=-", stdin=json.dumps({"apiVersion": "v1", "kind": "List", "items": nodes})
    )


def deploy(cluster, lab, **node):
    """Install the chart, and give the lab's daemon what its pod on n1 would get."""
    words = ["upgrade", "--install", "gpuwatchd", CHART, "--namespace=gpuwatchd", "--create-namespace"]
    done = helm(*words, variables=cluster.variables, node=node)
    assert done.returncode == 0, done.stderr
    pod = cluster.get("--namespace=gpuwatchd", "daemonset", "gpuwatchd")["spec"]["template"]["spec"]
    assert pod["automountServiceAccountToken"]
    [name] = [each["name"] for each in pod["containers"][0]["env"] if "spec.nodeName" in str(each)]
    token = cluster.kubectl("--namespace=gpuwatchd", "create", "token", pod["serviceAccountName"])
    (lab.folder / "token").write_text(token)
    config = tomli.loads(
        cluster.get("--namespace=gpuwatchd", "configmap", "gpuwatchd")["data"]["config.toml"]
    )
    lab.configure("policy", **config["policy"])
    lab.configure("kubernetes", **config["kubernetes"], token_file="token", ca_file="kubernetes/ca.pem")
    lab.configure("probes", full=False)
    lab.variables |= {name: "n1", "KUBERNETES_SERVICE_HOST": "127.0.0.1", "KUBERNETES_SERVICE_PORT": "16443"}


def condition(cluster, status):
    def look():
        conditions = {each["type"]: each for each in cluster.get("node", "n1")["status"]["conditions"]}
        assert "Ready" in conditions
        return conditions.get("GPUProblem", {}).get("status") == status and conditions["GPUProblem"]

    return eventually(look, f"the condition to be {status}")


def taint(cluster):
    taints = cluster.get("node", "n1")["spec"]["taints"]
    assert THEIRS in taints
    return next((each for each in taints if each["key"] == OURS), None)


def rights(cluster):
    def listed(account):
        rows = cluster.kubectl("auth", "can-i", "--list", account).splitlines()
        return {" ".join(row.split()) for row in rows}

    return listed(ACCOUNT) - listed(f"{ACCOUNT}-other")


def test_the_condition_and_the_taint_come_and_go(cluster, lab, scripted):
    gpu = lab.add_nvidia()
    deploy(cluster, lab, taint=True)
    assert rights(cluster) == {"nodes/status [] [] [get patch]", "nodes [] [] [list patch]"}
    daemon = lab.daemon()
    assert condition(cluster, "False")["reason"] == "Healthy"
    assert taint(cluster) is None

    lab.log_xid(gpu, 79)
    found = condition(cluster, "True")
    assert (found["reason"], found["message"]) == ("gpu_lost", f"gpu_lost on {gpu.id}")
    set_first = eventually(lambda: taint(cluster), "the taint")
    assert (set_first["value"], set_first["effect"]) == ("gpu_lost", "NoSchedule")

    # A fault outlasts the pod, and the taint outlasts the fault until the card has passed again.
    daemon.stop()
    assert condition(cluster, "True")["lastTransitionTime"] == found["lastTransitionTime"]
    lab.reboot()
    gpu.start_job(lab.root.add_process(4242))
    daemon = lab.daemon()
    condition(cluster, "Unknown")
    daemon.after_readings()
    assert taint(cluster) == set_first
    gpu.stop_job(4242)
    condition(cluster, "False")
    eventually(lambda: taint(cluster) is None, "the taint to go")
    assert "gpuwatchd/tainted-for" not in cluster.get("node", "n1")["metadata"].get("annotations", {})

    daemon.stop()
    assert condition(cluster, "Unknown")["reason"] == "Stopped"


def test_the_condition_alone_needs_no_right_to_the_nodes(cluster, lab, scripted):
    gpu = lab.add_nvidia()
    deploy(cluster, lab, condition=True)
    assert rights(cluster) == {"nodes/status [] [] [get patch]"}
    daemon = lab.daemon()
    daemon.until_health("healthy")
    lab.log_xid(gpu, 79)
    condition(cluster, "True")
    assert (daemon.after_readings()["notes"], daemon.total("kubernetes_success")) == ([], 1)
    assert taint(cluster) is None


def test_the_brake_counts_the_watched_nodes_over_several_pages(cluster, lab, scripted):
    gpu = lab.add_nvidia()
    add_nodes(cluster, [f"cpu{n}" for n in range(100)])
    add_nodes(cluster, [f"sound{n}" for n in range(8)], watched=True)
    add_nodes(cluster, ["x1", "x2", "x3"], [{"key": OURS, "effect": "NoSchedule"}], watched=True)
    deploy(cluster, lab, taint=True)
    daemon = lab.daemon()
    daemon.until_health("healthy")
    lab.log_xid(gpu, 79)
    status = daemon.until(lambda status: status["drain_withheld"])
    assert "3 of the 12 GPU nodes" in status["drain_withheld"]
    assert (condition(cluster, "True")["reason"], taint(cluster)) == ("gpu_lost", None)

    lab.configure("policy", max_drained=0.5)
    daemon.reload()
    eventually(lambda: taint(cluster), "the taint")
    daemon.until(lambda status: not status["drain_withheld"])


def test_while_the_api_server_is_down_verdicts_go_on_and_the_node_catches_up_after(cluster, lab, scripted):
    gpu = lab.add_nvidia()
    deploy(cluster, lab, taint=True)
    daemon = lab.daemon()
    condition(cluster, "False")
    with cluster.frozen():
        lab.log_xid(gpu, 79)
        daemon.until_health("failed")
        daemon.until(lambda status: "not up to date" in str(status["notes"]))
        assert daemon.total("kubernetes_success") == 0
    eventually(lambda: taint(cluster), "the taint")
    daemon.until(lambda status: not status["notes"])


def test_the_api_server_accepts_the_init_container(cluster):
    path = REPOSITORY / "deploy/kubernetes/doctor-init-container.yaml"
    assert "job.batch/train" in cluster.kubectl("create", "--dry-run=server", f"--filename={path}")


def test_by_default_the_pod_has_no_access_to_the_api():
    documents = render()
    assert {each["kind"] for each in documents} == {"ConfigMap", "DaemonSet"}
    assert pod_of(documents)["spec"]["automountServiceAccountToken"] is False


@pytest.mark.parametrize(
    ("config", "policy"),
    [
        ('exclude = ["a"]', {"drain_on": "hardware"}),
        ("[ policy ]\nmax_drained = 0.1\n[serving]", {"drain_on": "hardware", "max_drained": 0.1}),
        ('[policy]\ndrain_on = "failed"', {"drain_on": "failed"}),
    ],
)
def test_the_chart_drains_on_hardware_unless_the_site_says_otherwise(config, policy):
    written = only(render(config=config, node={"taint": True}), "ConfigMap")["data"]["config.toml"]
    assert tomli.loads(written)["policy"] == policy
