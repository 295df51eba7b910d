"""Notices for the user, on standard error. The logger "mpk" turns them off or sends them elsewhere."""

import logging
import sys


class _StandardError(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print(f"mpk: {record.getMessage()}", file=sys.stderr)


_logger = logging.getLogger("mpk")
_logger.addHandler(_StandardError())
_logger.setLevel(_logger.level or logging.INFO)
_logger.propagate = False

notice, warn = _logger.info, _logger.warning
