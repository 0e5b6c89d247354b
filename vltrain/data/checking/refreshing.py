"""Bringing an index up to date with its media, without reading the data files."""

import hashlib
from collections.abc import Callable, Sequence
from contextlib import closing
from itertools import accumulate, islice, pairwise
from pathlib import Path

import msgpack
import numpy as np

from vltrain.data.checking.finding import Finding, are_unchanged, packed
from vltrain.data.checking.scan import Scan
from vltrain.data.formats.files import DataFile
from vltrain.data.index import FILES, KEY_BYTES, ROW, Facts
from vltrain.data.records.record import Record

_MOST_CHANGES = 1000  # each later start looks at them again, so beyond this a new index is the better


def refresh(folder: Path, files: Sequence[DataFile], open_scan: Callable[[], Scan]) -> bool:
    """False if the index has to be written again: it is damaged, or a record has become good or bad."""
    facts = Facts.model_validate_json((folder / "facts.json").read_bytes())
    if facts.sizes != [(folder / name).stat().st_size for name in FILES]:
        return False
    with (folder / "media").open("rb") as media:
        watched = msgpack.Unpacker(media, unicode_errors="surrogatepass")
        changed = list(islice((each[:2] for each in watched if not are_unchanged(each[2])), _MOST_CHANGES))
    if not changed or None in (places := dict(changed)) or len(changed) == _MOST_CHANGES:
        return not changed
    rows = np.fromfile(folder / "index", ROW)
    with (folder / "records").open("rb") as copy, closing(open_scan()) as scan:
        records = []
        for row, place in zip(rows[list(places)], places.values(), strict=True):
            copy.seek(row["offset"])
            text, file = copy.read(row["size"] - 1).decode(errors="surrogatepass"), files[row["file"]]
            record = Record(file.path, row["line"], text, row["entry"], None, file.reading)
            records.append((place, int(row["file"]), record))
        findings = dict(zip(places, scan.findings(records), strict=True))
    return _amend(folder, facts, rows, findings, places)


def _amend(folder: Path, facts: Facts, rows: np.ndarray, findings: dict[int, Finding], places: dict[int, int]) -> bool:
    stamps, before = bytearray((folder / "stamps").read_bytes()), rows[list(findings)]
    keys, are_alike = bytearray((folder / "keys").read_bytes()), True
    for index, found in findings.items():
        row, own = rows[index], b"".join(stamp for _, stamp in found.stamps)
        paths = packed([path for path, _ in found.stamps])
        if found.fault or found.handling != row["handling"] or len(paths) != row["paths"]:
            return False
        if len(found.keys) != row["key_count"] * KEY_BYTES:
            return False
        keys[row["keys"] : row["keys"] + len(found.keys)] = found.keys
        place = slice(row["stamps"], row["stamps"] + len(own))
        are_alike &= stamps[place] == own
        stamps[place] = own
        row["tokens"], row["targets"], *_ = found.size
        row["patches"], row["media_tokens"] = found.patches, found.media_tokens
        row["question"] = int.from_bytes(found.question, "little", signed=True)
    if are_alike and np.array_equal(before, rows[list(findings)]):
        return True  # such as after a chmod, or for every rank but the first

    # The facts go last, and until then the sizes don't match them. Runs that have the old files open keep those.
    with (folder / "media").open("ab") as media:
        media.writelines(packed((index, places[index], found.states)) for index, found in findings.items())
    starts = np.append(rows["stamps"], len(stamps))[list(accumulate(facts.counts, initial=0))]
    facts.media_fingerprints = [hashlib.sha256(stamps[start:end]).hexdigest() for start, end in pairwise(starts)]
    facts.sizes = [(folder / name).stat().st_size for name in FILES]
    contents = {"index": rows.tobytes(), "stamps": bytes(stamps), "keys": bytes(keys)}
    contents["facts.json"] = facts.model_dump_json().encode()
    for name, content in contents.items():
        (folder / "partial").write_bytes(content)
        (folder / "partial").replace(folder / name)
    return True
