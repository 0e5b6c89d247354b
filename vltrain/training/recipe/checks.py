"""Whether a recipe suits its model and its ranks."""

import logging

from vltrain.checkpoint.folder import ModelFolder
from vltrain.checkpoint.quantisation import choose_scheme
from vltrain.errors import UserError, located
from vltrain.training.recipe.schema import Recipe
from vltrain.training.tasks import TASKS

logger = logging.getLogger(__name__)


def check_ranks(recipe: Recipe, ranks: int) -> None:
    tensor, expert = recipe.parallel.tensor, recipe.parallel.expert
    if ranks % (tensor * expert):
        key = "parallel.tensor" if ranks % tensor else "parallel.expert"
        raise UserError(
            f"{recipe.where(key)}: parallel.tensor is {tensor} and parallel.expert is {expert}, but there are {ranks} "
            f"rank(s). Start a multiple of {tensor * expert}, with --num-gpus or your launcher."
        )


def check_against_model(recipe: Recipe, folder: ModelFolder) -> None:
    trained = recipe.tune.trained()
    if folder.config.decoder.score and not recipe.scores:
        raise UserError(
            f"{recipe.where('model')}: {folder.name} has a score head, and {recipe.task} needs a language head. Name "
            "the model that it was trained from."
        )
    if not trained and not recipe.scores:
        raise UserError(f"{recipe.where('tune')}: every component is frozen. Set tune.language to lora or full.")
    for component in trained:
        if component != "language" and not folder.config.tower:
            raise UserError(
                f"{recipe.where(f'tune.{component}')}: {folder.name} has no {component} component. Set it to frozen."
            )
    config = folder.raw_config
    for part in filter(None, (config, config.get("text_config"), config.get("vision_config"))):
        if dropout := part.get("attention_dropout"):
            raise UserError(
                f"{recipe.where('model')}: attention_dropout = {dropout} is not implemented for training. Set it to 0 "
                f"in a copy of {folder.path / 'config.json'}."
            )
    _check_quantisation(recipe, folder)
    with located(recipe.where("parallel.tensor")):
        folder.config.check_tensor_parallel(recipe.parallel.tensor)
    with located(recipe.where("parallel.expert")):
        folder.config.check_expert_parallel(recipe.parallel.expert)


def _check_quantisation(recipe: Recipe, folder: ModelFolder) -> None:
    published = folder.quantisation
    with located(recipe.where("tune.quantize")):
        if not (choose_scheme(recipe.tune.quantize, published) or published):
            return
    refusals = {
        "tune.language": (
            recipe.tune.language == "full",
            "quantised weights can't be tuned in full. Set tune.language to lora, or train unquantised ones.",
        ),
        "parallel.zero": (
            recipe.parallel.zero == 3,
            "ZeRO 3 can't divide quantised weights. Set parallel.zero to 1 or 2; parallel.tensor does divide them.",
        ),
        "parallel.expert": (
            published and recipe.parallel.expert > 1,
            "a quantised checkpoint's experts can't be spread in training. Name the plain model, with tune.quantize.",
        ),
        "model": (
            published and published.quantises_inputs,
            "the checkpoint quantises its layers' inputs, which passes no gradient. Name the plain model.",
        ),
    }
    for key, (applies, message) in refusals.items():
        if applies:
            raise UserError(f"{recipe.where(key)}: {message}")


def why_no_answers(recipe: Recipe) -> str:
    """For a task that generates none."""
    return "a score head writes no answers" if recipe.scores else f"the records of {recipe.task} ask no questions"


def warn_of_idle_settings(recipe: Recipe, folder: ModelFolder) -> None:
    trained, rates = recipe.tune.trained(), recipe.train.lr
    idle = {
        "train.lr": (
            isinstance(rates, dict) and rates.keys() - recipe.learning_rates().keys(),
            "it names a frozen component",
        ),
        "train.router_aux_loss": (
            recipe.train.router_aux_loss not in ("auto", 0) and not folder.config.decoder.sparse_layers,
            "the model has no experts",
        ),
        "tune.lora": (
            recipe.tune.lora.model_fields_set and "lora" not in trained.values(),
            "no component is tuned by LoRA",
        ),
        "media": (recipe.media.model_fields_set and not folder.config.tower, "the model takes no media"),
        "eval": (recipe.eval.model_fields_set and not recipe.data.validates, "there is no data.validation"),
        "eval.reward_model": (recipe.eval.reward_model and not recipe.task_class.generates, why_no_answers(recipe)),
    }
    for name in TASKS:
        if name != recipe.task and name in Recipe.model_fields:
            idle[name] = getattr(recipe, name).model_dump(exclude_defaults=True), f"the task is {recipe.task}"
    for key, (applies, reason) in idle.items():
        if applies:
            logger.warning("%s: %s has no effect: %s.", recipe.where(key), key, reason)
