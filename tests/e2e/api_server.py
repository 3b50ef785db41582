"""A real Kubernetes API server on etcd. It has no nodes, so no pod runs."""

import contextlib
import json
import secrets
import signal
import subprocess
from pathlib import Path

import trustme

from tests.e2e.chart import TOOLS
from tests.support.lab import eventually

_ETCD, _ETCD_PEER, _PORT = "http://127.0.0.1:12379", "http://127.0.0.1:12380", 16443


class ApiServer:
    def __init__(self, folder):
        self._folder = folder
        self._servers = []
        self.variables = {"HOME": str(folder), "KUBECONFIG": str(folder / "kubeconfig")}

    def start(self):
        self._write_credentials()
        self._serve(
            "etcd",
            "--data-dir=etcd",
            f"--listen-client-urls={_ETCD}",
            f"--advertise-client-urls={_ETCD}",
            f"--listen-peer-urls={_ETCD_PEER}",
        )
        self._serve(
            "kube-apiserver",
            f"--etcd-servers={_ETCD}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            f"--secure-port={_PORT}",
            "--tls-cert-file=server.pem",
            "--tls-private-key-file=server.key",
            "--token-auth-file=tokens.csv",
            "--authorization-mode=RBAC",
            "--allow-privileged",
            "--service-account-issuer=https://test.invalid",
            "--service-account-key-file=server.key",
            "--service-account-signing-key-file=server.key",
            "--service-cluster-ip-range=10.96.0.0/24",
        )
        eventually(lambda: self.kubectl("get", "--raw=/readyz", check=False) == "ok", "the API server")
        definitions = f"--filename={Path(__file__).with_name('operator_resources.yaml')}"
        self.kubectl("create", definitions)
        self.kubectl("wait", "--for=condition=Established", "--timeout=100s", definitions)

    def stop(self):
        for server in reversed(self._servers):
            server.kill()
            server.wait()

    @contextlib.contextmanager
    def frozen(self):
        """It accepts connections, and answers none."""
        self._servers[-1].send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._servers[-1].send_signal(signal.SIGCONT)

    def kubectl(self, *words, stdin=None, check=True):
        done = subprocess.run(
            [TOOLS / "kubectl", *words], input=stdin, env=self.variables, capture_output=True, text=True
        )
        assert not (check and done.returncode), done.stderr
        return done.stdout if done.returncode == 0 else done.stderr

    def get(self, *words):
        return json.loads(self.kubectl("get", "--output=json", *words))

    def _write_credentials(self):
        authority, token = trustme.CA(key_type=trustme.KeyType.RSA), secrets.token_hex()
        server = authority.issue_cert("127.0.0.1", key_type=trustme.KeyType.RSA)
        authority.cert_pem.write_to_path(self._folder / "ca.pem")
        server.cert_chain_pems[0].write_to_path(self._folder / "server.pem")
        server.private_key_pem.write_to_path(self._folder / "server.key")
        (self._folder / "tokens.csv").write_text(f"{token},admin,1,system:masters\n")
        cluster = {"server": f"https://127.0.0.1:{_PORT}", "certificate-authority": "ca.pem"}
        kubeconfig = {
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "admin", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "admin"}}],
            "current-context": "test",
        }
        (self._folder / "kubeconfig").write_text(json.dumps(kubeconfig))

    def _serve(self, program, *words):
        with (self._folder / f"{program}.log").open("w") as log:
            argv = [TOOLS / program, *words]
            self._servers.append(subprocess.Popen(argv, cwd=self._folder, stdout=log, stderr=log))
