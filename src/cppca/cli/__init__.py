"""The `cppca` command: argument parsing and printing only.

Commands reach the library through `cppca`, whose names load on first use, so `--help` is quick.
"""

import atexit
import gc
import os
import signal
import sys
from collections.abc import Sequence
from typing import Any

import click

from cppca.cli import analysis, convert, info, printing, sensor, signals
from cppca.errors import CPPCAError, describe

# Loading NumPy and Numba makes about this many objects, none of them garbage.
_OBJECTS_AT_START = 200_000
# In the order of --help.
_EVERYDAY = analysis.demo, convert.encode, convert.decode, info.info, info.quicklook, info.compare
_OTHER = analysis.detect, analysis.fit, analysis.learn, sensor.stream, sensor.export, analysis.sweep


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)

    def main(self, args: Sequence[str] | None = None, *rest: Any, **named: Any) -> Any:
        if args is None and "numpy" not in sys.modules:  # The process is ours.
            os.environ["OPENBLAS_NUM_THREADS"] = "1"  # cppca has its own; these would only spin.
            # Garbage collection at start and at exit would take a quarter of a short command.
            gc.set_threshold(_OBJECTS_AT_START)
            atexit.register(gc.freeze)
            # Before and after the work there is nothing to tidy, so Ctrl-C needs no traceback.
            if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
                signal.signal(signal.SIGINT, signal.SIG_DFL)
        with printing.any_encoding():
            return super().main(args, *rest, **named)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            with signals.on_stop(signals.leave), printing.notices():
                return super().invoke(ctx)
        except BrokenPipeError:
            raise
        except (CPPCAError, MemoryError, OSError) as error:
            raise click.ClickException(describe(error)) from None


@click.group(
    cls=_Commands,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    commands=[*_EVERYDAY, *_OTHER],
)
@click.version_option(package_name="cppca")
def main() -> None:
    """Store hyperspectral cubes without loss, within a bound on every sample, or at a size or a
    quality. For compressive imaging, keep random projections of each spectrum, and recover the
    cube from those alone.

    \b
    Start with:
      cppca demo
      cppca encode scene.hdr scene.cppca
      cppca decode scene.cppca out.hdr
      cppca compare scene.hdr out.hdr --report report.html

    Each command has its own --help. Rows, columns and bands count from 0.
    """
