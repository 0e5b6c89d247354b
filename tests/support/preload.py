"""What every forked rank would otherwise spend seconds on."""

import deepspeed.runtime.zero.muon.muon_optimizer

import tests.support.ours
import tests.support.runs
import tests.support.tiny  # noqa: F401

assert deepspeed.ops.__compatible_ops__
