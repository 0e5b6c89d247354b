"""An adapter answers as it was trained only on its own base, quantised as it was then."""

import logging
from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import islice
from pathlib import Path

from huggingface_hub import try_to_load_from_cache

from vltrain.checkpoint.adapters.reading import adapter_faults
from vltrain.checkpoint.adapters.writing import CONFIG_FILE
from vltrain.checkpoint.fingerprint import AS_STORED, Fingerprint, fingerprint
from vltrain.checkpoint.folder import SETTINGS_FILE, ModelFolder, read_json
from vltrain.checkpoint.hub import is_folder
from vltrain.checkpoint.quantisation import choose_scheme
from vltrain.checkpoint.quantisation.schemes import SCHEMES
from vltrain.errors import UserError
from vltrain.platform.paths import typed_path

logger = logging.getLogger(__name__)

_OTHER_BASE = "--allow-other-base serves it all the same."


class TrainedOn:
    """What an adapter's files say of its base."""

    def __init__(self, name: str, path: str) -> None:
        self.label, self._path = f"'{name}' ({path})", path
        with adapter_faults(path):
            config, settings = (read_json(Path(path, file)) for file in (CONFIG_FILE, SETTINGS_FILE))
            self.base, self._revision = str(config.get("base_model_name_or_path") or ""), config.get("revision")
            self.scheme: str | None = settings.get("quantize")
            self._stored: Fingerprint | None = settings.get("base")
            is_whole = self._stored is None or (isinstance(self._stored, dict) and AS_STORED in self._stored)
            if self.scheme not in (None, *SCHEMES) or not is_whole:
                raise UserError(f"its {SETTINGS_FILE} is damaged. Export it again.")

    def fingerprint(self, schemes: Collection[str]) -> Fingerprint | None:
        """PEFT's adapters and our older ones only name their base, which is then read if it is on this host."""
        if self._stored or not self.base:
            return self._stored
        with suppress(ValueError, TypeError, OSError):  # it is gone, barred to us, or no model
            if is_folder(local := self._place_in_training() or typed_path(self.base)):
                return fingerprint(ModelFolder(local), schemes)
            if isinstance(config := try_to_load_from_cache(self.base, "config.json", revision=self._revision), str):
                return fingerprint(ModelFolder(Path(config).parent), schemes)
        return None

    def _place_in_training(self) -> Path | None:
        """By the run's checkpoints. A relative path or a hub id may stand for another model here and now."""
        with suppress(UserError, OSError, LookupError, TypeError):
            for file in islice(Path(self._path).resolve().parent.glob("checkpoints/step-*/checkpoint.json"), 1):
                origin = read_json(file)["origin"]
                if origin["recipe"]["model"] == self.base and is_folder(place := Path(origin["model_path"])):
                    return place
        return None

    def merged(self) -> Fingerprint | None:
        """Of its run's export, which has the adapter in it already."""
        run = Path(self._path).resolve().parent
        with suppress(UserError, OSError):
            if (run / "run.json").is_file() and is_folder(run / "export"):
                return fingerprint(ModelFolder(run / "export"), ())
        return None


class ServedBase:
    """The weights that adapters are put on."""

    def __init__(self, folder: ModelFolder, asked: str | None, adapters: Sequence[TrainedOn] = ()) -> None:
        """Unless a quantisation is `asked` for, they get the one that all of the `adapters` were trained on."""
        self._folder, self.quantisation = folder, asked
        schemes = {adapter.scheme for adapter in adapters}
        self._follows_adapters = not asked and not folder.quantisation and any(schemes)
        if self._follows_adapters:
            first = next(adapter for adapter in adapters if adapter.scheme)
            if other := next((adapter for adapter in adapters if adapter.scheme != first.scheme), None):
                raise UserError(
                    f"the adapter {first.label} was trained on {_weights(first.scheme)}, and {other.label} on "
                    f"{_weights(other.scheme)}. Give each a server of its own, or put both on one base with "
                    f"--quantization {first.scheme}."
                )
            self.quantisation = first.scheme
            logger.info("Quantising %s to %s, as the adapter %s was trained.", folder.name, first.scheme, first.label)
        scheme = choose_scheme(self.quantisation, folder.quantisation)
        self._quantised_to = [scheme.name] if scheme else []
        self._stored_as = [each for each in SCHEMES if folder.quantisation and each == folder.quantisation.scheme]

    def replaced_by(self, folder: ModelFolder) -> "ServedBase":
        new = ServedBase(folder, self.quantisation)
        new._follows_adapters = self._follows_adapters
        return new

    @cached_property
    def fingerprint(self) -> Fingerprint:
        return fingerprint(self._folder, self._quantised_to)

    def remember(self) -> None:
        """For adapters that come later, when the folder may hold other weights than those in memory."""
        _ = self.fingerprint

    def check(self, adapter: TrainedOn) -> None:
        self._check_weights(adapter)
        held = next(iter(self._quantised_to + self._stored_as), None)
        # A user who asks for a quantised base gets it under plain adapters too.
        if adapter.scheme != held and (adapter.scheme or self._follows_adapters):
            raise UserError(
                f"the adapter {adapter.label} was trained on {_weights(adapter.scheme)}, and would answer differently "
                f"on {self._folder.name} as it is served, with {_weights(held)}. Serve its base "
                f"{f'with --quantization {adapter.scheme}' if adapter.scheme else 'unquantised'}, or its run's export. "
                f"{_OTHER_BASE}"
            )

    def is_other(self, adapter: TrainedOn) -> bool | None:
        """Whether the adapter was trained on other weights, if that can be told."""
        if own := adapter.fingerprint(self._stored_as):
            # Either one may be stored with the values that quantising the other gives.
            return not any(own.get(key) in self.fingerprint.values() for key in (AS_STORED, *self._stored_as))
        merged = adapter.merged()
        return (merged is not None and merged[AS_STORED] == self.fingerprint[AS_STORED]) or None

    def _check_weights(self, adapter: TrainedOn) -> None:
        named, served = adapter.base or "its base", self._folder.name
        if is_other := self.is_other(adapter):
            raise UserError(
                f"the adapter {adapter.label} was trained on another base model than {served}: the weights differ. "
                f"Serve it on {named} as that was in training, or serve its run's export without it. {_OTHER_BASE}"
            )
        if is_other is None:
            logger.warning(
                "The adapter %s has no fingerprint of its base, and %s is not on this host, so %s is taken to be it.",
                *(adapter.label, named, served),
            )


def _weights(scheme: str | None) -> str:
    return f"weights quantised to {scheme}" if scheme else "the weights as they are stored"
