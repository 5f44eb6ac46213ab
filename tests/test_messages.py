import pytest

from vit_jax.messages import as_text
from vit_jax.workdir.curves import metric_names


@pytest.mark.parametrize("score", ["accuracy", "val_miou_raw", "start_test_accuracy"])
def test_a_fraction_is_shown_as_a_percentage(score):
    assert as_text(score, 0.5) == "50.00%"


@pytest.mark.parametrize("score", ["train_shared_loss", "train_iou_loss", "val_accuracy_penalty"])
def test_a_score_that_is_merely_named_like_a_fraction_is_shown_as_it_is(score):
    assert as_text(score, 0.5) == "0.5"


def test_a_users_metric_is_shown_whatever_its_name_ends_in():
    names = ["val_loss", "val_loss_raw", "val_examples", "val_hard_examples", "val_error_raw"]
    assert metric_names([dict.fromkeys(names)]) == ["loss", "hard_examples", "error_raw"]
