"""With no command, report on this machine and check each op. `precompile` fills the compile cache, with no GPU."""

import argparse
import signal
from collections.abc import Sequence

from avkernels.cli import check, precompile


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m avkernels", description=__doc__)
    subparser = parser.add_subparsers(dest="command").add_parser("precompile", help="compile Hopper kernels ahead")
    precompile.add_arguments(subparser)
    arguments = parser.parse_args(argv)
    try:
        return check.run_checks() if arguments.command is None else precompile.fill_cache(arguments)
    except (ValueError, OSError) as error:
        parser.exit(2, f"{parser.prog}: error: {error}\n")
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
