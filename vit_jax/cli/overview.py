"""The end of the program's --help: the packaged configs by purpose, and the commands."""

import ast
import dataclasses
import textwrap
from pathlib import Path

from vit_jax.cli.commands import COMMANDS
from vit_jax.config import packaged_configs


@dataclasses.dataclass(frozen=True)
class Purpose:
    title: str
    configs: tuple[str, ...]


PURPOSES = (
    Purpose("To start with", ("quickstart", "mini_vit")),
    Purpose(
        "For your own images, with few labels or many",
        (
            "classify",
            "finetune",
            "lora",
            "lora_satellite",
            "linear_probe",
            "multi_label",
            "regression",
            "segmentation",
            "segmentation_finetune",
        ),
    ),
    Purpose("For pretraining on images without labels", ("simclr", "mae", "semi_supervised")),
    Purpose("For translation", ("translate_toy", "translate")),
    Purpose("For accelerators", ("imagenet_vit_s16", "deit")),
    Purpose(
        "Studies on CIFAR-10: better recipes and architectures, from scratch",
        (
            "mini_vit_tuned",
            "modern_vit",
            "speedrun",
            "hybrid",
            "modern_hybrid",
            "resnet",
            "sprint",
            "distill",
        ),
    ),
    Purpose(
        "Studies on CIFAR-10: baselines that measure what pretraining gains",
        ("few_labels", "few_labels_vit", "few_labels_tune"),
    ),
)


def configs_by_purpose() -> dict[str, dict[str, Path]]:
    """Returns the packaged configs' files by name, under the title of their purpose."""
    files = packaged_configs()
    groups = {}
    for purpose in PURPOSES:
        groups[purpose.title] = {name: files.pop(name) for name in purpose.configs if name in files}
    groups["Other configs"] = files  # A user may have added files to the folder.
    return {title: group for title, group in groups.items() if group}


def docstring_of(config_file: Path) -> str:
    """Returns a config's docstring, without running the file."""
    try:
        return ast.get_docstring(ast.parse(config_file.read_bytes())) or ""
    except SyntaxError:  # A config that is being edited must not break --help.
        return ""


def overview() -> str:
    """Returns a line about each packaged config, and about each command."""
    lines = ["configs:"]
    for title, files in configs_by_purpose().items():
        lines += ["", f" {title}"]
        for name, file in files.items():
            summary = docstring_of(file).partition("\n")[0]
            lines.append(_entry(name, summary))
    lines += ["", "commands (each has its own --help):"]
    lines += [_entry(name, command.summary) for name, command in COMMANDS.items()]
    return "\n".join(lines)


def _entry(name: str, summary: str) -> str:
    return textwrap.fill(f"  {name:21} {summary}", width=100, subsequent_indent=" " * 24)
