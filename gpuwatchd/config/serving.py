"""Settings for serving metrics and status. docs/configuration.md describes them."""

from typing import Literal

from gpuwatchd.config.section import Section

LogFormat = Literal["auto", "text", "journal", "json"]
# Which tool's labels to imitate when replacing Wikimedia's prometheus-amd-rocm-stats.py.
RocmNames = Literal["off", "rocm-smi", "amd-smi"]

SERVING_PATHS = ("certificate_file", "key_file", "client_ca_file", "token_file", "textfile")


class ServingSettings(Section, frozen=True, kw_only=True):
    """The [serving] table: TLS, client authentication, and other forms of metrics output."""

    certificate_file: str = ""
    # If empty, the key is in the certificate's file.
    key_file: str = ""
    client_ca_file: str = ""
    # If empty, any certificate from that authority is accepted.
    client_names: tuple[str, ...] = ()
    token_file: str = ""
    textfile: str = ""
    amd_rocm_names: RocmNames = "off"

    def __post_init__(self) -> None:
        paths = {name: getattr(self, name).strip() for name in SERVING_PATHS}
        for name, path in paths.items():
            if "\0" in path:
                raise ValueError(f"{name} holds a NUL character; remove it")
            # Taken as unset, it would quietly leave the port open to all.
            if getattr(self, name) and not path:
                raise ValueError(f"{name} is only spaces; name a file or remove the line")
        for name in ("key_file", "client_ca_file"):
            if paths[name] and not paths["certificate_file"]:
                raise ValueError(f"{name} has no effect without TLS; set certificate_file too")
        if self.client_names and not paths["client_ca_file"]:
            raise ValueError("client_names has no effect without client certificates; set client_ca_file too")
        if paths["textfile"] and not paths["textfile"].endswith(".prom"):
            raise ValueError(
                "node_exporter reads only files that end in .prom; "
                "write textfile like /var/lib/prometheus/node-exporter/gpuwatchd.prom"
            )
