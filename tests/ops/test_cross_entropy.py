import torch
import torch.nn.functional as F

from vltrain.ops import cross_entropy
from vltrain.parallel.shards import Split


def test_chunks_give_the_loss_and_gradients_of_the_whole(monkeypatch):
    monkeypatch.setitem(cross_entropy.LOGITS_PER_CHUNK, "cpu", 1)
    torch.manual_seed(0)
    hidden, weight = torch.randn(600, 7, requires_grad=True), torch.randn(13, 7, requires_grad=True)
    targets = torch.randint(13, (600,))
    ours = cross_entropy.linear_cross_entropy(hidden, weight, targets, Split(13), scale=0.5) / 3
    theirs = F.cross_entropy(hidden @ weight.T * 0.5, targets, reduction="sum") / 3
    torch.testing.assert_close(*([loss, *torch.autograd.grad(loss, [hidden, weight])] for loss in (ours, theirs)))
