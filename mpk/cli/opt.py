"""`mpk-opt`: xdsl-opt with mpk's dialects, passes and CUDA target, and one message for each kind of bad input."""

import os
import sys
from collections.abc import Sequence
from contextlib import suppress

from xdsl.utils.arg_spec import parse_spec
from xdsl.utils.exceptions import ArgSpecParseError, DiagnosticException, ShrinkException
from xdsl.xdsl_opt_main import xDSLOptMain

from mpk.common.errors import Error, first_line
from mpk.common.files import write_file
from mpk.dialects import program
from mpk.dialects.upgrade import upgrade
from mpk.interop.universe import UNIVERSE

SEPARATOR = "// -----"
STANDARD_INPUT = 0


class Optimizer(xDSLOptMain):
    version_format = "mpk-opt, built on xDSL {xdsl_version}"

    # xDSL finds these by itself only where mpk is installed.
    def register_all_dialects(self) -> None:
        super().register_all_dialects()  # type: ignore[no-untyped-call]
        for name in UNIVERSE.all_dialects.keys() - set(self.ctx.registered_dialect_names):
            self.ctx.register_dialect(name, UNIVERSE.all_dialects[name])

    def register_all_passes(self) -> None:
        super().register_all_passes()  # type: ignore[no-untyped-call]
        self.available_passes |= UNIVERSE.all_passes

    def register_all_targets(self) -> None:
        super().register_all_targets()  # type: ignore[no-untyped-call]
        self.available_targets.update(UNIVERSE.all_targets)

    def setup_pipeline(self) -> None:
        super().setup_pipeline()  # type: ignore[no-untyped-call]
        target = parse_spec(self.args.target)
        if target.name in UNIVERSE.all_targets:  # a bad option is reported before any work is done
            UNIVERSE.all_targets[target.name]().from_spec(target)

    def run(self) -> None:
        text = program.read_text(STANDARD_INPUT if self.args.input_file in (None, "-") else self.args.input_file)
        outputs, lines = [], 0
        for piece in text.split(SEPARATOR) if self.args.split_input_file else [text]:
            outputs.append(self.process("\n" * lines + piece))  # so that messages give the file's line numbers
            lines += piece.count("\n")
        # Only now, so that a failure leaves an existing file as it was.
        output = f"{SEPARATOR}\n".join(outputs)
        if self.args.output_file in (None, "-"):
            print(output, end="", flush=True)
        else:
            write_file(self.args.output_file, output.encode())

    def process(self, text: str) -> str:
        """The output for one module, or its error if the flags say that such errors are expected."""
        name, expected = self.args.input_file or "stdin", self.args.parsing_diagnostics
        try:
            module = program.parse_unverified(text, name, self.ctx, not self.args.no_implicit_module)
            expected = self.args.verify_diagnostics
            upgrade(module)
            if not self.args.disable_verify:
                program.verify(module)
            self.apply_passes(module)
            return self.output_resulting_program(module)
        except (Error, DiagnosticException) as error:
            if not expected:
                raise
            return f"{error}\n"


def _optimizer(arguments: Sequence[str] | None) -> Optimizer:
    try:
        return Optimizer("Runs passes on mpk's IR, and prints it as MLIR or CUDA.", arguments)
    except ArgSpecParseError as error:
        raise Error(f"cannot parse the passes or the target: {error.args[0]}".rstrip()) from None
    except ValueError as error:
        raise Error(f"bad pass or option: {first_line(error)}; --help lists the passes") from None


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        optimizer = _optimizer(arguments)
        with suppress(ShrinkException):
            optimizer.run()
            return int(optimizer.args.shrink)  # with --shrink, only that exception is a success
        return 0
    except (Error, DiagnosticException) as error:
        print(f"mpk-opt: error: {error}", file=sys.stderr)
        return 1
    except BrokenPipeError:  # Python would report it again as it flushes at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main())
