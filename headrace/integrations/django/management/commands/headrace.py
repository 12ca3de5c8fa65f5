"""`manage.py headrace`: the whole command line, with Django set up and its settings in force."""

from argparse import REMAINDER, ArgumentParser

from django.core.management.base import BaseCommand

from headrace.cli.main import main


class Command(BaseCommand):
    help = "Run any headrace command with this project's settings, as in: headrace run shop.handlers:worker"
    requires_system_checks = ()

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("args", nargs=REMAINDER, metavar="COMMAND ...")

    def handle(self, *args: str, **_: object) -> None:
        try:
            main(args)
        except SystemExit as ended:
            if ended.code:
                raise
