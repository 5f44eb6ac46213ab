import shutil

import numpy as np
import pytest
from scipy import special

import vit_jax
from tests.support import tiny_config, write_colours
from vit_jax.messages import InputError
from vit_jax.training.build import prepare
from vit_jax.transfer.distillation import distillation_loss


def test_losses_follow_the_paper():
    student, teacher = np.random.default_rng(0).normal(size=(2, 1, 5)).astype("f")
    hard = -special.log_softmax(student)[0, teacher.argmax()]
    soft = 9 * special.rel_entr(special.softmax(teacher / 3), special.softmax(student / 3)).sum()
    assert distillation_loss(student, teacher, "hard", 3)[0] == pytest.approx(hard, rel=1e-5)
    assert distillation_loss(student, teacher, "soft", 3)[0] == pytest.approx(soft, rel=1e-3)


@pytest.mark.parametrize(("kind", "token"), [("hard", True), ("soft", False)])
@pytest.mark.slow
def test_a_student_learns_from_its_teacher_alone_and_outlives_it(
    workdir, colours, tmp_path, kind, token
):
    # Two classes swap their labels, so only the teacher knows the truth. It sees 8x8 images.
    data = shutil.copytree(colours / "train", tmp_path / "data")
    for old, new in (("red", "x"), ("blue", "red"), ("x", "blue")):
        (data / old).rename(data / new)
    options = {"teacher": workdir, "distill.kind": kind, "distill.weight": 1.0}
    options |= {"model.distill_token": token, "data.image_size": 12, "train.epochs": 8}
    options |= {"data.hold_out": False}
    vit_jax.train(tiny_config(data, options), tmp_path / "student")
    shutil.rmtree(workdir)
    assert vit_jax.load(tmp_path / "student").evaluate(colours)["accuracy"] == 1


def test_a_teacher_with_other_classes_is_refused(trained, tmp_path):
    write_colours(tmp_path, 3, seed=5, classes=["red", "blue"])
    with pytest.raises(InputError, match=r"same classes.*\n  green \(teacher\)"):
        prepare(tiny_config(tmp_path, {"teacher": trained}))
