"""The commands other than training: a function for each one's flags, and then their table."""

import argparse
import dataclasses
import difflib
import importlib
import os
import textwrap
from collections.abc import Callable

from vit_jax.cli.flags import Parser, add_code_flags, split_overrides
from vit_jax.config.keys import PRECISIONS
from vit_jax.messages import MODEL_KINDS, InputError


@dataclasses.dataclass(frozen=True)
class Command:
    module: str  # The file in `cli/` that has the function `run_COMMAND`.
    add_flags: Callable[[Parser], None]
    summary: str
    details: str
    example: str  # What follows the command's name.
    trains: bool = False  # A command that trains takes `--config.KEY=VALUE`.


def command_parser(program: str, name: str) -> Parser:
    command = COMMANDS[name]
    parser = Parser(
        prog=f"{program} {name}",
        description=textwrap.fill(f"{command.summary} {command.details}", width=78),
        epilog=f"example:\n  {program} {name} {command.example}",
    )
    command.add_flags(parser)
    return parser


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
    parser = command_parser(program, name)
    flags, overrides = split_overrides(argv) if command.trains else (argv, {})
    arguments = parser.parse_intermixed_args(flags)
    arguments.overrides = overrides
    if not command.trains:  # JAX would take 75% of a GPU's memory, which only training needs.
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    module = importlib.import_module(f"vit_jax.cli.{command.module}")
    arguments.run = getattr(module, f"run_{name}")
    return arguments


# Flags that several commands have.


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} must be a whole number, 1 or more")
    return int(text)


def _add_model(parser: Parser, precision: str = "float32") -> None:
    parser.add_argument("model", metavar="MODEL", help=f"the model: {MODEL_KINDS}")
    _add_load_flags(parser, precision)


def _add_load_flags(parser: Parser, precision: str = "float32") -> None:
    add = parser.add_argument
    add_code_flags(parser)
    about = (
        "the number format to run in. bfloat16 and int8 round more, for speed. auto is bfloat16 "
        f"where that is faster, and otherwise float32 (default: {precision})"
    )
    add("--precision", choices=(*PRECISIONS, "auto"), default=precision, help=about)
    about = "how many examples to run at once (default: chosen from the model's size)"
    add("--batch-size", type=_count, default=0, metavar="N", help=about)


def _add_paths(parser: Parser) -> None:
    about = "image files, or folders to search for them at any depth"
    parser.add_argument("paths", metavar="PATH", nargs="+", help=about)


def _add_top_k(parser: Parser, about: str, default: int) -> None:
    about = f"{about} (default: {default})"
    parser.add_argument("--top-k", type=_count, default=default, metavar="K", help=about)


def _add_json(parser: Parser, what: str) -> None:
    parser.add_argument("--json", action="store_true", help=f"print {what}")


def _add_bit_depth(parser: Parser) -> None:
    about = "how many bits of a 16-bit file hold the image, such as 12 (default: as in training)"
    parser.add_argument("--bit-depth", type=_count, default=0, metavar="N", help=about)


def _add_image_size(parser: Parser) -> None:
    about = (
        "run the model at this size in pixels: one side, or ROWSxCOLUMNS. Each side must be a "
        "multiple of the patch size (default: the model's own size)"
    )
    parser.add_argument("--image-size", metavar="N", help=about)


def _add_large(parser: Parser) -> None:
    about = (
        "how a segmenter reads an image that is far larger than its training images: resized as a "
        "whole, or cut into tiles"
    )
    parser.add_argument("--large", choices=("whole", "tiles"), default="", help=about)


def _add_mask_flags(parser: Parser) -> None:
    add = parser.add_argument_group("finding a segmenter's images and masks").add_argument
    about = "the pattern of the images in --data, such as 'JPEGImages/*.jpg'"
    add("--images", metavar="PATTERN", help=about)
    about = "the pattern of the masks in --data, such as 'SegmentationClass/*.png'"
    add("--masks", metavar="PATTERN", help=about)
    _add_large(parser)


def _add_skip_unreadable(parser: Parser) -> None:
    about = "leave out images that cannot be read, instead of stopping"
    parser.add_argument("--skip-unreadable", action="store_true", help=about)


def _add_same_subjects(parser: Parser) -> None:
    about = "whether an id in --data means the same subject as in the model's training data"
    parser.add_argument("--same-subjects", choices=("no", "yes"), help=about)


def _add_table_flags(parser: Parser) -> None:
    add = parser.add_argument_group("reading a table whose headers leave a doubt").add_argument
    add("--path-column", metavar="NAME", help="the table's column of image paths")
    about = "the table's column of labels, or several columns of 0 and 1, or none"
    add("--label-column", metavar="NAME", help=about)
    add("--split-column", metavar="NAME", help="the table's column of splits, or none")
    about = "the text between the tags in a cell, such as | or the word space"
    add("--tag-separator", metavar="TEXT", help=about)
    add("--minus-one", choices=("no", "yes"), help="whether -1 in a tag's column means no or yes")
    about = "what relates images, such as those of one patient: a column's name, folder, or none"
    add("--group", metavar="NAME", help=about)


def _add_zero_shot_flags(parser: Parser) -> None:
    add = parser.add_argument
    about = "the class names to choose among, for a model that reads text, such as CLIP or SigLIP"
    add("--labels", metavar="cat,dog", help=about)
    about = 'the sentence that each of the --labels is put into (default: "an image of a {}.")'
    add("--prompt", metavar="TEXT", help=about)


def _add_address(parser: Parser, port: int) -> None:
    add = parser.add_argument
    about = "the address to listen on (default: 127.0.0.1, which only this machine can reach)"
    add("--host", default="127.0.0.1", help=about)
    about = f"the port to listen on. 0 takes any free port (default: {port})"
    add("--port", type=int, default=port, metavar="N", help=about)


def _add_comparison_forms(parser: Parser) -> None:
    forms = {
        "json": "a JSON line for each group of runs",
        "csv": "a table for a spreadsheet",
        "latex": "a table for a paper",
    }
    add = parser.add_mutually_exclusive_group().add_argument
    for form, about in forms.items():
        add(f"--{form}", dest="form", action="store_const", const=form, help=f"print {about}")


# Each command's flags.


def _sweep(parser: Parser) -> None:
    add = parser.add_argument
    about = "a packaged config, or a config file. --config.KEY=VALUE sets a key for every trial"
    add("--config", required=True, metavar="NAME", help=about)
    add("--workdir", required=True, metavar="DIR", help="the folder that gets each trial's workdir")
    about = (
        "a config key and the values to try, of which the first is the baseline. Repeat the flag "
        "to try every combination. Put brackets around a value that has commas, as in "
        "'stem.channels=(32,64),(64,128)'"
    )
    add("--vary", action="append", default=[], metavar="KEY=V1,V2", help=about)
    about = "how many seeds to train each combination with, from the config's seed on (default: 3)"
    add("--seeds", type=_count, default=3, metavar="N", help=about)
    about = "run only every Nth trial, starting at the Ith, so that N machines share the sweep"
    add("--shard", default="1/1", metavar="I/N", help=about)
    about = "run each trial as a Slurm job, with these settings for submitit"
    add("--slurm", nargs="?", const="", metavar="NAME=VALUE,...", help=about)
    add_code_flags(parser)
    _add_comparison_forms(parser)


def _compare(parser: Parser) -> None:
    add = parser.add_argument
    add("folders", metavar="DIR", nargs="+", help="workdirs or sweeps. The first is the baseline")
    about = "the score to compare (default: the task's main score on val, or else on test)"
    add("--metric", metavar="NAME", help=about)
    about = (
        "compare each variant at its own best value of this key, such as the learning rate. "
        "Repeat the flag for more keys"
    )
    add("--best-of", action="append", default=[], metavar="KEY", help=about)
    _add_comparison_forms(parser)


def _evaluate(parser: Parser) -> None:
    add = parser.add_argument
    _add_model(parser)
    about = "the labelled data to score (default: the held-out data of the model's own run)"
    add("--data", metavar="SOURCE", help=about)
    add("--split", metavar="NAME", help="the split to score (default: test, or else val)")
    _add_top_k(parser, "the K of the top-K accuracy", default=5)
    add("--beam", type=_count, metavar="N", help="a translation model's beam width (default: 5)")
    _add_skip_unreadable(parser)
    _add_json(parser, "the scores as one JSON object")
    _add_image_size(parser)
    _add_table_flags(parser)
    _add_mask_flags(parser)
    _add_bit_depth(parser)
    _add_same_subjects(parser)


def _predict(parser: Parser) -> None:
    add = parser.add_argument
    _add_model(parser)
    _add_paths(parser)
    _add_top_k(parser, "how many classes to list for each image", default=5)
    about = "also copy each image into DIR/CLASS, or else into DIR/_unsure or DIR/_unfamiliar"
    add("--sort-into", metavar="DIR", help=about)
    add("--link", action="store_true", help="with --sort-into, make links instead of copies")
    about = (
        "with --sort-into, the probability below which an image goes to _unsure "
        "(default: 0.8, or 0.5 for tags)"
    )
    add("--min-probability", type=float, metavar="P", help=about)
    add("--out", metavar="DIR", help="the folder that a segmenter writes its masks to")
    about = "also draw each mask over its image, in the folder overlays within --out"
    add("--overlay", action="store_true", help=about)
    _add_large(parser)
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="print a JSON line for each image")
    form.add_argument("--csv", action="store_true", help="print a table for a spreadsheet")
    _add_zero_shot_flags(parser)
    _add_image_size(parser)
    _add_bit_depth(parser)


def _embed(parser: Parser) -> None:
    _add_model(parser)
    _add_paths(parser)
    about = "the file to write, with the arrays `paths` and `features`"
    parser.add_argument("--out", required=True, metavar="FILE.npz", help=about)
    _add_image_size(parser)
    _add_bit_depth(parser)


def _search(parser: Parser) -> None:
    _add_model(parser)
    parser.add_argument("folder", metavar="FOLDER", help="the folder of images to search")
    add_query = parser.add_mutually_exclusive_group(required=True).add_argument
    add_query("--like", metavar="IMAGE", help="find the images that are most like this one")
    about = "find the images that these words describe, with a model such as CLIP or SigLIP"
    add_query("--text", metavar="WORDS", help=about)
    _add_top_k(parser, "how many images to list", default=10)
    _add_skip_unreadable(parser)
    _add_json(parser, "a JSON line for each image")
    _add_bit_depth(parser)


def _audit(parser: Parser) -> None:
    add = parser.add_argument
    add("source", metavar="SOURCE", help="a folder or a table of images")
    about = "the model whose features the images are compared by (default: DINOv2-S)"
    add("--model", metavar="MODEL", help=about)
    _add_json(parser, "a JSON line for each finding")
    add("--out", metavar="FILE.html", help="also write a page that shows the findings' images")
    _add_load_flags(parser, precision="auto")
    _add_table_flags(parser)
    _add_bit_depth(parser)


def _label(parser: Parser) -> None:
    add = parser.add_argument
    add("source", metavar="SOURCE", help="a folder or a table of images, with or without labels")
    about = "the file that the labels are saved in. To continue later, give the same file"
    add("--out", metavar="FILE.csv", help=about)
    add("--tags", action="store_true", help="let an image have several labels")
    about = "the model whose features the suggestions come from (default: DINOv2-S)"
    add("--model", metavar="MODEL", help=about)
    about = "print the N images that are most worth labelling next, and open no page"
    add("--next", type=_count, metavar="N", help=about)
    _add_json(parser, "a JSON line for each image of --next")
    _add_address(parser, port=8001)
    _add_load_flags(parser, precision="auto")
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
    _add_model(parser, precision="auto")  # Only the many passes of the evidence are rounded.
    about = "image files or folders. For a translation model, give sentences in quotes"
    add("inputs", metavar="IMAGE", nargs="+", help=about)
    about = "the page to write. A name that ends in .png, .jpg, .svg or .pdf gives one figure"
    add("--out", required=True, metavar="FILE.html", help=about)
    add("--layer", type=int, metavar="N", help="the layer to show, counted from 0")
    add("--head", type=int, metavar="N", help="the attention head to show, counted from 0")
    add("--label", metavar="NAME", help="also show which patches speak for this class")
    _add_bit_depth(parser)


def _report(parser: Parser) -> None:
    add = parser.add_argument
    add("workdirs", metavar="DIR", nargs="+", help="the workdirs or sweeps to report on")
    add("--out", required=True, metavar="FILE.html", help="the page to write")
    about = "the labelled data to show mistakes on (default: each run's own held-out data)"
    add("--data", metavar="SOURCE", help=about)
    _add_load_flags(parser)
    _add_table_flags(parser)
    _add_mask_flags(parser)
    _add_bit_depth(parser)
    _add_same_subjects(parser)


def _export(parser: Parser) -> None:
    add = parser.add_argument
    _add_model(parser)
    about = (
        "safetensors is for this package, onnx for other runtimes, and transformers for Hugging "
        "Face's library"
    )
    add("--format", required=True, choices=("safetensors", "onnx", "transformers"), help=about)
    add("--out", required=True, metavar="PATH", help="the new folder to write, or for ONNX a file")
    about = "the images to check an int8 export on (default: the run's own held-out images)"
    add("--data", default="", metavar="SOURCE", help=about)
    about = (
        "give an ONNX file the output `familiarity`, which flags images unlike the training set. "
        "The file then holds the features of training images"
    )
    add("--familiarity", action="store_true", help=about)
    _add_bit_depth(parser)


def _translate(parser: Parser) -> None:
    add = parser.add_argument
    _add_model(parser)
    about = "the sentences to translate (default: each line of standard input)"
    add("text", metavar="TEXT", nargs="*", default=[], help=about)
    about = "the beam width. 1 is greedy search (default: 5)"
    add("--beam", type=_count, default=5, metavar="N", help=about)


COMMANDS = {
    "predict": Command(
        module="predict",
        add_flags=_predict,
        summary="Predicts the class of each image, or of each of its pixels.",
        details="An image that cannot be read is reported, and the others are still predicted.",
        example="/tmp/vit cat.jpg holiday/ --top-k=3",
    ),
    "evaluate": Command(
        module="evaluate",
        add_flags=_evaluate,
        summary="Scores a model on labelled data.",
        details="Images that the model was trained on are left out of the score, and so are their "
        "copies and other images of the same subjects.",
        example="/tmp/vit --data=more-images/",
    ),
    "explain": Command(
        module="explain",
        add_flags=_explain,
        summary="Shows what happens inside a model as it reads an image.",
        details="The page has the patches, the attention maps of every layer and head, and each "
        "patch's contribution to the prediction.",
        example="/tmp/vit cat.jpg --out=inside.html",
    ),
    "report": Command(
        module="report",
        add_flags=_report,
        summary="Writes a page with the curves, scores and mistakes of one run or several.",
        details="The page is one HTML file that needs no network.",
        example="/tmp/vit --out=report.html",
    ),
    "sweep": Command(
        module="sweep",
        add_flags=_sweep,
        summary="Trains every combination of some config values, and compares the runs.",
        details="A sweep scores the val split, and leaves the test split unseen. To resume a "
        "sweep, run the same command again.",
        example="--config=quickstart --workdir=/tmp/positions --vary=model.positions=learned,rope",
        trains=True,
    ),
    "compare": Command(
        module="compare",
        add_flags=_compare,
        summary="Says which runs are better than a baseline, with confidence intervals.",
        details="Runs that differ only in their seed form a group, and each group is compared "
        "with the first.",
        example="/tmp/before-my-edit /tmp/after-my-edit",
    ),
    "label": Command(
        module="apps",
        add_flags=_label,
        summary="Serves a page in which you label images, helped by a model's suggestions.",
        details="The labels are saved as you go, in a file that you can train on.",
        example="images --out=labels.csv",
    ),
    "audit": Command(
        module="audit",
        add_flags=_audit,
        summary="Lists the likely wrong labels, duplicates and outliers in a data set.",
        details="The audit changes no image and no label.",
        example="labels.csv --out=audit.html",
    ),
    "embed": Command(
        module="predict",
        add_flags=_embed,
        summary="Writes each image's feature vector (its embedding) to a file.",
        details="The features are those that the model's head reads.",
        example="hf:facebook/dinov2-small holiday/ --out=features.npz",
    ),
    "search": Command(
        module="predict",
        add_flags=_search,
        summary="Finds the images in a folder that are most like an image or a sentence.",
        details="Give either --like or --text. Images are ranked by the cosine similarity of "
        "their features.",
        example="hf:facebook/dinov2-small holiday/ --like=cat.jpg",
    ),
    "serve": Command(
        module="apps",
        add_flags=_serve,
        summary="Serves a model's predictions over HTTP, with a page to try them.",
        details="Send an image file to POST /predict. The server has no login.",
        example="/tmp/vit --port=8000",
    ),
    "export": Command(
        module="export",
        add_flags=_export,
        summary="Writes a model as ONNX, as safetensors, or for the transformers library.",
        details="Each export is checked against the model, and overwrites nothing.",
        example="/tmp/vit --format=onnx --out=vit.onnx",
    ),
    "translate": Command(
        module="translate",
        add_flags=_translate,
        summary="Translates sentences with a translation model.",
        details="Each translation is printed on a line of its own.",
        example='/tmp/toy "the red cat sees a dog"',
    ),
}
