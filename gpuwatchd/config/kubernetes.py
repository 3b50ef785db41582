"""The [kubernetes] table."""

import re

from gpuwatchd.config.section import Section


class KubernetesSettings(Section, frozen=True, kw_only=True):
    """The [kubernetes] table: what the daemon keeps on its node. The defaults suit a pod."""

    condition: bool = False
    taint: bool = False
    # If empty, $NODE_NAME; and the address that Kubernetes gives every pod.
    node: str = ""
    api_server: str = ""
    token_file: str = "/var/run/secrets/kubernetes.io/serviceaccount/token"
    ca_file: str = "/var/run/secrets/kubernetes.io/serviceaccount/ca.crt"

    def __post_init__(self) -> None:
        if self.taint and not self.condition:
            raise ValueError(
                "taint needs condition = true, by which the brake counts the GPU nodes; add that"
            )
        if self.api_server and not re.fullmatch(r"https://[\w.:\[\]-]+/?", self.api_server, re.ASCII):
            raise ValueError(
                f"{self.api_server!r:.60} is no API server; write it like 'https://10.0.0.1:6443'"
            )
        if "\0" in self.token_file + self.ca_file:
            raise ValueError("a path holds a NUL character; remove it")
