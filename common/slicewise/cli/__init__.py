"""The `slicewise` command. Parsing imports next to nothing; each command imports what it needs."""

from collections.abc import Sequence

from slicewise.cli import commands
from slicewise.cli.parser import make_parser
from slicewise.system.console import one_line_errors
from slicewise.system.process import set_up_command


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command that `arguments` give, or else the one that the process was started with."""
    set_up_command(is_whole_process=arguments is None)
    with one_line_errors():
        options = vars(make_parser().parse_args(arguments))
        getattr(commands, f"run_{options.pop('command')}")(**options)
