"""The entry point for classifying probe output, job logs and the kernel log."""

import re
from collections.abc import Iterable
from pathlib import Path
from threading import Lock
from typing import Literal

from msgspec.structs import asdict, replace

from gpuwatchd.diagnosis.logs.addresses import GpuPaths
from gpuwatchd.diagnosis.logs.counters import start_counter
from gpuwatchd.diagnosis.logs.decoding import LINE_BYTES
from gpuwatchd.diagnosis.logs.job import JobReader
from gpuwatchd.diagnosis.logs.kernel_records import drivers_words
from gpuwatchd.diagnosis.logs.matcher import Matcher
from gpuwatchd.diagnosis.logs.results import Diagnosis, KernelFinding, LogFinding
from gpuwatchd.diagnosis.logs.roots import diagnose
from gpuwatchd.diagnosis.logs.rules import BUILT_IN, WEIGHTS, Origin, Rule, read_rules
from gpuwatchd.diagnosis.logs.scanner import Scanner
from gpuwatchd.diagnosis.logs.validation import checked_rules
from gpuwatchd.diagnosis.logs.wording import describe

TextSource = Literal["probe", "job", "kernel"]

# A job's log may be a pasted dmesg.
_ORIGINS: dict[TextSource, tuple[Origin, ...]] = {
    "probe": ("program", "probe"),
    "job": ("program", "kernel"),
    "kernel": ("kernel",),
}
_PID = re.compile(r"\b(?:pid[=: ] ?'?|Killed process )(\d{1,7})\b")
_LINE_BREAK = re.compile(r"(?:\n|\\x0a)\s*(?:NVRM: )?")


class Classifier:
    """Finds the causes of failure in log text, with the built-in rules and a site's own.

    Safe to share between threads.
    """

    def __init__(self, site_rules: Path | None = None) -> None:
        # Only site rules are validated here. Tests validate the built-in ones, so a start need not compile
        # them all.
        own = checked_rules(site_rules) if site_rules else ()
        # A record-only rule does not replace the built-in one of its id.
        rules = {(rule.id, rule.record_only): rule for rule in own}
        for _, rule in read_rules(BUILT_IN):
            rules.setdefault((rule.id, False), rule)
        self._rules = tuple(rules.values())
        self._has_record_only = any(rule.record_only for rule in self._rules)
        self._matchers: dict[tuple[TextSource, bool], Matcher] = {}
        self._lock = Lock()

    def classify(self, text: str, *, source: TextSource, gpu_paths: GpuPaths | None = None) -> Diagnosis:
        return self.explain([("", [text.encode(errors="replace")])], source=source, gpu_paths=gpu_paths)

    def explain(
        self,
        logs: Iterable[tuple[str, Iterable[bytes]]],
        *,
        source: TextSource = "job",
        gpu_paths: GpuPaths | None = None,
    ) -> Diagnosis:
        """Diagnose one job from its logs, each a name and its bytes in chunks."""
        job = JobReader() if source == "job" else None
        scanner = Scanner(self._matcher(source), gpu_paths, job)
        for name, chunks in logs:
            scanner.read(name, chunks)
        if job:
            return job.diagnosis(scanner.counters)
        return diagnose(scanner.counters, from_probe=source == "probe")

    def record_only_matches(self, text: str) -> list[LogFinding]:
        """What the record-only rules would make of a probe's output."""
        if not self._has_record_only:
            return []
        scanner = Scanner(self._matcher("probe", record_only=True), None, None)
        scanner.read("", [text.encode(errors="replace")])
        return list(diagnose(scanner.counters, from_probe=True).findings)

    def match_kernel(self, message: str, gpu_paths: GpuPaths | None = None) -> KernelFinding | None:
        """Judge one record of the kernel log by itself. A hang is critical until a recovery follows."""
        line = _LINE_BREAK.sub(" ", message[:LINE_BYTES]).encode(errors="replace")
        words = drivers_words(line)
        hits = self._matcher("kernel").hits(words) if words else []
        if words and self._has_record_only:
            hits = [*hits, *self._matcher("kernel", record_only=True).hits(words)]
        # A record-only rule comes last, so that it never hides a message from one that acts.
        for hit in sorted(hits, key=lambda hit: (hit.rule.record_only, WEIGHTS.index(hit.rule.weight))):
            counter = start_counter(hit, line, gpu_paths)
            if counter and counter.rule.weight != "aside":
                pid = _PID.search(message, 0, LINE_BYTES)
                found = describe(counter, from_probe=False)
                if hit.rule.record_only:
                    notice = replace(found, severity="notice")
                    return KernelFinding(**asdict(notice), rule=hit.rule.id, record_only=True)
                return KernelFinding(
                    **asdict(replace(found, severity="notice") if hit.rule.counts_before else found),
                    rule=hit.rule.id,
                    xid=hit.code if hit.rule.code_table == "xid" else None,
                    pid=(int(pid[1]) or None) if pid else None,
                    user_fault=hit.rule.user_fault,
                    recovering=hit.rule.recovering,
                    recovered=hit.rule.recovered,
                    reset=hit.rule.reset,
                    counts_before=hit.rule.counts_before,
                )
        return None

    def match_xid(self, code: int, gpu: str | None = None) -> KernelFinding | None:
        """Judge an Xid by its number alone, as NVML reports it. None if it means no harm."""
        found = self.match_kernel(f"NVRM: Xid {code}")
        return found and replace(found, gpu=gpu, evidence=(f"NVML reported Xid {code}",))

    def _matcher(self, source: TextSource, *, record_only: bool = False) -> Matcher:
        with self._lock:
            if (source, record_only) not in self._matchers:
                rules: dict[str, Rule] = {}
                for rule in self._rules:
                    # A job's log never changes a verdict, so every rule may speak there.
                    if rule.origin in _ORIGINS[source] and (
                        source == "job" or rule.record_only == record_only
                    ):
                        rules.setdefault(rule.id, rule)
                self._matchers[source, record_only] = Matcher(list(rules.values()))
            return self._matchers[source, record_only]
