import pytest
import torch
import transformers as hf

from vltrain.engine.sampler import distribution
from vltrain.engine.sampling import Sampling


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "min_p"), [(0.7, 50, 1, 0), (1, 5, 1, 0), (1.3, 20, 0.6, 0), (2, 50, 0.95, 0.2)]
)
def test_the_filters_are_those_of_transformers(temperature, top_k, top_p, min_p):
    logits = torch.randn(50, generator=torch.Generator().manual_seed(0)) * 2
    warpers = hf.LogitsProcessorList(
        [
            hf.TemperatureLogitsWarper(float(temperature)),
            hf.TopKLogitsWarper(top_k),
            hf.TopPLogitsWarper(top_p),
            hf.MinPLogitsWarper(min_p),
        ]
    )
    ours = distribution(logits, Sampling(temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p))
    torch.testing.assert_close(ours / ours.sum(), warpers(None, logits[None])[0].softmax(0))
