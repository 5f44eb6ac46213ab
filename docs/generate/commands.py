"""Makes commands.md from the argument parsers in `vit_jax/cli/`."""

import argparse
from collections.abc import Iterator

from docs.generate.markdown import PROGRAM, code, prose, table
from docs.generate.source import described
from vit_jax.cli.commands import COMMANDS, command_parser
from vit_jax.cli.train import training_parser

COMMANDS_INTRODUCTION = """\
Run each command as `python main.py COMMAND` in a clone, or as `annotated-vit COMMAND` once the
package is installed. Training needs no command name. `--help` prints the same text as this page.

Results go to standard output, and progress goes to standard error. The exit status is 2 for bad
input, which comes with the cause and the fix, and 1 for any other failure."""

# The page that says more about each command.
FURTHER_READING = {
    "predict": "predicting.md#predict",
    "evaluate": "evaluating.md#evaluate",
    "explain": "looking-inside.md#explain",
    "report": "evaluating.md#report",
    "sweep": "sweeps.md#sweep",
    "compare": "sweeps.md#compare",
    "label": "labelling.md",
    "audit": "labelling.md#audit",
    "embed": "predicting.md#embed",
    "search": "predicting.md#search",
    "serve": "serving.md",
    "export": "exports.md",
    "translate": "translation.md",
}


def flags_table(parser: argparse.ArgumentParser) -> str:
    rows = []
    for action in parser._actions:  # argparse has no public way to list a parser's flags.
        if "--help" in action.option_strings:
            continue
        meaning = prose(described(action.help, f"{parser.prog}'s {_usage(action)}"))
        is_required = action.required and action.option_strings
        rows.append([code(_usage(action)), f"{meaning} (required)" if is_required else meaning])
    return table(["argument", "meaning"], rows)


def _usage(action: argparse.Action) -> str:
    value = action.metavar or "|".join(action.choices or ()) or action.dest.upper()
    if not action.option_strings:
        return f"{value} ..." if action.nargs else str(value)
    flag = action.option_strings[0]
    if action.nargs == 0:
        return flag
    return f"{flag}[={value}]" if action.nargs == "?" else f"{flag}={value}"


def commands_page() -> Iterator[str]:
    yield "# Commands"
    yield COMMANDS_INTRODUCTION
    rows = [["[no name](#training)", "Trains a model, or resumes a run."]]
    rows += [[f"[`{name}`](#{name})", prose(x.summary)] for name, x in COMMANDS.items()]
    yield table(["command", "what it does"], rows)

    yield "## Training"
    yield (
        "Trains a model from [a config](configs.md), or resumes the run that is in the workdir. "
        "`--config.KEY=VALUE` sets any [config key](keys.md). [More about runs](training.md)."
    )
    yield f"```bash\n{PROGRAM} --config=mini_vit --workdir=/tmp/vit --config.train.epochs=5\n```"
    parser = training_parser(PROGRAM)
    yield flags_table(parser)

    for name, command in COMMANDS.items():
        yield f"## {name}"
        description = prose(f"{command.summary} {command.details}")
        yield f"{description} [More about `{name}`]({FURTHER_READING[name]})."
        yield f"```bash\n{PROGRAM} {name} {command.example}\n```"
        yield flags_table(command_parser(PROGRAM, name))
