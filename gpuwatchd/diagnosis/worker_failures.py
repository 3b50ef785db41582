"""Naming the cause of one failure of a worker."""

from msgspec.structs import replace

from gpuwatchd.diagnosis.causes import catalogue, finding
from gpuwatchd.diagnosis.logs import Classifier
from gpuwatchd.model.environment import Environment
from gpuwatchd.model.findings import Finding
from gpuwatchd.model.results import Outcome

NO_TORCH = "no-torch"
_COSMETIC_CAUSES = ("amdgpu_ids_missing", "amdgpu_ids_stale")
_EVIDENCE_LINES = 3


def diagnose_failure(
    classifier: Classifier,
    outcome: Outcome,
    message: str,
    text: str,
    *,
    on_gpu: bool,
    cause: str | None = None,
) -> Finding:
    """`text` is what the worker printed and raised; `on_gpu` is whether it had got as far as using a GPU."""
    found = _diagnose(classifier, outcome, message, text, on_gpu, cause)
    recorded = (
        f"the record-only rule {each.rule} would call this {each.cause}"
        for each in classifier.record_only_matches(f"{text}\n{message}")
    )
    return replace(found, evidence=(*found.evidence, *recorded))


def _diagnose(
    classifier: Classifier, outcome: Outcome, message: str, text: str, on_gpu: bool, cause: str | None
) -> Finding:
    root = None if cause else classifier.classify(f"{text}\n{message}", source="probe").root
    if root:
        evidence = (
            root.evidence if any(message in line for line in root.evidence) else (*root.evidence, message)
        )
        return replace(plain(root), evidence=evidence, count=1)
    if cause is None:
        cause = {"crash": "crashed", "timeout": "gpu_hang" if on_gpu else "unclassified"}.get(
            outcome, "unclassified"
        )
    last_lines = [line for line in text.splitlines() if line.strip() and line not in message][
        -_EVIDENCE_LINES:
    ]
    return finding(cause, summary=message, evidence=last_lines, advice=catalogue()[cause].probe_advice)


def cosmetic_findings(classifier: Classifier, output: str) -> list[Finding]:
    """Harmless complaints, which are worth a notice even when every case passes."""
    if not output.strip():
        return []
    findings = classifier.classify(output, source="probe").findings
    return [plain(found) for found in findings if found.cause in _COSMETIC_CAUSES]


def no_torch(environment: Environment) -> Finding:
    if environment.kind == "default":
        return finding(
            "library_missing",
            subject=NO_TORCH,
            severity="notice",
            summary="no environment is configured, and gpuwatchd's own Python has no torch",
            advice="Pass --python with an interpreter that has torch, or configure an [[environment]].",
        )
    return finding(
        "library_missing",
        subject=NO_TORCH,
        summary=f"torch is not installed in {environment.name}",
        advice="Install torch there, or name an interpreter that has it.",
    )


def plain(found: Finding) -> Finding:
    """Return `found` as a base Finding, without the fields that a subclass adds."""
    return Finding(**{name: getattr(found, name) for name in Finding.__struct_fields__})
