"""Choosing each request's next token."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from vltrain.engine.outputs import Logprob
from vltrain.engine.request import Request
from vltrain.engine.sampling import Sampling
from vltrain.inputs.tokenizer import Vocabulary
from vltrain.platform.transfer import fetch, send


def sample(logits: Tensor, requests: Sequence[Request]) -> Tensor:
    """A token from each row of logits, on the device. Requests with the same filters share their operators."""
    scores = logits.clone() if any(map(_adjusts, requests)) else logits
    alike = defaultdict(list)
    for row, request in enumerate(requests):
        if _adjusts(request):
            _adjust(scores[row], request)
        if (sampling := request.sampling).temperature > 1e-5:
            alike[sampling.temperature, sampling.top_k, sampling.top_p, sampling.min_p].append(row)
    tokens = _likeliest(scores)
    for rows in alike.values():
        places = send(np.array(rows), scores.device)
        shares = distribution(scores.index_select(0, places), requests[rows[0]].sampling)
        # The largest p / Exp(1) is a draw from p, and needs no wait for the device.
        noise = torch.empty_like(shares)
        for own, row in zip(noise, rows, strict=True):
            own.exponential_(generator=requests[row].generator)
        tokens.index_copy_(0, places, _likeliest(shares / noise.clamp_(min=1e-30)))
    return tokens


def _likeliest(scores: Tensor) -> Tensor:
    # On a CPU, numpy's is vectorised and torch's is not.
    return torch.from_numpy(scores.numpy().argmax(1)) if scores.is_cpu else scores.argmax(1)


def _adjusts(request: Request) -> bool:
    sampling = request.sampling
    is_penalised = sampling.repetition_penalty != 1 or sampling.presence_penalty or sampling.frequency_penalty
    return bool(is_penalised or sampling.logit_bias or request.constraint or len(request.output) < sampling.min_tokens)


def _adjust(scores: Tensor, request: Request) -> None:
    sampling = request.sampling

    def ids(tokens: Sequence[int] | np.ndarray) -> Tensor:
        return send(np.array(tokens, np.int64), scores.device)

    if sampling.logit_bias:
        biases = np.array(list(sampling.logit_bias.values()), np.float32)
        scores.index_add_(0, ids(list(sampling.logit_bias)), send(biases, scores.device))
    if sampling.repetition_penalty != 1:
        seen = ids(np.concatenate([request.prompt.tokens, np.array(request.output, np.int64)]))
        penalty, old = sampling.repetition_penalty, scores[seen]
        scores[seen] = torch.where(old > 0, old / penalty, old * penalty)
    if sampling.presence_penalty or sampling.frequency_penalty:
        counts = torch.zeros_like(scores).index_add_(0, ids(request.output), scores.new_ones(len(request.output)))
        scores -= sampling.frequency_penalty * counts + sampling.presence_penalty * (counts > 0)
    if len(request.output) < sampling.min_tokens:
        scores.index_fill_(0, ids([token for token in request.stop_ids if token < len(scores)]), -torch.inf)
    if request.constraint:
        scores.masked_fill_(send(request.constraint.banned[: len(scores)], scores.device), -torch.inf)


def distribution(scores: Tensor, sampling: Sampling) -> Tensor:
    """Each row's probabilities after temperature, top-k, top-p and min-p, in that order; not normalised."""
    scores = (scores - scores.amax(-1, keepdim=True)) / sampling.temperature
    if 0 < sampling.top_k < scores.shape[-1]:
        scores = scores.masked_fill(scores < scores.topk(sampling.top_k).values[..., -1:], -torch.inf)
    probabilities = scores.softmax(-1)
    if sampling.top_p < 1:
        ordered, order = probabilities.sort(descending=True)
        beyond = ordered.cumsum(-1) - ordered >= sampling.top_p
        beyond[..., 0].fill_(False)
        probabilities = probabilities.scatter(-1, order, ordered.masked_fill(beyond, 0))
    if sampling.min_p:
        probabilities.masked_fill_(probabilities < sampling.min_p * probabilities.amax(-1, keepdim=True), 0)
    return probabilities


class Logprobs:
    """Of a token for each row of logits. They travel to the host behind the work that is queued so far."""

    def __init__(self, logits: Tensor, tokens: Tensor, alternatives: int) -> None:
        # A token and its alternatives come from one tensor, so they compare exactly.
        logprobs = logits.log_softmax(1)
        ids = torch.cat([tokens[:, None], logprobs.topk(alternatives).indices], 1)
        self._ids, self._values = fetch(ids), fetch(logprobs.gather(1, ids))

    def of(self, row: int, alternatives: int, vocabulary: Vocabulary) -> Logprob:
        ids, values = (each()[row, : 1 + alternatives].tolist() for each in (self._ids, self._values))
        own, *top = ((token, vocabulary.bytes_of(token), value) for token, value in zip(ids, values, strict=True))
        return Logprob(*own, [Logprob(*each) for each in top])
