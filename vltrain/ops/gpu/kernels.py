"""The functions of `ops.reference` that we have in Triton. All of them sum in float32."""

# ruff: noqa: F401 (`ops.kernels` looks them up by name)
from vltrain.ops.gpu.activation import activate, activate_backward
from vltrain.ops.gpu.cross_entropy import logsumexp, softmax_gradient
from vltrain.ops.gpu.grouped import gathered_matmul, gathered_outer, grouped_matmul, grouped_outer
from vltrain.ops.gpu.lora import lora_gradients, lora_matmul
from vltrain.ops.gpu.lora_variants import dropout, scale_columns, scale_columns_backward
from vltrain.ops.gpu.norm import add_norm, norm_backward
from vltrain.ops.gpu.paged import decode_attention, write_kv
from vltrain.ops.gpu.quantised import dequantise, quantised_matmul
from vltrain.ops.gpu.rotary import norm_rotate, qkv_backward, rotate
from vltrain.ops.gpu.routing import choose_experts, route, route_backward, sort_by_expert, sum_rows
from vltrain.ops.reference import accumulate, add  # each is one torch kernel already
