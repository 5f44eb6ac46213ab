"""The commands other than training: a function for each one's flags, and then their table."""

import argparse
import dataclasses
import difflib
import importlib
from collections.abc import Callable

from vit_jax.cli.flags import Parser, add_code_flags, split_overrides
from vit_jax.config.keys import PRECISIONS
from vit_jax.messages import MODEL_KINDS, InputError


@dataclasses.dataclass(frozen=True)
class Command:
    module: str  # The file in `cli/` that has the function `run_COMMAND`.
    add_flags: Callable[[Parser], None]
    description: str
    takes_overrides: bool = False  # Whether it takes `--config.KEY=VALUE`.


def parse_command(program: str, name: str, argv: list[str]) -> argparse.Namespace:
    """Returns the values of a command's flags. Its attribute `run` is the command's function."""
    if name not in COMMANDS:
        close = difflib.get_close_matches(name, COMMANDS)
        guesses = "".join(f" Did you mean {guess}?" for guess in close)
        raise InputError(
            f"Unknown command {name!r}.{guesses} The commands are {', '.join(COMMANDS)}. "
            "To train, give only --config=NAME --workdir=DIR."
        )
    command = COMMANDS[name]
    parser = Parser(prog=f"{program} {name}", description=command.description)
    command.add_flags(parser)
    flags, overrides = split_overrides(argv) if command.takes_overrides else (argv, {})
    arguments = parser.parse_intermixed_args(flags)
    arguments.overrides = overrides
    module = importlib.import_module(f"vit_jax.cli.{command.module}")
    arguments.run = getattr(module, f"run_{name}")
    return arguments


# Flags that several commands have.


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} must be a whole number, 1 or more")
    return int(text)


def _add_model(parser: Parser) -> None:
    parser.add_argument("model", metavar="MODEL", help=MODEL_KINDS)
    _add_load_flags(parser)


def _add_load_flags(parser: Parser) -> None:
    add_code_flags(parser)
    parser.add_argument(
        "--precision",
        choices=PRECISIONS,
        default="float32",
        help="the last two are faster, and round",
    )
    parser.add_argument(
        "--batch-size",
        type=_count,
        default=0,
        metavar="N",
        help="examples to run at once (default: sized from the model)",
    )


def _add_bit_depth(parser: Parser) -> None:
    about = "how many bits 16-bit image files use, such as 12 (default: the model's own)"
    parser.add_argument("--bit-depth", type=_count, default=0, metavar="N", help=about)


def _add_image_size(parser: Parser) -> None:
    about = "a side, or ROWSxCOLUMNS, in whole patches (default: the model's own)"
    parser.add_argument("--image-size", metavar="N", help=about)


def _add_large(parser: Parser) -> None:
    about = "how a segmenter reads an image that is far larger than its training images"
    parser.add_argument("--large", choices=("whole", "tiles"), default="", help=about)


def _add_mask_flags(parser: Parser) -> None:
    add = parser.add_argument_group("for a segmenter, as the config's data keys do").add_argument
    add("--images", metavar="PATTERN", help="the images in --data, such as 'JPEGImages/*.jpg'")
    add("--masks", metavar="PATTERN", help="their masks, such as 'SegmentationClass/*.png'")
    _add_large(parser)


def _add_skip_unreadable(parser: Parser) -> None:
    about = "leave out images that cannot be read"
    parser.add_argument("--skip-unreadable", action="store_true", help=about)


def _add_same_subjects(parser: Parser) -> None:
    about = "whether an id in --data means the same subject as in the model's training data"
    parser.add_argument("--same-subjects", choices=("no", "yes"), help=about)


def _add_table_flags(parser: Parser) -> None:
    add = parser.add_argument_group("reading a table, as the config's data keys do").add_argument
    add("--path-column", metavar="NAME")
    add("--label-column", metavar="NAME", help="or several columns of 0 and 1, or none")
    add("--split-column", metavar="NAME", help="or none")
    add("--tag-separator", metavar="TEXT", help="such as | or space")
    add("--minus-one", choices=("no", "yes"), help="what -1 means in a tag's column")
    add("--group", metavar="NAME", help="the column that relates images")


def _add_zero_shot_flags(parser: Parser) -> None:
    add = parser.add_argument
    add("--labels", metavar="cat,dog", help="to choose from, for a model that reads text")
    add("--prompt", metavar="TEXT", help='default: "an image of a {}."')


def _add_address(parser: Parser, port: int) -> None:
    add = parser.add_argument
    add("--host", default="127.0.0.1", help="to listen on (default: only this machine)")
    add("--port", type=int, default=port, metavar="N", help=f"default: {port}. 0 takes any")


def _add_comparison_forms(parser: Parser) -> None:
    forms = {
        "json": "a JSON line for each group",
        "csv": "a table for a spreadsheet",
        "latex": "a table for a paper",
    }
    add = parser.add_mutually_exclusive_group().add_argument
    for form, about in forms.items():
        add(f"--{form}", dest="form", action="store_const", const=form, help=f"print {about}")


# Each command's flags.


def _sweep(parser: Parser) -> None:
    add = parser.add_argument
    add_code_flags(parser)
    add("--config", required=True, metavar="NAME", help="as for training, with --config.KEY=VALUE")
    add("--workdir", required=True, metavar="DIR", help="gets a workdir for each trial")
    about = "the first values are the baseline. May be repeated"
    add("--vary", action="append", default=[], metavar="KEY=V1,V2", help=about)
    add("--seeds", type=_count, default=3, metavar="N", help="for each combination (default: 3)")
    add("--shard", default="1/1", metavar="I/N", help="run only this part of the trials")
    add("--slurm", nargs="?", const="", metavar="NAME=VALUE,...", help="run them as Slurm jobs")
    _add_comparison_forms(parser)


def _compare(parser: Parser) -> None:
    add = parser.add_argument
    add("folders", metavar="DIR", nargs="+", help="workdirs or sweeps. The first is the baseline")
    add("--metric", metavar="NAME", help="default: the task's main score on val, or else on test")
    about = "compare each arm at its best value of this key. It may be repeated"
    add("--best-of", action="append", default=[], metavar="KEY", help=about)
    _add_comparison_forms(parser)


def _evaluate(parser: Parser) -> None:
    add = parser.add_argument
    _add_model(parser)
    add("--data", metavar="SOURCE", help="default: the data that the model was trained with")
    add("--split", metavar="NAME", help="default: test, or else val")
    add("--top-k", type=_count, default=5, metavar="K", help="for top-k accuracy (default: 5)")
    add("--beam", type=_count, metavar="N", help="for a translation model (default: 5)")
    _add_skip_unreadable(parser)
    add("--json", action="store_true", help="print one JSON object")
    _add_image_size(parser)
    _add_table_flags(parser)
    _add_mask_flags(parser)
    _add_bit_depth(parser)
    _add_same_subjects(parser)


def _predict(parser: Parser) -> None:
    add = parser.add_argument
    _add_model(parser)
    add("paths", metavar="PATH", nargs="+", help="images, folders or both")
    add("--top-k", type=_count, default=5, metavar="K", help="default: 5")
    about = "copy each image into DIR/CLASS, or _unsure or _unfamiliar"
    add("--sort-into", metavar="DIR", help=about)
    add("--link", action="store_true", help="make links there, and not copies")
    about = "under it is unsure (0.8; for tags, 0.5)"
    add("--min-probability", type=float, metavar="P", help=about)
    add("--out", metavar="DIR", help="for a segmenter: where its masks go")
    add("--overlay", action="store_true", help="also draw them, in DIR/overlays")
    _add_large(parser)
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="print a JSON line for each image")
    form.add_argument("--csv", action="store_true", help="print a table for a spreadsheet")
    _add_zero_shot_flags(parser)
    _add_image_size(parser)
    _add_bit_depth(parser)


def _embed(parser: Parser) -> None:
    add = parser.add_argument
    _add_model(parser)
    add("paths", metavar="PATH", nargs="+", help="images, folders or both")
    add("--out", required=True, metavar="FILE.npz", help="gets `paths` and `features`")
    _add_image_size(parser)
    _add_bit_depth(parser)


def _search(parser: Parser) -> None:
    add = parser.add_argument
    _add_model(parser)
    add("folder", metavar="FOLDER")
    query = parser.add_mutually_exclusive_group(required=True)
    query.add_argument("--like", metavar="IMAGE")
    query.add_argument("--text", metavar="WORDS", help="for a model that reads text")
    add("--top-k", type=_count, default=10, metavar="K", help="default: 10")
    _add_skip_unreadable(parser)
    add("--json", action="store_true", help="print a JSON line for each image")
    _add_bit_depth(parser)


def _audit(parser: Parser) -> None:
    add = parser.add_argument
    _add_load_flags(parser)
    add("source", metavar="SOURCE", help="a folder or a table of images")
    add("--model", metavar="MODEL", help="whose features judge them (default: DINOv2-S)")
    add("--json", action="store_true", help="print a JSON line for each finding")
    add("--out", metavar="FILE.html", help="also write a page with the images")
    _add_table_flags(parser)
    _add_bit_depth(parser)


def _label(parser: Parser) -> None:
    add = parser.add_argument
    _add_load_flags(parser)
    add("source", metavar="SOURCE", help="a folder or a table of images, with or without labels")
    add("--out", metavar="FILE.csv", help="gets the labels. Give it again to go on")
    add("--tags", action="store_true", help="an image may have several labels")
    add("--model", metavar="MODEL", help="whose features suggest labels (default: DINOv2-S)")
    add("--next", type=_count, metavar="N", help="open no page, and print N images to label next")
    add("--json", action="store_true", help="with --next, print a JSON line for each")
    _add_address(parser, port=8001)
    _add_table_flags(parser)
    _add_bit_depth(parser)


def _serve(parser: Parser) -> None:
    _add_model(parser)
    _add_address(parser, port=8000)
    _add_large(parser)
    _add_zero_shot_flags(parser)
    _add_image_size(parser)
    _add_bit_depth(parser)


def _explain(parser: Parser) -> None:
    add = parser.add_argument
    _add_model(parser)
    add("inputs", metavar="IMAGE", nargs="+", help="images or folders; for a translator, sentences")
    add("--out", required=True, metavar="FILE.html", help="or a figure: .png, .jpg, .svg or .pdf")
    add("--layer", type=int, metavar="N", help="show this layer, counted from 0")
    add("--head", type=int, metavar="N", help="show this head, counted from 0")
    add("--label", metavar="NAME", help="also draw the evidence for this class")
    _add_bit_depth(parser)


def _report(parser: Parser) -> None:
    add = parser.add_argument
    _add_load_flags(parser)
    add("workdirs", metavar="DIR", nargs="+", help="workdirs or sweeps")
    add("--data", metavar="SOURCE", help="show the mistakes on this, and not on the run's own")
    add("--out", required=True, metavar="FILE.html")
    _add_table_flags(parser)
    _add_mask_flags(parser)
    _add_bit_depth(parser)
    _add_same_subjects(parser)


def _export(parser: Parser) -> None:
    add = parser.add_argument
    _add_model(parser)
    add("--format", required=True, choices=("safetensors", "onnx", "transformers"))
    add("--out", required=True, metavar="PATH", help="a new folder, or for ONNX a new file")
    add("--data", default="", metavar="SOURCE", help="to check int8 on (default: the run's own)")
    add("--familiarity", action="store_true", help="for ONNX. It holds training images' features")
    _add_bit_depth(parser)


def _translate(parser: Parser) -> None:
    add = parser.add_argument
    _add_model(parser)
    add("text", metavar="TEXT", nargs="*", default=[], help="default: each line of standard input")
    add("--beam", type=_count, default=5, metavar="N", help="1 is greedy search (default: 5)")


COMMANDS = {
    "sweep": Command(
        "sweep",
        _sweep,
        "Trains every combination of some values, and compares them.",
        takes_overrides=True,
    ),
    "compare": Command("sweep", _compare, "Says which runs are better, with intervals."),
    "evaluate": Command("evaluate", _evaluate, "Scores a model on labelled data."),
    "predict": Command(
        "predict", _predict, "Names the class of each image, or of each of its pixels."
    ),
    "embed": Command("predict", _embed, "Writes the features of images to a file."),
    "search": Command(
        "predict", _search, "Finds the images that are like one, or like a sentence."
    ),
    "audit": Command("pages", _audit, "Lists wrong labels, duplicates and outliers."),
    "label": Command("apps", _label, "Opens a page for labelling images."),
    "serve": Command(
        "apps", _serve, "Answers HTTP requests with a model, and has a page to try it."
    ),
    "explain": Command(
        "pages", _explain, "Shows what happens inside a model as it reads an image."
    ),
    "report": Command("pages", _report, "Writes one HTML page about runs."),
    "export": Command(
        "export", _export, "Writes a model as files for other programs, and checks them."
    ),
    "translate": Command("translate", _translate, "Translates sentences."),
}
