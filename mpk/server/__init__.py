"""`mpk serve`: OpenAI's API over HTTP."""

from argparse import Namespace
from importlib.util import find_spec

from mpk.errors import Error


def serve(options: Namespace) -> None:
    if missing := [name for name in ("fastapi", "uvicorn", "prometheus_client") if not find_spec(name)]:
        raise Error(f'mpk serve needs {" and ".join(missing)}; install what it needs with: pip install ".[serve]"')
    from mpk.commands import lead_or_follow
    from mpk.server.process import run

    lead_or_follow(run, options)
