"""Options and kinds of value that several commands have."""

import argparse

from gpuwatchd.config.durations import Duration


class _AppendSide(argparse.Action):
    """Also keeps the order between --python and --environment, which tells `compare` old from new."""

    def __call__(
        self, parser: object, namespace: argparse.Namespace, value: object, option: str | None = None
    ) -> None:
        setattr(namespace, self.dest, [*(getattr(namespace, self.dest) or ()), value])
        namespace.sides = (*namespace.sides, (self.dest, value))


def duration(text: str) -> Duration:
    try:
        return Duration.parse(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def positive(text: str) -> int:
    if not (text.isascii() and text.isdigit() and len(text) < 10 and int(text) > 0):
        raise argparse.ArgumentTypeError(f"{text!r:.40} is not a whole number from 1 to 999999999")
    return int(text)


def gpu_option(parser: argparse.ArgumentParser, meaning: str) -> None:
    parser.add_argument(
        "--gpu",
        metavar="ID",
        action="append",
        default=[],
        help=f"{meaning}: a PCI address, UUID or index (repeatable)",
    )


def environment_options(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(sides=())
    group = parser.add_argument_group("environments")
    group.add_argument(
        "--python",
        metavar="PATH",
        action=_AppendSide,
        help="probe this interpreter instead of the configured ones",
    )
    group.add_argument(
        "--environment", metavar="NAME", action=_AppendSide, help="probe only this configured environment"
    )
    group.add_argument("--user", metavar="NAME", help="whom root runs workers as")
    group.add_argument("--timeout", metavar="DURATION", type=duration, help="one case's deadline")
