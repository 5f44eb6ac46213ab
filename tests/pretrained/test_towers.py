"""Today's checkpoints, on small random models."""

import json
import subprocess

import numpy as np
import pytest
import safetensors.numpy
import sentencepiece
import tokenizers
from PIL import Image, ImageDraw

import vit_jax
from tests.support import ROOT, assert_close
from vit_jax.data.neighbours import unit
from vit_jax.inference.zero_shot import SUGGESTED
from vit_jax.pretrained import two_towers as captions


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("clip"), np.random.default_rng(0)
    shapes = {
        "logit_scale": (),
        "visual_projection.weight": (6, 8),
        "text_projection.weight": (6, 8),
        "vision_model.embeddings.class_embedding": (8,),
        "vision_model.embeddings.patch_embedding.weight": (8, 3, 4, 4),
        "text_model.embeddings.token_embedding.weight": (4, 8),
    }
    layers = {f"self_attn.{x}_proj": (8, 8) for x in ("q", "k", "v", "out")}
    layers |= {"mlp.fc1": (8, 8), "mlp.fc2": (8, 8), "layer_norm1": (8,), "layer_norm2": (8,)}
    norms = {"vision": ["pre_layrnorm", "post_layernorm"], "text": ["final_layer_norm"]}
    for side, own in norms.items():
        shapes[f"{side}_model.embeddings.position_embedding.weight"] = (5, 8)
        named = {f"encoder.layers.0.{x}": y for x, y in layers.items()} | dict.fromkeys(own, (8,))
        for name, shape in named.items():
            shapes |= {f"{side}_model.{name}.weight": shape, f"{side}_model.{name}.bias": (8,)}
    tensors = {name: np.array(random.normal(size=shape), "f") for name, shape in shapes.items()}
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    tower = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    tower |= {"num_hidden_layers": 1, "image_size": 8, "patch_size": 4}
    config = {"model_type": "clip", "vision_config": tower, "text_config": tower}
    (folder / "config.json").write_text(json.dumps(config))
    words = tokenizers.models.WordLevel({"?": 0, "a": 1, "red": 2, "blue": 3}, "?")
    tokenizer = tokenizers.Tokenizer(words)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def test_names_and_sentences_are_scored_by_their_cosines(clip, colours, cli):
    model, image = vit_jax.load(clip), colours / "test/red/0.png"
    text = model.require_text_tower("")
    cosines = unit(text.embed(["a red", "a red, blue"])) @ unit(model.embed(image))
    chances = np.exp(text.scale_and_bias[0] * cosines)
    out = cli("predict", clip, image, '--labels=red, "red, blue",', "--prompt=a {}", "--json")[1]
    found = dict(zip(json.loads(out)["labels"], json.loads(out)["probabilities"], strict=True))
    assert_close(np.array([found["red"], found["red, blue"]]), chances / chances.sum())
    scores = {x["path"]: x["score"] for x in vit_jax.search(model, image.parent, text="a red")}
    assert_close(scores[str(image)], cosines[0])


def test_an_underscore_in_a_name_is_a_space(clip, colours):
    names = ["red_blue", "red blue", "blue"]
    found = vit_jax.load(clip).predict(colours / "test/red/0.png", labels=names, prompt="{}")
    joined, apart, other = (found.probabilities[found.labels.index(name)] for name in names)
    assert joined == pytest.approx(apart) != other


def test_siglip_reads_text_as_its_makers_do(tmp_path):
    with (tmp_path / "spiece.model").open("wb") as file:
        words = iter(["a red circle", "tshirt"])
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=words, model_writer=file, model_type="char", minloglevel=2
        )
    tokens, _ = captions.encode(tmp_path, ["A red_circle.", "T-shirt"], 16, False, "it")
    pieces = sentencepiece.SentencePieceProcessor(str(tmp_path / "spiece.model"))
    assert pieces.decode(tokens.tolist()) == ["a red circle", "tshirt"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "--labels=cat,dog"),
        (["--labels= ,"], "Give the names"),
        (["--labels=red,red"], "given twice"),
        (["--labels=red"], "two or more"),
        (["--labels=red,blue", "--prompt=red"], "needs a {}"),
        (["--labels=red,blue"], "reads up to 5"),
    ],
)
def test_labels_that_cannot_work_are_refused(flags, message, clip, colours, cli):
    status, _, err = cli("predict", clip, colours / "test/red/0.png", *flags)
    assert (status, message in err) == (2, True)


@pytest.mark.slow
@pytest.mark.network
def test_the_real_siglip_gives_a_name_with_an_underscore_the_same_probability():
    image = Image.new("RGB", (224, 224), "white")
    ImageDraw.Draw(image).ellipse((30, 30, 190, 190), "blue")
    names = ["blue_disc", "blue disc", "red square"]
    found = vit_jax.load(SUGGESTED).predict(image, labels=names)
    assert found.labels[2] == "red square"
    assert found.probabilities[0] == pytest.approx(found.probabilities[1], rel=1e-4)


@pytest.mark.slow
def test_features_and_probabilities_match_transformers(tmp_path, peer_python):
    subprocess.run([peer_python, ROOT / "tests/peers/library_towers.py", tmp_path], check=True)
    folders, image = sorted(tmp_path.glob("*/")), tmp_path / "image.png"
    assert len(folders) == 7
    for folder in folders:
        model, expected = vit_jax.load(folder), np.load(folder / "expected.npz")
        features = model.embed(image)[: len(expected["features"])]
        assert_close(unit(features), unit(expected["features"]))
        if "probabilities" in expected:
            found = model.predict(image, labels=(names := ["cat", "red dog", "dog"]), prompt="a {}")
            ours = [found.probabilities[found.labels.index(name)] for name in names]
            assert_close(np.array(ours), expected["probabilities"])
