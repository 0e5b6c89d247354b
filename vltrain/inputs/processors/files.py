"""A model's standard processor files, which an export carries with the run's settings written in."""

import copy
from typing import Any

from vltrain.checkpoint.folder import ModelFolder
from vltrain.errors import UserError

_GENERAL, _IMAGE, _VIDEO = "processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json"


class ProcessorFiles:
    """Image and video settings each have a file of their own, or a section of processor_config.json, or both."""

    def __init__(self, folder: ModelFolder, video_type: str = "") -> None:
        self._video_type = video_type
        self.contents = {name: content for name in (_GENERAL, _IMAGE, _VIDEO) if (content := folder.read_json(name))}
        self.general = self.contents.get(_GENERAL, {})
        self.images = list(filter(None, [self.general.get("image_processor"), self.contents.get(_IMAGE)]))
        self.videos = list(filter(None, [self.general.get("video_processor"), self.contents.get(_VIDEO)]))
        if not self.images:
            raise UserError(f"{folder.name} has no {_IMAGE}. Copy the model's processor files into it.")

    @property
    def image(self) -> dict[str, Any]:
        """The settings that transformers would read."""
        return copy.deepcopy(self.images[0])

    @property
    def video(self) -> dict[str, Any]:
        return copy.deepcopy((self.videos or self.images)[0])

    def update_image(self, **settings: Any) -> None:
        for section in self.images:
            section.update(settings)

    def update_video(self, **settings: Any) -> None:
        """Video that shared the images' settings gets a file of its own."""
        if not self.videos:
            shared = {key: value for key, value in self.image.items() if key != "image_processor_type"}
            self.contents[_VIDEO] = {**shared, "video_processor_type": self._video_type}
            self.videos = [self.contents[_VIDEO]]
        for section in self.videos:
            section.update(settings)
