"""Finding the configuration file and applying command-line options on top of it."""

import os
import sys
from collections.abc import Callable
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from gpuwatchd.config.address import NO_PORT, parse_address
from gpuwatchd.config.durations import Duration
from gpuwatchd.config.locations import SYSTEM_STATE, default_config_file, default_state_dir, service_user
from gpuwatchd.config.serving import SERVING_PATHS, LogFormat
from gpuwatchd.config.settings import EnvironmentSettings, Settings, SiteProbe
from gpuwatchd.config.toml_file import convert_document, read_document
from gpuwatchd.machines.folders import Purpose, StateFolder
from gpuwatchd.model.environment import Environment
from gpuwatchd.model.errors import UsageError
from gpuwatchd.worker.cases import QUICK_PROBES

# The commands that do not sample the machine.
_PURPOSES: dict[str | None, Purpose] = {
    "status": "ask",
    "doctor": "ask",
    "netcheck": "ask",
    "events": "read",
    "pause": "change",
    "resume": "change",
    "clear": "change",
    "slurm": "change",
}
# One environment's failure decides these commands' verdicts, so they use an advisory one only if it is named.
_WITHOUT_ADVISORY = ("snapshot", "compare", "selftest", "explain", "netcheck")


class Overrides(Struct, frozen=True, kw_only=True):
    """The command-line options that outrank the file."""

    command: str | None = None
    # Set where the command's options, and not its name, say what it needs the state folder for.
    purpose: Purpose | None = None
    config: str | None = None
    state_dir: str | None = None
    sysroot: str | None = None
    listen: str | None = None
    log_format: LogFormat | None = None
    interval: Duration | None = None
    timeout: Duration | None = None
    python: tuple[str, ...] = ()
    environment: tuple[str, ...] = ()
    image: tuple[str, ...] = ()
    # Given an image's name and the sysroot, returns its environment. That depends on the machine's GPUs.
    image_environment: Callable[[str, str], Environment] | None = None
    user: str | None = None
    # Whether to do without any configuration file.
    defaults_only: bool = False


class Configuration(Struct, frozen=True, kw_only=True):
    """The settings in effect: the file with command-line overrides applied and paths made absolute."""

    file: Path | None
    settings: Settings
    state_folder: StateFolder
    environments: tuple[Environment, ...]
    # The names of `environments`, plus those in the file that the command line did not select.
    environment_names: frozenset[str]
    # Those that --python or --image names for one command only. The daemon's own are not among them.
    ad_hoc_environments: frozenset[str] = frozenset()
    # Those in the file that are advisory, whether the command line selected them or not.
    advisory_environments: frozenset[str] = frozenset()
    # Whether --timeout gives this one command a shorter deadline than the file does.
    has_short_deadline: bool = False
    # The keys that the file's [history] table has. Only these change the limits that are stored.
    named_history_limits: frozenset[str] = frozenset()

    @property
    def quick_probes(self) -> tuple[str, ...]:
        """The quick level's probes, minus any built-in one whose name a site's own probe uses."""
        taken = {probe.name for probe in self.settings.probe}
        return tuple(probe for probe in QUICK_PROBES if probe not in taken)

    @property
    def state_dir(self) -> Path:
        """This machine's state folder: `settings.state_dir` itself, or a sub-folder if that is another's."""
        return self.state_folder.path

    @property
    def address(self) -> str | None:
        """What to listen on, if anything."""
        return None if self.settings.listen.lower() == NO_PORT else self.settings.listen

    @property
    def sysroot(self) -> Path:
        return Path(self.settings.sysroot)

    @property
    def rules_dir(self) -> Path | None:
        return Path(self.settings.logs.rules_dir) if self.settings.logs.rules_dir else None

    @property
    def advisories_dir(self) -> Path | None:
        return Path(self.settings.advisories.dir) if self.settings.advisories.dir else None


def load_configuration(overrides: Overrides) -> Configuration:
    file = _file(overrides)
    document = read_document(file) if file else {}
    stored = convert_document(document, file, Settings) if file else Settings()
    folder = file.parent if file else Path()
    serving_paths = {
        name: _first_path(None, getattr(stored.serving, name), folder) or "" for name in SERVING_PATHS
    }
    settings = replace(
        stored,
        listen=(stored.listen if overrides.listen is None else overrides.listen).strip(),
        log_format=overrides.log_format or stored.log_format,
        state_dir=_first_path(overrides.state_dir, stored.state_dir, folder)
        or str(default_state_dir(for_daemon=overrides.command == "run")),
        sysroot=_first_path(overrides.sysroot, stored.sysroot, folder) or "/",
        serving=replace(stored.serving, **serving_paths),
        kubernetes=replace(
            stored.kubernetes,
            token_file=_absolute(stored.kubernetes.token_file, folder),
            ca_file=_absolute(stored.kubernetes.ca_file, folder),
        ),
        probes=replace(
            stored.probes,
            interval=overrides.interval or stored.probes.interval,
            timeout=overrides.timeout or stored.probes.timeout,
        ),
        logs=replace(
            stored.logs,
            jobs=tuple(_absolute(pattern, folder) for pattern in stored.logs.jobs),
            rules_dir=_first_path(None, stored.logs.rules_dir, folder) or "",
        ),
        advisories=replace(stored.advisories, dir=_first_path(None, stored.advisories.dir, folder) or ""),
        discovery=replace(
            stored.discovery, paths=tuple(_absolute(pattern, folder) for pattern in stored.discovery.paths)
        ),
        probe=tuple(_anchored_probe(probe, folder) for probe in stored.probe),
        environment=_chosen_environments(stored, overrides, folder),
    )
    if settings.listen.lower() != NO_PORT:
        parse_address(settings.listen)
    if not os.path.isdir(settings.sysroot):
        raise UsageError(f"sysroot {settings.sysroot} is not a folder; name the one that holds sys and proc")
    own_python = Environment(name="default", kind="default", argv=(sys.executable,), user=overrides.user)
    images = _images(overrides, settings.sysroot)
    environments = (*map(_environment, settings.environment), *images) or (own_python,)
    ad_hoc = frozenset((*map(_program, overrides.python), *(each.name for each in images)))
    if user := service_user(Path(settings.state_dir)):
        environments = tuple(
            each if each.user or each.name in ad_hoc else replace(each, user=user) for each in environments
        )
    names = frozenset((*(each.name for each in environments), *(each.name for each in stored.environment)))
    is_one_off = overrides.command != "run"
    return Configuration(
        file=file,
        settings=settings,
        state_folder=StateFolder(
            top=Path(settings.state_dir),
            purpose=overrides.purpose or _PURPOSES.get(overrides.command, "observe"),
            sysroot=settings.sysroot if overrides.sysroot or settings.sysroot != "/" else None,
            is_default=not (overrides.state_dir or stored.state_dir.strip()),
            is_system=Path(settings.state_dir) == SYSTEM_STATE,
        ),
        environments=environments,
        environment_names=names,
        ad_hoc_environments=ad_hoc if is_one_off else frozenset(),
        advisory_environments=frozenset(each.name for each in stored.environment if each.advisory),
        has_short_deadline=is_one_off and settings.probes.timeout < stored.probes.timeout,
        named_history_limits=frozenset(document.get("history", ())),
    )


def _file(overrides: Overrides) -> Path | None:
    if overrides.defaults_only:
        return None
    return Path(_absolute(overrides.config)) if overrides.config is not None else default_config_file()


def _images(overrides: Overrides, sysroot: str) -> list[Environment]:
    make = overrides.image_environment
    made = [make(name, sysroot) for name in overrides.image] if make else []
    return list({each.name: replace(each, user=overrides.user) for each in made}.values())


def _absolute(path: str, folder: Path = Path()) -> str:
    # Never resolves links: a venv's python is one, and only its own path selects the venv.
    return os.path.abspath(folder / os.path.expanduser(path.strip()))


def _first_path(option: str | None, stored: str, folder: Path) -> str | None:
    if option:
        return _absolute(option)
    return _absolute(stored, folder) if stored.strip() else None


def _program(program: str, folder: Path = Path()) -> str:
    """Make a program's path absolute. A bare name is left as it is, to be looked up on PATH."""
    return _absolute(program, folder) if "/" in program else program.strip()


def _chosen_environments(
    stored: Settings, overrides: Overrides, folder: Path
) -> tuple[EnvironmentSettings, ...]:
    configured = {entry.name: entry for entry in stored.environment}
    for name in overrides.environment:
        if name not in (configured or ["default"]):
            known = ", ".join(configured) or "default"
            raise UsageError(f"no environment is named {name!r:.80}; use one of: {known}")
    deciding = [name for name, entry in configured.items() if not entry.advisory]
    usual = deciding if deciding and overrides.command in _WITHOUT_ADVISORY else list(configured)
    names = overrides.environment or (() if overrides.python or overrides.image else usual)
    chosen = {name: _anchored(configured[name], folder) for name in names if name in configured}
    for python in map(_program, overrides.python):
        # Named by its path, so that its record never mixes with a configured environment's.
        try:
            chosen[python] = EnvironmentSettings(name=python, python=python)
        except ValueError:
            raise UsageError(f"--python {python!r:.80} is no usable path; name an interpreter") from None
    return tuple(replace(entry, user=overrides.user or entry.user) for entry in chosen.values())


def _anchored(entry: EnvironmentSettings, folder: Path) -> EnvironmentSettings:
    if entry.command:
        return replace(entry, command=(_program(entry.command[0], folder), *entry.command[1:]))
    return replace(entry, python=_program(entry.python or "", folder))


def _anchored_probe(probe: SiteProbe, folder: Path) -> SiteProbe:
    if probe.script:
        return replace(probe, script=_absolute(probe.script, folder))
    # Anything else is a name on the Hugging Face hub.
    is_folder = (probe.model or "").startswith(("/", ".", "~"))
    return replace(probe, model=_absolute(probe.model or "", folder)) if is_folder else probe


def _environment(entry: EnvironmentSettings) -> Environment:
    return Environment(
        name=entry.name,
        kind="command" if entry.command else "python",
        argv=entry.command or (entry.python or "",),
        variables={name: str(value) for name, value in entry.env.items()},
        user=entry.user,
        advisory=entry.advisory,
    )
