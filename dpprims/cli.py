"""The `dpprims` command."""

import argparse
import sys
from importlib.metadata import version
from pathlib import Path

from dpprims.commands import devices, models, setup
from dpprims.graph.explanation import printable
from dpprims.runtime.errors import CompileError


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="dpprims", description="Deep-learning primitives for oneAPI devices.")
    parser.add_argument("--version", action="version", version=version("dpprims"))
    commands = parser.add_subparsers(required=True, metavar="command")
    commands.add_parser("devices", help="list the devices that dpprims can run on").set_defaults(run=devices.show)
    commands.add_parser("setup", help=setup.prepare.__doc__).set_defaults(run=setup.prepare)

    model_commands = {}
    for function in (models.run, models.bench, models.explain, models.tune):
        command = model_commands[function] = commands.add_parser(
            function.__name__, help=function.__doc__, description=function.__doc__
        )
        command.set_defaults(run=function)
        command.add_argument("model", type=Path, help="an .onnx file")
        command.add_argument(
            "inputs",
            nargs="*",
            metavar="INPUT",
            help="FILE.npy (in the model's order), NAME=FILE.npy, FILE.npz or FILE.safetensors",
        )
        command.add_argument(
            "-i", "--input", action="append", default=[], dest="more_inputs", metavar="INPUT", help="the same as INPUT"
        )
        command.add_argument("--device", help="such as cpu, gpu or level_zero:gpu:0")
        command.add_argument("--precision", choices=("float32", "bfloat16"), help="bfloat16 permits 16-bit products")
        if function is not models.run:
            command.add_argument(
                "--shape",
                action="append",
                default=[],
                metavar="NAME=SIZES",
                help="of an input that has no file (x=8,3,224,224), or of a free size (batch=8); others are 1",
            )
    model_commands[models.run].add_argument(
        "-o", "--output", type=Path, help="a .npz file, or a .npy file for a model with one output"
    )
    model_commands[models.bench].add_argument(
        "--seconds", type=float, default=2.0, help="how long to time for (default: 2)"
    )
    model_commands[models.bench].add_argument(
        "--trace", type=Path, metavar="FILE.json", help="write each launch, for Perfetto"
    )
    model_commands[models.explain].add_argument(
        "--dot", "--graphviz", type=Path, metavar="FILE.dot", help="write the graph, for Graphviz"
    )
    return parser


def main() -> int:
    parser = _parser()
    arguments, rest = parser.parse_known_args()
    if rest and (not hasattr(arguments, "inputs") or any(each.startswith("-") for each in rest)):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    if hasattr(arguments, "inputs"):  # argparse stops collecting these at the first option
        arguments.inputs += rest + arguments.more_inputs
    try:
        return int(arguments.run(arguments) or 0)
    except (ValueError, TypeError, OSError, MemoryError) as error:
        print(f"dpprims: {printable(str(error))}", file=sys.stderr)
        return 1
    except CompileError as error:
        print(f"dpprims: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
