"""The body of a rank's process, in a module that a fresh process can import."""

import os
import sys
from datetime import timedelta

from mpk.cli.main import main
from mpk.engine.batching import team


def run_rank(environment, log, arguments):
    os.environ.update(environment)
    os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), sys.stderr.fileno())
    team.SILENCE = timedelta(seconds=8)
    sys.exit(main(arguments))
