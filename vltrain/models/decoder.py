"""The language model of every family."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor, nn

from vltrain.layers.block import Block, BlockConfig
from vltrain.layers.contexts import MixerContext
from vltrain.layers.dropout import DropoutKeys
from vltrain.layers.embedding import Embedding
from vltrain.layers.kv_cache import KVSpec
from vltrain.layers.linear import Adapters
from vltrain.layers.mixer import MixerConfig
from vltrain.layers.moe import MoEConfig, Routing
from vltrain.layers.norm import Norm
from vltrain.layers.token_rows import EmbeddingRows, HeadRows, rows_in_use
from vltrain.models.batch import Batch
from vltrain.models.heads import LanguageHead, ScoreConfig, ScoreHead
from vltrain.parallel.mesh import Mesh
from vltrain.parallel.sequence import parallelism_for
from vltrain.parallel.shards import Split


@dataclass(frozen=True)
class DecoderConfig:
    vocabulary: int
    width: int
    blocks: tuple[BlockConfig, ...]
    max_length: int
    tied: bool
    embedding_scale: float = 1.0
    logit_scale: float = 1.0
    balancing_weight: float = 0.0
    score: ScoreConfig | None = None  # in place of the language head

    @property
    def sparse_layers(self) -> list[int]:
        return [index for index, block in enumerate(self.blocks) if isinstance(block.mlp, MoEConfig)]

    @property
    def mixers(self) -> Counter[MixerConfig]:
        """Each distinct mixer, with the number of layers that have it."""
        return Counter(block.mixer for block in self.blocks)

    def tensor_parallel_sizes(self) -> set[int]:
        """Those that suit every layer."""
        return set.intersection(*(mixer.tensor_parallel_sizes() for mixer in self.mixers))

    def splits_over(self, ranks: int) -> bool:
        return ranks in self.tensor_parallel_sizes()


class Decoded(NamedTuple):
    hidden: Tensor  # [wanted rows, width], normalised; or all rows as they are, for the next pipeline stage
    routings: dict[int, Routing]  # by layer


class Decoder(nn.Module):
    def __init__(self, config: DecoderConfig, mesh: Mesh) -> None:
        super().__init__()
        self.config, self.group = config, mesh.tensor
        stage, stages, depth = mesh.pipeline.rank, mesh.pipeline.size, len(config.blocks)
        self.stage = range(stage * depth // stages, (stage + 1) * depth // stages)
        self.is_last_stage = stage == stages - 1
        vocabulary = Split(config.vocabulary, mesh.tensor, aligned=True)
        self.embedding = Embedding(vocabulary, config.width)
        self.layers = nn.ModuleList(
            Block(block, config.width, index, mesh) for index, block in enumerate(config.blocks)
        )
        # Layers that share a rotary table share its rotation, which a pass finds by place rather than by hashing.
        self._rotaries = list(dict.fromkeys(block.rotary for block in config.blocks))
        self._rotary_of = [self._rotaries.index(block.rotary) for block in config.blocks]
        self.norm = Norm(config.blocks[-1].norm, config.width)
        if config.score:
            self.score = ScoreHead(config.score, config.width)
        else:
            self.head = LanguageHead(vocabulary, config.width, config.logit_scale)
        self.tie()

    def tie(self) -> None:
        """After a parameter has been set anew."""
        if self.config.tied:
            self.head.weight = self.embedding.weight
            if self.head.rows and self.embedding.rows:
                self.head.rows.weight = self.embedding.rows.weight

    def add_token_rows(self, embedded: Sequence[int], predicted: Sequence[int]) -> None:
        """For these tokens in the embedding and those in the head, without values yet. A tied head has the same."""
        vocabulary, width = self.embedding.vocabulary, self.config.width
        if embedded:
            self.embedding.rows = EmbeddingRows(embedded, vocabulary, width)
        if predicted and not self.config.score:
            self.head.rows = HeadRows(predicted, vocabulary, width)
        self.tie()

    @property
    def trainable_tokens(self) -> tuple[Sequence[int], Sequence[int]]:
        """As `add_token_rows` took them."""
        embedded, predicted = self.embedding.rows, None if self.config.score else self.head.rows
        return embedded.tokens if embedded else (), predicted.tokens if predicted else ()

    def cache_specs(self) -> dict[int, KVSpec]:
        """What this rank stores for each layer of its pipeline stage."""
        return {index: self.config.blocks[index].mixer.cache(self.group.size) for index in self.stage}

    def forward(
        self,
        batch: Batch,
        features: Tensor | None,
        context: MixerContext,
        recompute: int = 0,
        dropout: DropoutKeys | None = None,
        adapters: Adapters = (),
        entering: Tensor | None = None,
    ) -> Decoded:
        """features: [N, width · k]. The first slab replaces the media's tokens; slab i + 1 is added after layer i.

        The first `recompute` layers keep no activations. `entering` is what the pipeline stage before this one gave.
        """
        # With no rows to fill this still joins the tower to the graph, as ZeRO needs on a rank without images.
        slabs = () if features is None else features.index_select(0, batch.feature_rows).split(self.config.width, 1)
        x = self._embed(batch, slabs, adapters) if entering is None else entering
        rotations = [rotary.at(batch.positions) if rotary else None for rotary in self._rotaries]
        parallelism, routings = parallelism_for(x, self.group), {}
        x = parallelism.divide(x)
        for index in self.stage:
            rotation = rotations[self._rotary_of[index]]
            x, routing = self.layers[index](x, parallelism, rotation, context, dropout or adapters, index < recompute)
            if routing is not None:
                routings[index] = routing
            if index + 1 < len(slabs):
                blank = x.new_zeros(len(batch.tokens), self.config.width)
                x = x + parallelism.divide(blank.index_copy(0, batch.media_rows, slabs[index + 1]))
        if self.is_last_stage:
            x = self.norm.of(parallelism.join(x).index_select(0, batch.rows))
        return Decoded(x, routings)

    def _embed(self, batch: Batch, slabs: Sequence[Tensor], adapters: Adapters) -> Tensor:
        x = self.embedding(batch.tokens)
        for run, rows in rows_in_use(self.embedding, adapters):
            x = x.slice_scatter(rows(batch.tokens[run], x[run]), 0, run.start, run.stop)
        if self.config.embedding_scale != 1:
            x = x * self.config.embedding_scale
        return x.index_copy(0, batch.media_rows, slabs[0]) if slabs else x
