"""The page that goes with an export: what the model knows, how it scored, and how to run it."""

import json
import re
import shlex
from pathlib import Path
from typing import Any

import jax
import jinja2
from huggingface_hub import ModelCardData

from vit_jax import own_code
from vit_jax.export.scores import Scores
from vit_jax.inference.classifier import task_of
from vit_jax.inference.own_modules import spec_of
from vit_jax.messages import as_text, printable
from vit_jax.models import specs
from vit_jax.precision.onnx_graph import OPSET, weights_path
from vit_jax.tasks import Classification
from vit_jax.workdir.code import CODE_FOLDER

_LIBRARIES = {"safetensors": "annotated-vit", "onnx": "onnx", "transformers": "transformers"}


def card_path(form: str, out: Path) -> Path:
    return out.with_name(f"{out.name}.md") if form == "onnx" else out / "README.md"


def _plain(text: str) -> str:
    """Markdown that shows as this very text, on one line."""
    return re.sub(r"[\\`*_\[\]<>|&~$#]", r"\\\g<0>", printable(text))


def _fenced(code: str, language: str) -> str:
    """A code block that nothing in it can end."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", code))])
    return f"{fence}{language}\n{code.rstrip()}\n{fence}"


def _template(name: str, **values: Any) -> str:
    loader = jinja2.PackageLoader("vit_jax.export", ".")
    environment = jinja2.Environment(loader=loader, trim_blocks=True, keep_trailing_newline=True)
    environment.filters.update(plain=_plain, fenced=_fenced)
    return environment.get_template(name).render(values)


def onnx_snippet(model: Any, file: str, in_int8: bool = False) -> str:
    """It repeats `Preprocessing.fit` with this model's numbers, and a test holds it to that."""
    about = {"fit": model.preprocessing, "named": bool(model.class_names), "in_int8": in_int8}
    return _template("snippet.py.jinja", file=repr(file), **about)


def card_of(model: Any, form: str, out: Path, scores: Scores, rounding: str = "") -> str:
    """`out` has been written. `rounding` is what int8 was found to change."""
    images, onnx = not model.metadata.reads_text, form == "onnx"
    return _template(
        "card.md.jinja",
        header=_header(model, form),
        form=form,
        kind=type(model.module).__name__,
        parameters=sum(x.size for key, x in model.weights.items() if key.startswith("params/")),
        fit=model.preprocessing if images else None,
        outputs=task_of(model).finished if images else "",
        classes=json.dumps(model.metadata.class_names, ensure_ascii=False),
        scores={
            name: f"{value:,}" if name.endswith("_examples") else as_text(name, value)
            for name, value in scores.values.items()
        },
        remark=scores.remark,
        rounding=rounding,
        opset=OPSET,
        weights_file=weights_path(out).name if onnx and weights_path(out).exists() else "",
        snippet=onnx_snippet(model, out.name, bool(rounding)) if onnx else "",
        own_module=model.metadata.model["module"] == specs.CUSTOM,
        code=(code := _code_files(model, out) if form == "safetensors" else []),
        command=shlex.join([*_command(model), *(f"--code={file}" for file in code)]),
    )


def _header(model: Any, form: str) -> str:
    """The YAML from which the Hugging Face Hub learns what a repository holds."""
    pipeline: str | None = None  # The hub has no name for a task of the user's own.
    if model.metadata.reads_text:
        pipeline = "translation"
    elif not model.class_names:
        pipeline = "image-feature-extraction"
    elif isinstance(task_of(model), Classification):
        pipeline = "image-classification"
    base = re.match(r"hf:([\w.-]+(?:/[\w.-]+)?)", model.metadata.config.get("init_from", ""))
    return ModelCardData(
        library_name=_LIBRARIES[form],
        pipeline_tag=pipeline,
        base_model=base[1] if base else None,
        tags=["annotated-vit"],
    ).to_yaml(line_break="\n")


def _command(model: Any) -> list[str]:
    if model.metadata.reads_text:
        return ["annotated-vit", "translate", ".", "A sentence."]
    if model.class_names:
        return ["annotated-vit", "predict", ".", "image.jpg"]
    return ["annotated-vit", "embed", ".", "image.jpg", "--out=features.npz"]


def _code_files(model: Any, folder: Path) -> list[str]:
    """The export's copies of the files that define the user's classes. They import the others."""
    task = None if model.metadata.reads_text else own_code.name_of(type(task_of(model)))
    references = filter(own_code.is_reference, jax.tree.leaves([spec_of(model.module), task]))
    names = {Path(reference.rpartition(":")[0]).name for reference in references}
    copies = [file for file in (folder / CODE_FOLDER).rglob("*") if file.name in names]
    # A package of the user's may have a module of the same name, further down.
    depth = {
        name: min((len(x.parts) for x in copies if x.name == name), default=0) for name in names
    }
    return sorted(x.relative_to(folder).as_posix() for x in copies if len(x.parts) == depth[x.name])
