"""Train from a recipe: `deepspeed [--num_gpus N] launch/train.py recipe.yaml [key.path=value ...]`."""

from vltrain import run_training

if __name__ == "__main__":
    run_training()
