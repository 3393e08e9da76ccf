"""Tools for before, during and after a DiLoCo run. Paths may be local, or s3:// URLs with the usual AWS variables."""

import argparse
import sys
from collections.abc import Sequence
from importlib.metadata import version

from lightning_diloco.command import check, export, inspection, plan, report

COMMANDS = {"check": check, "plan": plan, "inspect": inspection, "report": report, "export": export}


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    try:
        return options.action(options)
    except (OSError, ValueError) as error:
        print(f"lightning-diloco: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="lightning-diloco", description=__doc__)
    parser.add_argument("--version", action="version", version=version("lightning-diloco"))
    commands = parser.add_subparsers(required=True, metavar=f"{{{','.join(COMMANDS)}}}")
    for name, module in COMMANDS.items():
        command = commands.add_parser(name, help=module.SUMMARY, description=module.SUMMARY)
        command.set_defaults(action=module.run)
        module.add_arguments(command)
    return parser
