"""The data files of one config and split, among those of a folder, an archive or a hub dataset."""

import posixpath
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

from vltrain.data.formats import folders, splits
from vltrain.data.formats.archives import is_archive, members_of, unpacked
from vltrain.data.formats.files import DataFile
from vltrain.data.formats.folders import under
from vltrain.data.formats.hub import Repository, as_saved, listed_in, read_card
from vltrain.data.formats.sources.tables import FORMATS, WORKBOOKS, LocalTables, is_table, preferred_formats, tell_of
from vltrain.data.formats.splits import Wanted, of_split, without_suffixes
from vltrain.data.formats.streams import read_faults, start_of
from vltrain.data.formats.workbook import chosen_sheet, is_workbook
from vltrain.data.records.fields import named_columns
from vltrain.data.records.reading import Reading
from vltrain.errors import UserError

_PLAIN_TEXT = re.compile(r"\.txt(\.(gz|bz2|xz|zst))?$", re.IGNORECASE)
_LOOKED_AT = 100  # records


def once(folder: Path, names: Sequence[str]) -> list[str]:
    repeated = folders.repeats(folder, names)
    return [name for name in names if name not in repeated]


def of_path(
    path: Path, wanted: Wanted, reading: Reading, places: tuple[Path, ...] = (), is_alone: bool = True
) -> list[DataFile]:
    """Of several archives, each may be the folder of a class."""
    if path.is_dir():
        return _of_folder(path, str(path), wanted, reading, places)
    if is_archive(path.name) and not _is_compressed_table(path):
        wrapper = without_suffixes(path.name) if is_alone else None
        return _of_folder(unpacked(path), str(path), wanted, reading, (*places, path.parent), wrapper)
    has_sheets = _is_workbook(path)
    if wanted.config or (wanted.split and not has_sheets):
        raise UserError(f"'{path}' has no {'configs' if wanted.config else 'splits'} to choose from. Remove that key.")
    return [DataFile(path, reading, chosen_sheet(path, wanted, reading) if has_sheets else None, places)]


def _is_compressed_table(archive: Path) -> bool:
    """Such as labels.csv.zip, or pandas' labels.zip, whose one file is called `labels`."""
    members = members_of(archive) if archive.suffix.lower() == ".zip" else []
    return len(members) == 1 and (is_table(archive.name) or members == [archive.stem])


def _is_workbook(path: Path) -> bool:
    with suppress(UserError):  # a file that can't be read is reported when its records are
        return is_workbook(path)
    return False


def _of_folder(
    folder: Path, where: str, wanted: Wanted, reading: Reading, places: tuple[Path, ...], wrapper: str | None = None
) -> list[DataFile]:
    """An archive's content is often all in a `wrapper` folder of its own name."""
    barred: list[OSError] = []
    names = folders.visible_files(folder, barred)
    # Beside a table, a subfolder holds media, which are reported with their records.
    if barred and not any(is_table(name) and "/" not in name for name in names):
        with read_faults(folder):
            raise barred[0]
    if wrapper and names and all(name.startswith(f"{wrapper}/") for name in names):
        return _of_folder(folder / wrapper, where, wanted, reading, (*places, folder))
    return DatasetFolder(folder, names, where, reading, None, places).files(wanted)


@dataclass(frozen=True)
class DatasetFolder:
    """A folder, or a repository on the hub, whose files are not there until they are fetched."""

    folder: Path
    names: Sequence[str]
    where: str
    reading: Reading
    repository: Repository | None = None
    places: tuple[Path, ...] = ()

    def files(self, wanted: Wanted) -> list[DataFile]:
        card = read_card(self.folder, self.names, self.where, wanted.config)
        prefix = posixpath.normpath(card.data_dir) + "/" if card.data_dir.strip("./") else ""
        names, wanted = [prefix + name for name in under(prefix, self.names)], wanted._replace(config=None)
        saved = listed_in(self.folder / prefix / "dataset_dict.json", "splits") or ()
        shards = splits.hub_shards([name for name in under(prefix, names) if is_table(name)])
        stated = (
            card.splits
            or {split: [name for name in names if name.startswith(f"{prefix}{split}/")] for split in saved}
            or {split: [prefix + name for name in own] for split, own in shards.items()}
        )
        if stated:
            listed = {name for own in stated.values() for name in own}
            if not card.has_other_configs:
                tell_of((name for name in names if is_table(name) and name not in listed), self.where)
            names, wanted = of_split(stated, self.where, wanted)
        files = self._files_among(as_saved(self.folder, names), prefix, wanted, bool(stated))
        if stated and not files:
            raise UserError(f"{self.where} lists that split, but has no file of it in a format that is read. {FORMATS}")
        reading = replace(self.reading, encoding=self.reading.encoding or card.encoding)
        return [replace(file, reading=reading, classes=file.classes or card.classes) for file in files]

    @property
    def _local(self) -> LocalTables:
        return LocalTables(self.folder, self.where, self.reading)

    def _fetch(self, names: Sequence[str]) -> None:
        if self.repository:
            self.repository.fetch(names)

    def _files_among(self, names: list[str], prefix: str, wanted: Wanted, is_split: bool) -> list[DataFile]:
        tables = self._tables(names)
        if tables and not self.repository:
            self._refuse_zipped_tables(names, tables)
        chosen = tables or self._archives(names)
        if not chosen and (texts := self._plain_texts(names)):
            self._fetch(texts := texts if is_split else self._split_by_names(texts, prefix, wanted)[0])
            return [DataFile(self.folder / name, self.reading, is_plain_text=True) for name in texts]
        if not chosen:
            self._fetch(names)
            return self._image_folders(names, prefix, wanted, is_split)
        if not is_split:
            chosen, wanted = self._split_by_names(chosen, prefix, wanted)
        self._fetch(chosen := self._in_one_format(chosen))
        return self._opened(chosen, chosen if tables else self._with_tables(chosen), wanted)

    def _opened(self, chosen: list[str], with_tables: list[str], wanted: Wanted) -> list[DataFile]:
        """Where some files hold tables, the archives among the others hold their media."""
        chosen = with_tables or chosen
        media = [name for name in self.names if not is_table(name) and (is_archive(name) or folders.is_media(name))]
        archives = (
            [self.folder / name for name in media if is_archive(name) and name not in chosen] if with_tables else []
        )
        files = []
        for name in once(self.folder, chosen):
            top = [self.folder] if media and "/" in name else []
            places = (*self.places, *top, *archives)
            files += of_path(self.folder / name, wanted, self.reading, places, is_alone=len(chosen) == 1)
        if self.repository and files and with_tables and media and not _has_its_media(files[0]):
            self._fetch(media)
        return files

    def _tables(self, names: Sequence[str]) -> list[str]:
        """A JSON file for each image is a table only if it names the image."""
        tables = list(filter(is_table, names))
        if tables and set(tables) <= set(folders.sidecars(names)):
            self._fetch(tables[:1])
            own = re.escape(posixpath.basename(tables[0])[:-4].encode(errors="surrogateescape"))
            return tables if re.search(own + rb'\w+"', start_of(self.folder / tables[0], 1 << 20)) else []
        return tables

    def _refuse_zipped_tables(self, names: Sequence[str], tables: Sequence[str]) -> None:
        """Beside loose tables, an archive is for media. A tar archive would have to be read through to list it."""
        loose = set(map(posixpath.basename, tables))
        for name in (name for name in names if name.lower().endswith(".zip") and not is_table(name)):
            members: list[str] = []
            with suppress(UserError):  # it is reported if media are looked for in it
                members = members_of(self.folder / name)
            others = [each for each in members if is_table(each) and posixpath.basename(each) not in loose]
            if others and not any(map(folders.is_media, members)):
                raise UserError(f"{self.where} holds tables, and others in {name}. Unpack it, or name one of the two.")

    def _with_tables(self, archives: Sequence[str]) -> list[str]:
        paths = {name: self.folder / name for name in archives}
        return [
            name for name, path in paths.items() if any(map(is_table, members_of(path))) or _is_compressed_table(path)
        ]

    def _archives(self, names: Sequence[str]) -> list[str]:
        """Those that hold the records, where there is no table."""
        archives = list(filter(is_archive, names))
        if self.repository:
            return archives
        if (with_tables := self._with_tables(archives)) or not any(map(folders.is_media, names)):
            return with_tables or archives
        loose = set(map(posixpath.basename, names))
        for name in archives:
            if not loose.issuperset(map(posixpath.basename, filter(folders.is_media, members_of(self.folder / name)))):
                raise UserError(f"{self.where} holds images, and others in {name}. Unpack it, or name one of the two.")
        return []

    def _split_by_names(self, names: list[str], prefix: str, wanted: Wanted) -> tuple[list[str], Wanted]:
        own = under(prefix, names if self.repository else self._local.of_one_dataset(names, prefix))
        found = splits.splits_of_files(own, self.where, wanted.split)
        found = {split: [prefix + name for name in listed] for split, listed in found.items()}
        others = found.pop("", [])
        if not found:
            self._refuse_shared_metadata(others, prefix)
            if any(is_archive(name) or name.lower().endswith(WORKBOOKS) for name in others):
                return others, wanted  # the splits may be inside
            if not self.repository and not wanted.split:
                return others, wanted
            found, others = {"train": others}, []
        if others and not wanted.split and not self.repository:
            raise UserError(f"{self.where} holds splits, and {others[0]} belongs to none. Name the files to read.")
        tell_of(others, self.where)
        return of_split(found, self.where, wanted, are_stated=False)

    def _refuse_shared_metadata(self, tables: Sequence[str], prefix: str) -> None:
        if any(without_suffixes(name) == f"{prefix}metadata" for name in tables):
            tops = splits.splits_of_images(under(prefix, filter(folders.is_media, self.names)), None)
            if len(tops) > 1:
                raise UserError(
                    f"{self.where} has one {tables[0]} for the splits {', '.join(tops)}. Put one in each split's "
                    "folder, or name the file to read all its rows."
                )

    def _in_one_format(self, names: Sequence[str]) -> list[str]:
        """A hub dataset's author has meant the one that `datasets` reads."""
        preferred = preferred_formats(names)
        copies = [name for name in names if preferred[name] != name]
        for name in () if self.repository else copies:
            self._local.refuse_other_records(preferred[name], name)
        tell_of(copies, self.where, "which are there in another format too")
        return [name for name in names if preferred[name] == name]

    def _plain_texts(self, names: Sequence[str]) -> list[str]:
        """On the hub, each of their lines is a record. A local file's could as well be a table, or one document."""
        texts = [name for name in names if _PLAIN_TEXT.search(name) and not folders.is_inert(name)]
        has_classes = any("/" in name and folders.is_media(name) for name in names)
        return texts if self.repository and not has_classes and not folders.sidecars(names) else []

    def _image_folders(self, names: Sequence[str], prefix: str, wanted: Wanted, is_split: bool) -> list[DataFile]:
        if not (media := folders.media_among(self.folder, names)):
            return []
        if self.repository and any("/" in name for name in media):
            media = [name for name in media if "/" in name]  # the others illustrate its card
        columns = {theirs for _, theirs in named_columns(self.reading)}
        folders.refuse_unread_labels(self.folder, [name for name in names if not is_archive(name)], media, columns)
        prefix, has_splits = folders.classes_at(media, prefix, self.where, None if is_split else wanted)
        if not is_split and not has_splits and (wanted.split or self.repository):
            splits.chosen_split(["train"], self.where, wanted)
        if extra := {name for name in under(prefix, self.names) if folders.is_media(name)} - set(under(prefix, names)):
            raise UserError(
                f"{self.where} takes only some images of a folder, and not {min(extra)}. List them in a CSV."
            )
        return [DataFile(self.folder / prefix, self.reading)]


def _has_its_media(file: DataFile) -> bool:
    """As Parquet mostly has. The repository's images and archives are then not needed."""
    if file.format not in ("Parquet", "Arrow"):
        return False
    texts = (record.text for record in islice(replace(file, places=()).records(), _LOOKED_AT))
    return any('"data:;base64,' in text for text in texts)
