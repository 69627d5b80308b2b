"""`omniweave convert`."""

from argparse import Namespace

from omniweave.conversion.convert import convert


def run(options: Namespace) -> None:
    arguments = {name: value for name, value in vars(options).items() if name != "command"}
    print(f"Wrote {convert(**arguments)}")
