import torch
from torch.nn.functional import cross_entropy

from vlmexp import loss


def test_logits_kept_for_the_backward_pass_are_bounded(monkeypatch):
    vocabulary, rows = 1000, 16
    monkeypatch.setattr(loss, "MAX_LOGITS", rows * vocabulary)
    head = torch.nn.Linear(8, vocabulary)
    hidden, targets = torch.randn(640, 8, requires_grad=True), torch.randint(vocabulary, (640,))
    kept = {}

    def keep(tensor):
        if tensor.shape[1:] == (vocabulary,) and len(tensor) != 8:
            kept[tensor.data_ptr()] = tensor.numel()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        losses = loss.target_losses(head, hidden, targets, loss.count_chunks(len(targets), vocabulary))
    assert sum(kept.values()) == rows * vocabulary

    expected = cross_entropy(head(hidden), targets, reduction="none")
    torch.testing.assert_close(losses, expected)
    gradients = [torch.autograd.grad(each.mean(), [hidden, head.weight]) for each in (losses, expected)]
    torch.testing.assert_close(*gradients)


def test_half_precision_logits_give_the_loss_and_gradient_of_pytorch():
    torch.manual_seed(0)
    logits, targets, weights = (
        (torch.randn(9, 500) * 8).bfloat16().requires_grad_(),
        torch.randint(500, (9,)),
        torch.rand(9),
    )
    ours = loss.target_losses(lambda states: states, logits, targets, 2)
    theirs = torch.nn.functional.cross_entropy(logits.float(), targets, reduction="none")
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(losses, logits, weights)[0] for losses in (ours, theirs)))
