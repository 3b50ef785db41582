"""What acts on a verdict, as far as it needs no real scheduler."""

import json
import socket
import subprocess
import sys

import pytest
import tomli_w
import trustme
import yaml

from tests.support.lab import GPUWATCHD, HSA_EXCEPTION, REPOSITORY, causes, eventually, finding

RULE = {"id": "site-fan", "cause": "gpu_lost", "origin": "kernel", "patterns": ["fan has exploded"]}


def as_node_problem_detector(lab):
    [rule] = json.loads((REPOSITORY / "deploy/kubernetes/node-problem-detector.json").read_text())["rules"]
    done = lab.run(*rule["args"])
    assert done.stderr == ""
    return done.returncode, done.stdout


def write_rule(lab, **keys):
    (lab.folder / "rules").mkdir(exist_ok=True)
    rule = RULE | {"sample": "NVRM: the fan has exploded"} | keys
    (lab.folder / "rules/site.toml").write_text(tomli_w.dumps({"rule": [rule]}))
    lab.configure("logs", rules_dir="rules")


def test_the_plugin_gives_one_line_and_the_detectors_statuses(lab, scripted):
    gpu = lab.add_nvidia()
    status, line = as_node_problem_detector(lab)
    assert (status, line.count("\n")) == (2, 1)
    assert line.startswith("unknown: no daemon is running")
    daemon = lab.daemon()
    daemon.until_health("healthy")
    assert as_node_problem_detector(lab) == (0, "ok: every GPU is healthy\n")
    lab.log_xid(gpu, 79)
    daemon.until_health("failed")
    assert as_node_problem_detector(lab) == (1, f"problem: gpu_lost on {gpu.id}\n")


@pytest.mark.warm_torch
def test_a_failure_that_follows_one_card_is_a_problem_under_the_hardware_policy(lab):
    bad, _ = lab.add_amd(), lab.add_amd()
    lab.configure("probes", full=False)
    lab.configure("isolate", automatic=False)
    lab.python.plant("_log_softmax", "abort", text=HSA_EXCEPTION, gpu=bad.uuid)
    lab.daemon().until(lambda status: any(found["blame"] == "hardware" for found in status["findings"]))
    assert as_node_problem_detector(lab)[0] != 1
    lab.configure("policy", drain_on="hardware")
    assert as_node_problem_detector(lab) == (1, f"problem: hsa_exception on {bad.id}\n")


def test_a_record_only_rule_goes_into_the_history_and_does_nothing_else(lab, scripted):
    gpu = lab.add_nvidia()
    write_rule(lab, record_only=True)
    daemon = lab.daemon()
    daemon.until_health("healthy")
    lab.log_kernel(f"NVRM: GPU {gpu.id}: the fan has exploded")
    [event] = eventually(lambda: lab.events("failure"), "the event")
    assert (event["cause"], event["gpu"], event["reason"]) == (
        "gpu_lost",
        gpu.id,
        "the rule site-fan is record-only",
    )
    assert daemon.after_readings()["health"] == "healthy"
    assert daemon.total("failures_total") == 0

    write_rule(lab)
    daemon.reload()
    lab.log_kernel(f"NVRM: GPU {gpu.id}: the fan has exploded")
    assert causes(daemon.until_health("failed")) == {"gpu_lost"}


@pytest.mark.parametrize("name", ["site-fan", "xid"])
def test_a_record_only_rule_hides_nothing_from_the_others(lab, scripted, name):
    gpu = lab.add_nvidia()
    write_rule(lab, record_only=True, id=name, patterns=["NVRM: "])
    assert lab.check("--no-probes")["exit"] == 0
    lab.log_xid(gpu, 79)
    assert lab.check("--no-probes")["health"] == "failed"


def test_in_a_probes_failure_a_record_only_rule_is_only_evidence(lab, scripted):
    lab.add_nvidia()
    write_rule(lab, record_only=True, origin="program")
    lab.settings["silence"] = []
    scripted.set(broken={"attention/default-padded-fp16": f"the fan has exploded\n{HSA_EXCEPTION}"})
    status = lab.check()
    assert causes(status) == {"hsa_exception"}
    assert (
        "the record-only rule site-fan would call this gpu_lost"
        in finding(status, "hsa_exception")["evidence"]
    )


def test_an_api_server_that_never_answers_changes_no_verdict(lab, scripted):
    gpu = lab.add_nvidia()
    trustme.CA().cert_pem.write_to_path(lab.folder / "ca.pem")
    (lab.folder / "token").write_text("secret\n")
    with socket.create_server(("127.0.0.1", 0)) as silent:
        server = f"https://127.0.0.1:{silent.getsockname()[1]}"
        lab.configure(
            "kubernetes",
            condition=True,
            taint=True,
            node="n1",
            api_server=server,
            token_file="token",
            ca_file="ca.pem",
        )
        daemon = lab.daemon()
        daemon.until_health("healthy")
        status = daemon.until(lambda status: status["notes"])
        assert "The node in Kubernetes is not up to date" in status["notes"][0]
        assert (status["health"], daemon.total("kubernetes_success")) == ("healthy", 0)
        lab.log_xid(gpu, 79)
        daemon.until_health("failed")
        assert daemon.stop() == 0


@pytest.mark.warm_torch
@pytest.mark.parametrize(("fault", "status"), [(None, 0), ("environment", 0), ("driver", 1)])
def test_the_init_container_blocks_a_job_only_for_the_machines_fault(lab, fault, status):
    job = yaml.safe_load((REPOSITORY / "deploy/kubernetes/doctor-init-container.yaml").read_text())
    [container] = job["spec"]["template"]["spec"]["initContainers"]
    card = lab.add_amd()
    python = lab.make_ad_hoc("lab")
    if fault == "environment":
        lab.python.plant("import", "throw", text="libtorch_hip.so: cannot open shared object file")
    if fault == "driver":
        card.bind(None)
    lab.save()
    path = {"PATH": f"{GPUWATCHD.rpartition('/')[0]}:{lab.variables['PATH']}"}
    argv = [
        *container["command"],
        *container["args"],
        f"--config={lab.config}",
        f"--sysroot={lab.root.path}",
        *python,
    ]
    done = subprocess.run(argv, env=lab.variables | path, capture_output=True, text=True)
    assert (done.returncode, done.stdout.startswith("YES")) == (status, fault is None), done


def test_netcheck_outside_a_job_says_how_to_start_it(lab):
    lab.variables = {
        name: value for name, value in lab.variables.items() if not name.startswith(("RANK", "SLURM"))
    }
    done = lab.json("netcheck", "--python", sys.executable)
    assert done["exit"] == 3
    assert "srun --ntasks-per-node=1" in done["error"]
