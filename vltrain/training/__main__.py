"""`deepspeed --module vltrain.training recipe.yaml`."""

import vltrain

vltrain.run_training()
