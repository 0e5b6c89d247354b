"""Choosing each request's next token."""

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from vltrain.engine.core.messages import SamplingParams, TokenLogprobs
from vltrain.engine.core.request import Request
from vltrain.engine.core.token_biases import TokenBiases
from vltrain.platform.transfer import fetch, send

_TOP_H_TOKENS = 100
_LARGEST_EXPONENT = 60  # of a factor that must leave a float32 finite


def sample(logits: Tensor, requests: Sequence[Request]) -> tuple[Tensor, Tensor]:
    """A token from each row of logits, and the row's highest score, on the device.

    The token is void if that score isn't finite: minus infinity if all are banned, and otherwise after an overflow.
    Requests with the same filters share their operators.
    """
    scores, alike = _biased(logits, requests), defaultdict(list)
    for row, request in enumerate(requests):
        if _adjusts(request):
            scores = logits.clone() if scores is logits else scores
            _adjust(scores[row], request)
        if (sampling := request.sampling).draws:
            filters = sampling.temperature, sampling.top_k, sampling.top_p, sampling.min_p, sampling.cutoffs
            alike[filters].append(row)
    highest, tokens = _likeliest(scores)
    for rows in alike.values():
        places, first = send(np.array(rows), scores.device), requests[rows[0]]
        shares = distribution(scores.index_select(0, places), first.sampling)
        # The largest p / Exp(1) is a draw from p, and needs no wait for the device.
        noise = torch.empty_like(shares)
        for own, row in zip(noise, rows, strict=True):
            own.exponential_(generator=requests[row].generator)
        tokens.index_copy_(0, places, _likeliest(shares / noise.clamp_(min=1e-30))[1])
    if scores is not logits:  # a ban may have hidden a NaN
        highest = highest.where(logits.amax(1).isfinite(), torch.nan)
    return tokens, highest


def rewind(request: Request) -> None:
    """Take back a draw that gave no token, so that a seed gives what it would have given without it."""
    generator = request.generator.manual_seed(request.generator.initial_seed())
    for _ in request.output if request.sampling.draws else ():
        torch.empty(request.biases.size, device=generator.device).exponential_(generator=generator)


def _likeliest(scores: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's highest score and its token. A NaN counts as the highest."""
    if not scores.is_cpu:
        return scores.max(1)
    tokens = torch.from_numpy(scores.numpy().argmax(1))  # numpy's is vectorised, and torch's is not
    return scores.gather(1, tokens[:, None])[:, 0], tokens


def _biased(logits: Tensor, requests: Sequence[Request]) -> Tensor:
    """With the biases and bans of the generation configs, in a copy if there are any."""
    by_model: dict[TokenBiases, list[int]] = defaultdict(list)
    cells, values = [], []
    for row, request in enumerate(requests):
        if (biases := request.biases).always is not None:
            by_model[biases].append(row)
        if not biases.vary and len(request.output) >= request.sampling.min_new_tokens:
            continue
        for token, value in biases.after(request.prompt.tokens, request.output, request.sampling):
            cells.append(row * logits.shape[1] + token)
            values.append(value)
    if not by_model and not cells:
        return logits
    scores, device = logits.clone(memory_format=torch.contiguous_format), logits.device
    for biases, rows in by_model.items():
        assert biases.always is not None
        scores.index_add_(0, send(np.array(rows), device), biases.always.expand(len(rows), -1))
    if cells:
        scores.view(-1).index_add_(0, send(np.array(cells), device), send(np.array(values, np.float32), device))
    return scores


def _adjusts(request: Request) -> bool:
    sampling = request.sampling
    if sampling.encoder_repetition_penalty != 1 or sampling.exponential_decay_length_penalty or request.forced_tokens:
        return True
    is_penalised = sampling.repetition_penalty != 1 or sampling.presence_penalty or sampling.frequency_penalty
    return bool(is_penalised or sampling.logit_bias or request.constraint or len(request.output) < sampling.min_tokens)


def _adjust(scores: Tensor, request: Request) -> None:
    sampling = request.sampling

    def ids(tokens: Sequence[int] | np.ndarray) -> Tensor:
        return send(np.array(tokens, np.int64), scores.device)

    def penalise(seen: Tensor, penalty: float) -> None:
        old = scores[seen]
        scores[seen] = torch.where(old > 0, old / penalty, old * penalty)

    if sampling.logit_bias:
        biases = np.array(list(sampling.logit_bias.values()), np.float32)
        scores.index_add_(0, ids(list(sampling.logit_bias)), send(biases, scores.device))
    if sampling.encoder_repetition_penalty != 1:
        penalise(ids(request.prompt.tokens), 1 / sampling.encoder_repetition_penalty)
    if sampling.repetition_penalty != 1:
        seen = np.concatenate([request.prompt.tokens, np.array(request.output, np.int64)])
        penalise(ids(seen), sampling.repetition_penalty)
    if sampling.presence_penalty or sampling.frequency_penalty:
        counts = torch.zeros_like(scores).index_add_(0, ids(request.output), scores.new_ones(len(request.output)))
        scores -= sampling.frequency_penalty * counts + sampling.presence_penalty * (counts > 0)
    if len(request.output) < sampling.min_tokens:
        scores.index_fill_(0, ids([token for token in request.stop_ids if token < len(scores)]), -torch.inf)
    if (decay := sampling.exponential_decay_length_penalty) and len(request.output) > decay[0]:
        growth = math.expm1(min((len(request.output) - decay[0]) * math.log(decay[1]), _LARGEST_EXPONENT))
        ends = ids(request.biases.end_ids)
        scores.index_add_(0, ends, scores[ends].nan_to_num(neginf=0).abs() * growth)
    if forced := request.forced_tokens:
        scores.fill_(-torch.inf).index_fill_(0, ids(forced), 0)
    if request.constraint:
        scores.masked_fill_(send(request.constraint.banned[: len(scores)], scores.device), -torch.inf)


def distribution(scores: Tensor, sampling: SamplingParams) -> Tensor:
    """Each row's probabilities after the temperature and the filters, in transformers' order; not normalised."""
    cutoffs = sampling.cutoffs
    scores = (scores - scores.amax(-1, keepdim=True)) / sampling.temperature
    if cutoffs.top_h:
        top, order = scores.topk(min(_TOP_H_TOKENS, scores.shape[-1]))
        entropies = torch.special.entr(top.softmax(-1)).cumsum(-1)
        beyond = entropies > cutoffs.top_h * entropies[..., -1:]
        beyond[..., 0].fill_(False)
        scores = torch.full_like(scores, -torch.inf).scatter(-1, order, top.masked_fill(beyond, -torch.inf))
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
    if cutoffs.typical_p < 1:
        probabilities, entropy = _with_entropy(probabilities)
        order = (probabilities.log() + entropy).abs().argsort()
        shares = probabilities.gather(-1, order)
        probabilities = probabilities.scatter(-1, order, shares * (shares.cumsum(-1) - shares < cutoffs.typical_p))
    if 0 < cutoffs.epsilon < 1:
        probabilities = _at_least(probabilities, cutoffs.epsilon * probabilities.sum(-1, keepdim=True))
    if 0 < cutoffs.eta < 1:
        probabilities, entropy = _with_entropy(probabilities)
        probabilities = _at_least(probabilities, (cutoffs.eta**0.5 / entropy.exp()).clamp(max=cutoffs.eta))
    return probabilities


def _with_entropy(weights: Tensor) -> tuple[Tensor, Tensor]:
    probabilities = weights / weights.sum(-1, keepdim=True)
    return probabilities, torch.special.entr(probabilities).sum(-1, keepdim=True)


def _at_least(probabilities: Tensor, least: Tensor) -> Tensor:
    """The likeliest token always stays."""
    return probabilities.masked_fill(probabilities < least.minimum(probabilities.amax(-1, keepdim=True)), 0)


class Logprobs:
    """Of a token for each row of logits. They travel to the host behind the work that is queued so far."""

    def __init__(self, logits: Tensor, tokens: Tensor, alternatives: int) -> None:
        # A token and its alternatives come from one tensor, so they compare exactly.
        logprobs = logits.log_softmax(1)
        ids = torch.cat([tokens[:, None], logprobs.topk(alternatives).indices], 1)
        self._ids, self._values = fetch(ids), fetch(logprobs.gather(1, ids))

    def of(self, row: int, alternatives: int) -> TokenLogprobs:
        wanted = row, slice(1 + alternatives)
        return TokenLogprobs(self._ids()[wanted].tolist(), self._values()[wanted].tolist())
