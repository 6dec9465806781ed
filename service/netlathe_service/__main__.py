"""The entry point of `python -m netlathe_service`, which runs the `netlathe` command."""

from netlathe_service.cli import main

main()
