"""Makes configs.md from the files in `configs/`, grouped as in `vit_jax/cli/overview.py`."""

from collections.abc import Iterator

from docs.generate.keys import as_typed
from docs.generate.markdown import paragraphs, prose, table
from docs.generate.source import described
from vit_jax.cli.overview import configs_by_purpose, docstring_of
from vit_jax.config import keys, load_config

CONFIGS_INTRODUCTION = """\
A config is a recipe: a Python file that sets some of [the keys](keys.md). `--config` takes the name
of a packaged config, or the path of your own. To write one, copy a file from
[`configs/`](../../configs).

To classify your own images, start with `classify`, even if you have few labels, and try `finetune`
if that is not accurate enough: [the guide](../guides/classify-your-images.md) shows both. The
studies reproduce [our results](../results.md) on CIFAR-10."""


def configs_page() -> Iterator[str]:
    yield "# Configs"
    yield CONFIGS_INTRODUCTION
    groups = configs_by_purpose()
    for title, files in groups.items():
        yield f"## {title}"
        summaries = {name: docstring_of(file).partition("\n")[0] for name, file in files.items()}
        rows = [
            [f"[`{name}`](#{name})", prose(described(summary, f"The config {name}"))]
            for name, summary in summaries.items()
        ]
        yield table(["config", "what it is"], rows)

    yield "## What each config sets"
    yield "Each config is shown with its command, and with the keys that are not at their defaults."
    for files in groups.values():
        for name, file in files.items():
            yield f"### {name}"
            yield from paragraphs(docstring_of(file))
            yield _changed_keys(name)
            yield f"[`configs/{file.name}`](../../configs/{file.name}) is the source."


def _changed_keys(config_name: str) -> str:
    config = load_config(config_name)
    known = keys.keys_of(config.task)
    defaults = {name: key.default for name, key in known.items()} | {"task": "classification"}
    values = keys.flatten(config)
    lines = [f"{name} = {as_typed(x)}" for name, x in sorted(values.items()) if x != defaults[name]]
    return "```text\n" + "\n".join(lines) + "\n```"
