"""The command line."""

import io
import os
import sys
from collections.abc import Sequence

from lm.cli import arguments
from lm.storage import explain
from lm.util import console, machine
from lm.util.errors import EXIT_PEER_LOST, EXIT_USER_ERROR, PeerLost, UserError

__all__ = ["main"]


@console.without_propagation()
def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    try:
        machine.check_only_one()
        if asked := {"-h", "--help", "--version"} & set(argv):
            from lm.cli.help import help_text, version

            print(version() if asked == {"--version"} else help_text(argv), flush=True)
            return 0
        flags, changes = arguments.parse(argv)
        from lm.cli import modes

        return modes.run(flags, changes)
    except BrokenPipeError:  # As under `| head`.
        console.discard(sys.stdout)
        return 141
    except (UserError, OSError) as error:
        console.fail(explain(error) if isinstance(error, OSError) else str(error))
        return EXIT_USER_ERROR
    except PeerLost as error:
        console.fail(str(error))
        os._exit(EXIT_PEER_LOST)  # An orderly shutdown would wait for the lost process.
    except KeyboardInterrupt:
        return 130
