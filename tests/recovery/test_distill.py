"""The teacher, and the losses against their obvious versions."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from obvious import class_centre_loss as obvious_loss
from support import Residual, Wired, assert_same, backward, hook_count, images

import prunekit as pk
from prunekit.distill import Teacher, class_centre_loss, kl_loss


def nested_model():
    return Wired(
        lambda m, x, gain: {"out": {"logits": m.net(x) * gain, "extra": None}, "ids": [torch.arange(2)]}, net=Residual()
    )


def test_the_teacher_stays_dense_and_keeps_no_graph():
    model, x = nested_model(), images().requires_grad_()
    model.last = model(x, 1)["out"]["logits"]
    with pk.Pruner(model, None, (x, 1)) as pruner:
        teacher, want = Teacher(model), model.eval()(x, 2)
        pruner.remove("net.stem.0", [0, 1])
    got = teacher(x, gain=2)
    assert_same(got, want)
    assert not got["out"]["logits"].requires_grad and hook_count(teacher.model) == 0
    assert not any(p.requires_grad for p in teacher.model.parameters()) and all(
        p.requires_grad for p in model.parameters()
    )


def test_a_teacher_in_half_precision():
    model, x = Residual(), images()
    backward(model)
    teacher = Teacher(model, "cpu", torch.bfloat16)
    assert teacher.model.head.weight.dtype == torch.bfloat16 and teacher.model.head.weight.grad is None
    assert model.training and model.head.weight.dtype == torch.float32
    assert_same(teacher(x), model.eval()(x), 0.05)


@pytest.mark.parametrize(("shape", "dim"), [((4, 5), 1), ((2, 5, 3, 4), 1), ((2, 3, 5), -1)])
def test_kl_loss_equals_torchs(shape, dim):
    student, teacher = torch.randn(shape, requires_grad=True), torch.randn(shape, requires_grad=True)
    rows = [(x / 3).movedim(dim, -1).reshape(-1, 5) for x in (student, teacher)]
    want = 9 * F.kl_div(rows[0].log_softmax(1), rows[1].softmax(1), reduction="batchmean")
    assert_same(kl_loss(student, teacher, 3, dim), want, 1e-6)
    nested = kl_loss({"a": [student, None], "aux": student, "n": 3}, {"a": [teacher, None], "n": 4}, 3, dim)
    assert_same(nested, want, 1e-6)
    nested.backward()
    assert teacher.grad is None


def test_masked_classes_add_nothing():
    student, teacher = torch.randn(2, 4), torch.randn(2, 4)
    masked = [F.pad(x, (0, 1), value=-torch.inf).requires_grad_() for x in (student, teacher)]
    loss = kl_loss(*masked)
    assert_same(loss, kl_loss(student, teacher), 1e-6)
    assert torch.autograd.grad(loss, masked[0])[0].isfinite().all()


@settings(max_examples=25)
@given(
    st.integers(1, 3),
    st.integers(2, 6),
    st.lists(st.integers(1, 4), min_size=1, max_size=3),
    st.floats(0, 1),
    st.integers(0, 99),
)
def test_class_centre_loss_has_the_obvious_value_and_gradient(examples, classes, space, ignored, seed):
    torch.manual_seed(seed)
    student, teacher = torch.randn(2, examples, classes, *space, dtype=torch.float64)
    labels = torch.randint(classes, (examples, *space)).masked_fill(torch.rand(examples, *space) < ignored, 255)
    student.requires_grad_()
    got, want = class_centre_loss(student, teacher, labels), obvious_loss(student, teacher, labels)
    assert_same(got, want, 1e-10)
    assert_same(torch.autograd.grad(got, student), torch.autograd.grad(want, student), 1e-10)


def test_class_centre_loss_is_finite_on_ignored_labels_and_zero_logits():
    student = torch.zeros(2, 3, 4, requires_grad=True)
    for label in (-100, 1):
        loss = class_centre_loss(student, torch.randn(2, 3, 4), torch.full((2, 1, 4), label), ignore_index=-100)
        assert (loss == 0) == (label == -100)
        assert loss.isfinite() and torch.autograd.grad(loss, student)[0].isfinite().all()


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda x: kl_loss({"a": x}, {"a": x[:1]}), r"\['a'\].*\(2, 3, 4\).*\(1, 3, 4\)"),
        (lambda x: kl_loss({"a": x}, {"b": x}), "share no"),
        (lambda x: kl_loss((x, x), x), "structure"),
        (lambda x: kl_loss(x, x, 0), "temperature"),
        (lambda x: kl_loss(x[:, :1], x[:, :1]), "no classes"),
        (lambda x: class_centre_loss(x, x, torch.zeros(2, 5, dtype=torch.long)), "same examples and positions"),
        (lambda x: class_centre_loss(x, x, torch.zeros(2, 4)), "integer labels"),
        (lambda x: Teacher(Residual(), dtype=torch.int8), "floating-point"),
    ],
)
def test_bad_input_is_named(call, words):
    with pytest.raises(pk.PruneError, match=words):
        call(torch.randn(2, 3, 4))
