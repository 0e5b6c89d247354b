import pytest
import torch
import transformers as hf

from vltrain.engine.core.messages import Cutoffs, SamplingParams
from vltrain.engine.core.sampler import distribution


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
    ours = distribution(logits, SamplingParams(temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p))
    torch.testing.assert_close(ours / ours.sum(), warpers(None, logits[None])[0].softmax(0))


@pytest.mark.parametrize(
    "cutoffs",
    [
        Cutoffs(top_h=0.6),
        Cutoffs(typical_p=0.5),
        Cutoffs(epsilon=0.02),
        Cutoffs(epsilon=0.9),
        Cutoffs(eta=0.02),
        Cutoffs(0.95, 0.9, 0.02, 0.1),
    ],
)
def test_a_model_s_own_filters_are_those_of_transformers(cutoffs):
    logits = torch.randn(8, 300, generator=torch.Generator().manual_seed(0)) * 2
    warpers = [
        hf.TemperatureLogitsWarper(0.8),
        cutoffs.top_h and hf.TopHLogitsWarper(cutoffs.top_h),
        hf.TopPLogitsWarper(0.9),
        cutoffs.typical_p < 1 and hf.TypicalLogitsWarper(cutoffs.typical_p),
        cutoffs.epsilon and hf.EpsilonLogitsWarper(cutoffs.epsilon),
        cutoffs.eta and hf.EtaLogitsWarper(cutoffs.eta),
    ]
    expected = hf.LogitsProcessorList(filter(None, warpers))(None, logits).softmax(1)
    ours = distribution(logits, SamplingParams(temperature=0.8, top_p=0.9, cutoffs=cutoffs))
    torch.testing.assert_close(ours / ours.sum(1, keepdim=True), expected)
