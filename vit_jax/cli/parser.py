"""The command line's flags.

A command imports its libraries only when it runs, so --help is fast.
"""

import argparse
import difflib
import importlib
import os
import sys
import time
from typing import Any, NoReturn

from vit_jax import __version__
from vit_jax.config import packaged_configs
from vit_jax.config.keys import PRECISIONS
from vit_jax.messages import MODEL_KINDS, InputError

# The file of each command that does not have one of its own name.
_HOMES = {"compare": "sweep", "embed": "predict", "search": "predict"}
_HOMES |= dict.fromkeys(("explain", "report", "audit"), "pages")
_HOMES |= dict.fromkeys(("label", "serve"), "apps")
_OVERRIDE = "--config."
_KEYS = "A config key is set as in --config.train.epochs=5, and --dry-run prints every key"


def _add_table_forms(parser: argparse.ArgumentParser) -> None:
    forms = {"json": "a JSON line for each group", "csv": "a table for a spreadsheet"}
    add = parser.add_mutually_exclusive_group().add_argument
    for form, about in (forms | {"latex": "a table for a paper"}).items():
        add(f"--{form}", dest="form", action="store_const", const=form, help=f"print {about}")


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        formatter = argparse.RawDescriptionHelpFormatter
        super().__init__(allow_abbrev=False, formatter_class=formatter, **options)

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. For the flags, run: {self.prog} --help")


def parse(argv: list[str]) -> argparse.Namespace:
    started = time.perf_counter()
    name = os.path.basename(sys.argv[0])
    program = {"main.py": "python main.py", "__main__.py": "python -m vit_jax"}.get(name, name)
    commands = _commands(program)
    if argv and not argv[0].startswith("-"):
        command = argv[0]
        if command not in commands:
            close = "".join(
                f" Did you mean {c}?" for c in difflib.get_close_matches(command, commands)
            )
            raise InputError(
                f"Unknown command {command!r}.{close} The commands are {', '.join(commands)}. "
                "To train, give only --config=NAME --workdir=DIR."
            )
        flags, overrides = _split_overrides(argv[1:]) if command == "sweep" else (argv[1:], {})
        arguments = commands[command].parse_intermixed_args(flags)
    else:
        command = "train"
        flags, overrides = _split_overrides(argv)
        parser = _training(program, commands)
        arguments, unknown = parser.parse_known_args(flags)
        if unknown:
            parser.error(f"unrecognized arguments: {' '.join(unknown)}. {_KEYS}")
    arguments.overrides, arguments.started = overrides, started
    home = importlib.import_module(f"vit_jax.cli.{_HOMES.get(command, command)}")
    arguments.run = getattr(home, f"run_{command}")
    return arguments


def _split_overrides(argv: list[str]) -> tuple[list[str], dict[str, str]]:
    flags, overrides, rest = [], {}, list(argv)
    while rest:
        word = rest.pop(0)
        if not word.startswith(_OVERRIDE):
            flags.append(word)
            continue
        key, equals, value = word.removeprefix(_OVERRIDE).partition("=")
        if not equals and (not rest or rest[0].startswith("--")):
            raise InputError(f"{word} needs a value. Write {word}=VALUE.")
        overrides[key] = value if equals else rest.pop(0)
    return flags, overrides


def _training(program: str, commands: dict[str, _Parser]) -> _Parser:
    configs = [
        f"  {name:23}{file.read_text(encoding='utf-8').splitlines()[0].strip(chr(34))}"
        for name, file in packaged_configs().items()
    ]
    others = [f"  {name:23}{parser.description}" for name, parser in commands.items()]
    parser = _Parser(
        prog=program,
        usage="%(prog)s --config=NAME --workdir=DIR [--config.KEY=VALUE ...] [--dry-run]\n"
        "       %(prog)s COMMAND ...",
        description=f"Trains a model, or resumes the run that is in the workdir.\n{_KEYS}.",
        epilog="\n".join(["configs:", *configs, "", "commands (each has --help):", *others]),
    )
    add = parser.add_argument
    add("--config", required=True, metavar="NAME", help="a config below, or a config file's path")
    add("--workdir", metavar="DIR", help="where checkpoints, metrics and curves go")
    add("--dry-run", action="store_true", help="check everything, and print every config key")
    add("--extend", action="store_true", help="carry the run on, to more epochs or steps")
    _add_code_flags(parser)
    add("--version", action="version", version=f"annotated-vit {__version__}")
    return parser


def _add_code_flags(parser: _Parser) -> None:
    add = parser.add_argument
    needed = "a file of your own that a MODEL was trained with. It is run. May be repeated"
    add("--code", action="append", default=[], metavar="FILE.py", help=needed)
    changed = "go on even if the code no longer computes what the run's did"
    add("--allow-changed-code", action="store_true", help=changed)


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} must be a whole number, 1 or more")
    return int(text)


def _commands(program: str) -> dict[str, _Parser]:
    commands: dict[str, _Parser] = {}

    def command(name: str, description: str, *, model: bool = True) -> _Parser:
        commands[name] = _Parser(prog=f"{program} {name}", description=description)
        if model:
            commands[name].add_argument("model", metavar="MODEL", help=MODEL_KINDS)
        _add_code_flags(commands[name])
        if name != "sweep":
            faster = "the last two are faster, and round"
            commands[name].add_argument(
                "--precision", choices=PRECISIONS, default="float32", help=faster
            )
            at_once = "examples to run at once (default: sized from the model)"
            commands[name].add_argument(
                "--batch-size", type=_count, default=0, metavar="N", help=at_once
            )
        return commands[name]

    add = command(
        "sweep", "Trains every combination of some values, and compares them.", model=False
    ).add_argument
    add("--config", required=True, metavar="NAME", help="as for training, with --config.KEY=VALUE")
    add("--workdir", required=True, metavar="DIR", help="gets a workdir for each trial")
    add(
        "--vary",
        action="append",
        default=[],
        metavar="KEY=V1,V2",
        help="the first values are the baseline. May be repeated",
    )
    add("--seeds", type=_count, default=3, metavar="N", help="for each combination (default: 3)")
    add("--shard", default="1/1", metavar="I/N", help="run only this part of the trials")
    add("--slurm", nargs="?", const="", metavar="NAME=VALUE,...", help="run them as Slurm jobs")
    _add_table_forms(commands["sweep"])

    commands["compare"] = _Parser(
        prog=f"{program} compare", description="Says which runs are better, with intervals."
    )
    add = commands["compare"].add_argument
    add("folders", metavar="DIR", nargs="+", help="workdirs or sweeps. The first is the baseline")
    add("--metric", metavar="NAME", help="default: the task's main score on val, or else on test")
    about = "compare each arm at its best value of this key. It may be repeated"
    add("--best-of", action="append", default=[], metavar="KEY", help=about)
    _add_table_forms(commands["compare"])

    add = command("evaluate", "Scores a model on labelled data.").add_argument
    add("--data", metavar="SOURCE", help="default: the data that the model was trained with")
    add("--split", metavar="NAME", help="default: test, or else val")
    add("--top-k", type=_count, default=5, metavar="K", help="for top-k accuracy (default: 5)")
    add("--beam", type=_count, metavar="N", help="for a translation model (default: 5)")
    add("--skip-unreadable", action="store_true", help="leave out images that cannot be read")
    add("--json", action="store_true", help="print one JSON object")

    predict = command("predict", "Names the class of each image, or of each of its pixels.")
    predict.add_argument("paths", metavar="PATH", nargs="+", help="images, folders or both")
    predict.add_argument("--top-k", type=_count, default=5, metavar="K", help="default: 5")
    add = predict.add_argument
    add(
        "--sort-into",
        metavar="DIR",
        help="copy each image into DIR/CLASS, or _unsure or _unfamiliar",
    )
    add("--link", action="store_true", help="make links there, and not copies")
    add(
        "--min-probability", type=float, metavar="P", help="under it is unsure (0.8; for tags, 0.5)"
    )
    predict.add_argument("--out", metavar="DIR", help="for a segmenter: where its masks go")
    predict.add_argument("--overlay", action="store_true", help="also draw them, in DIR/overlays")
    form = predict.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="print a JSON line for each image")
    form.add_argument("--csv", action="store_true", help="print a table for a spreadsheet")

    add = command("embed", "Writes the features of images to a file.").add_argument
    add("paths", metavar="PATH", nargs="+", help="images, folders or both")
    add("--out", required=True, metavar="FILE.npz", help="gets `paths` and `features`")

    search = command("search", "Finds the images that are like one, or like a sentence.")
    search.add_argument("folder", metavar="FOLDER")
    query = search.add_mutually_exclusive_group(required=True)
    query.add_argument("--like", metavar="IMAGE")
    query.add_argument("--text", metavar="WORDS", help="for a model that reads text")
    search.add_argument("--top-k", type=_count, default=10, metavar="K", help="default: 10")
    unreadable = "leave out images that cannot be read"
    search.add_argument("--skip-unreadable", action="store_true", help=unreadable)
    search.add_argument("--json", action="store_true", help="print a JSON line for each image")

    add = command("audit", "Lists wrong labels, duplicates and outliers.", model=False).add_argument
    add("source", metavar="SOURCE", help="a folder or a table of images")
    add("--model", metavar="MODEL", help="whose features judge them (default: DINOv2-S)")
    add("--json", action="store_true", help="print a JSON line for each finding")
    add("--out", metavar="FILE.html", help="also write a page with the images")

    add = command("label", "Opens a page for labelling images.", model=False).add_argument
    add("source", metavar="SOURCE", help="a folder or a table of images, with or without labels")
    add("--out", metavar="FILE.csv", help="gets the labels. Give it again to go on")
    add("--tags", action="store_true", help="an image may have several labels")
    add("--model", metavar="MODEL", help="whose features suggest labels (default: DINOv2-S)")
    add("--next", type=_count, metavar="N", help="open no page, and print N images to label next")
    add("--json", action="store_true", help="with --next, print a JSON line for each")

    command("serve", "Answers HTTP requests with a model, and has a page to try it.")
    for name, port in (("label", 8001), ("serve", 8000)):
        add = commands[name].add_argument
        add("--host", default="127.0.0.1", help="to listen on (default: only this machine)")
        add("--port", type=int, default=port, metavar="N", help=f"default: {port}. 0 takes any")
    for name in ("predict", "serve"):
        add = commands[name].add_argument
        add("--labels", metavar="cat,dog", help="to choose from, for a model that reads text")
        add("--prompt", metavar="TEXT", help='default: "an image of a {}."')

    add = command("explain", "Shows what happens inside a model as it reads an image.").add_argument
    add(
        "inputs",
        metavar="IMAGE",
        nargs="+",
        help="images or folders; for a translator, sentences",
    )
    add("--out", required=True, metavar="FILE.html", help="or a figure: .png, .jpg, .svg or .pdf")
    add("--layer", type=int, metavar="N", help="show this layer, counted from 0")
    add("--head", type=int, metavar="N", help="show this head, counted from 0")
    add("--label", metavar="NAME", help="also draw the evidence for this class")

    add = command("report", "Writes one HTML page about runs.", model=False).add_argument
    add("workdirs", metavar="DIR", nargs="+", help="workdirs or sweeps")
    add("--data", metavar="SOURCE", help="show the mistakes on this, and not on the run's own")
    add("--out", required=True, metavar="FILE.html")

    add = command(
        "export", "Writes a model as files for other programs, and checks them."
    ).add_argument
    add("--format", required=True, choices=("safetensors", "onnx", "transformers"))
    add("--out", required=True, metavar="PATH", help="a new folder, or for ONNX a new file")
    add("--data", default="", metavar="SOURCE", help="to check int8 on (default: the run's own)")
    add("--familiarity", action="store_true", help="for ONNX. It holds training images' features")

    add = command("translate", "Translates sentences.").add_argument
    add("text", metavar="TEXT", nargs="*", default=[], help="default: each line of standard input")
    add("--beam", type=_count, default=5, metavar="N", help="1 is greedy search (default: 5)")
    for name in ("predict", "embed", "evaluate", "serve"):
        sizes = "a side, or ROWSxCOLUMNS, in whole patches (default: the model's own)"
        commands[name].add_argument("--image-size", metavar="N", help=sizes)
    for name in ("evaluate", "report", "audit", "label"):
        _add_table_flags(commands[name])
    for name in commands.keys() - {"sweep", "compare", "translate"}:
        depths = "how many bits 16-bit image files use, such as 12 (default: the model's own)"
        commands[name].add_argument("--bit-depth", type=_count, default=0, metavar="N", help=depths)
    for name in ("evaluate", "report"):
        about = "whether an id in --data means the same subject as in the model's training data"
        commands[name].add_argument("--same-subjects", choices=("no", "yes"), help=about)
    return commands


def _add_table_flags(parser: _Parser) -> None:
    add = parser.add_argument_group("reading a table, as the config's data keys do").add_argument
    add("--path-column", metavar="NAME")
    add("--label-column", metavar="NAME", help="or several columns of 0 and 1, or none")
    add("--split-column", metavar="NAME", help="or none")
    add("--tag-separator", metavar="TEXT", help="such as | or space")
    add("--minus-one", choices=("no", "yes"), help="what -1 means in a tag's column")
    add("--group", metavar="NAME", help="the column that relates images")
