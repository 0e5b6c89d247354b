"""Choosing each request's next token."""

from collections.abc import Sequence

import torch
from torch import Tensor

from vltrain.engine.outputs import Logprob
from vltrain.engine.request import Request
from vltrain.engine.sampling import Sampling
from vltrain.inputs.tokenizer import Vocabulary


def sample(logits: Sequence[Tensor], requests: Sequence[Request]) -> list[int]:
    """From a row of logits for each."""
    tokens = []
    for scores, request in zip(logits, requests, strict=True):
        scores = _adjusted(scores, request)
        if request.sampling.temperature > 1e-5:
            # The largest p / Exp(1) is a draw from p, and needs no wait for the device.
            noise = torch.empty_like(scores).exponential_(generator=request.generator).clamp_(min=1e-30)
            scores = distribution(scores, request.sampling) / noise
        tokens.append(scores.argmax())
    return torch.stack(tokens).tolist() if tokens else []


def _adjusted(logits: Tensor, request: Request) -> Tensor:
    sampling, scores = request.sampling, logits.clone()

    def ids(tokens: Sequence[int]) -> Tensor:
        return torch.tensor(tokens, dtype=torch.int64, device=logits.device)

    if sampling.logit_bias:
        scores[ids(list(sampling.logit_bias))] += logits.new_tensor(list(sampling.logit_bias.values()))
    if sampling.repetition_penalty != 1:
        seen = torch.cat([torch.from_numpy(request.prompt.tokens).to(logits.device), ids(request.output)])
        penalty, old = sampling.repetition_penalty, scores[seen]
        scores[seen] = torch.where(old > 0, old / penalty, old * penalty)
    if sampling.presence_penalty or sampling.frequency_penalty:
        counts = torch.zeros_like(scores).index_add_(0, ids(request.output), scores.new_ones(len(request.output)))
        scores -= sampling.frequency_penalty * counts + sampling.presence_penalty * (counts > 0)
    if len(request.output) < sampling.min_tokens:
        scores[ids([token for token in request.stop_ids if token < len(scores)])] = -torch.inf
    if request.constraint:
        scores.masked_fill_(request.constraint.banned[: len(scores)].to(scores.device), -torch.inf)
    return scores


def distribution(scores: Tensor, sampling: Sampling) -> Tensor:
    """Probabilities after temperature, top-k, top-p and min-p, in that order; not normalised."""
    scores = (scores - scores.max()) / sampling.temperature
    if 0 < sampling.top_k < len(scores):
        scores = scores.masked_fill(scores < scores.topk(sampling.top_k).values[-1], -torch.inf)
    probabilities = scores.softmax(0)
    if sampling.top_p < 1:
        ordered, order = probabilities.sort(descending=True)
        beyond = ordered.cumsum(0) - ordered >= sampling.top_p
        beyond[0] = False
        probabilities = probabilities.scatter(0, order, ordered.masked_fill(beyond, 0))
    return probabilities.masked_fill(probabilities < sampling.min_p * probabilities.max(), 0)


def logprobs_of(logits: Tensor, tokens: Sequence[int], alternatives: int, vocabulary: Vocabulary) -> list[Logprob]:
    """logits: [len(tokens), vocabulary]. A token and its alternatives come from one tensor, so they compare exactly."""
    logprobs = logits.log_softmax(1)
    own = logprobs.gather(1, torch.tensor(tokens, dtype=torch.int64, device=logits.device)[:, None])[:, 0]
    values, ids = logprobs.topk(alternatives)
    entries = []
    for token, value, top_ids, top_values in zip(tokens, own.tolist(), ids.tolist(), values.tolist(), strict=True):
        top = [
            Logprob(other, vocabulary.bytes_of(other), each) for other, each in zip(top_ids, top_values, strict=True)
        ]
        entries.append(Logprob(token, vocabulary.bytes_of(token), value, top))
    return entries
