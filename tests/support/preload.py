"""What every forked rank would otherwise spend seconds on."""

import deepspeed.runtime.zero.muon.muon_optimizer

assert deepspeed.ops.__compatible_ops__
