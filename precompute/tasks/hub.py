"""Find a Hugging Face data set's files. Only its card and its tables are read, so no code runs."""

import re
from collections.abc import Collection
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import Any

from reasonscope.errors import UserError
from reasonscope.precompute.tasks.records import check_size
from reasonscope.study.previews import TABLE_SUFFIXES
from reasonscope.study.tasks import SPLIT_NAMES, TableKeys

CARD = "README.md"
_METADATA = {"config.json", "dataset_dict.json", "dataset_info.json", "dataset_infos.json"}


def fetch(table: TableKeys) -> tuple[str, dict[str, list[Path]]]:
    """Return the data set's title, which holds its commit, and its files by split.

    They are read from the table's `folder` if it has one, and otherwise downloaded to the hub's
    cache.
    """
    from huggingface_hub import HfApi
    from huggingface_hub.errors import EntryNotFoundError, HFValidationError, HTTPError

    name, folder = str(table.dataset), table.folder
    title = f"{name} ({table.config})" if table.config else name
    if folder:
        if not folder.is_dir():
            raise UserError(f"There is no folder {folder}; paths are relative to the study file")
        names = [path.relative_to(folder).as_posix() for path in folder.rglob("*")]
        chosen = _choose(table, names, folder / CARD if CARD in names else None)
        return title, {split: [folder / each for each in own] for split, own in chosen.items()}

    try:
        hub = HfApi()
        info = hub.dataset_info(name, revision=table.revision, files_metadata=True, timeout=30)
        sizes = {file.rfilename: file.size or 0 for file in info.siblings or ()}

        def download(file: str) -> Path:
            return Path(hub.hf_hub_download(name, file, repo_type="dataset", revision=info.sha))

        check_size(title, size=sizes.get(CARD, 0))
        chosen = _choose(table, sizes, download(CARD) if CARD in sizes else None)
        check_size(title, size=sum(sizes[each] for own in chosen.values() for each in own))
        files = {split: list(map(download, own)) for split, own in chosen.items()}
    except (OSError, EntryNotFoundError, HFValidationError, HTTPError) as error:
        raise UserError(
            f"Could not download the data set {name} ({type(error).__name__}); check its name and "
            "revision, log in if it is gated, or set folder to a copy of it"
        ) from None
    return f"{title} at {info.sha}", files


def _choose(table: TableKeys, names: Collection[str], card: Path | None) -> dict[str, list[str]]:
    """The names of the files that are to be read, by our name for their split."""
    tables = sorted(
        name
        for name in names
        if (path := PurePosixPath(name)).suffix.lower() in TABLE_SUFFIXES
        and path.name not in _METADATA
        and not any(part.startswith(".") for part in path.parts)
    )
    if not tables:
        raise UserError(
            f"{table.dataset} has no table ({', '.join(TABLE_SUFFIXES)}), and loading scripts "
            'are never run; try revision = "refs/convert/parquet"'
        )
    try:
        found = _by_split(tables, _config(table, tables, card))
    except (AttributeError, KeyError, TypeError):
        raise UserError(f"The configs in {table.dataset}'s {CARD} are malformed") from None
    wanted = table.splits or {split: split for split in found if split in SPLIT_NAMES}
    ours = {SPLIT_NAMES[split]: theirs for split, theirs in wanted.items()}
    if not ours or len(ours) < len(wanted) or not all(map(found.get, ours.values())):
        has = ", ".join(split for split in found if found[split]) or "none"
        raise UserError(
            f"Say which splits of {table.dataset} to use (it has {has}), "
            'as in splits = { test = "validation" }'
        )
    return {split: found[theirs] for split, theirs in ours.items()}


def _config(table: TableKeys, tables: list[str], card: Path | None) -> dict[str, Any]:
    """The card's entry for the table's config. If the card lists none, each folder is one."""
    from huggingface_hub import metadata_load
    from yaml import YAMLError

    try:
        configs = ((metadata_load(card) or {}) if card else {}).get("configs")
    except (ValueError, YAMLError):
        raise UserError(f"The header of {table.dataset}'s {CARD} is not valid YAML") from None
    if not configs:
        folders = {name.partition("/")[0] if "/" in name else "data" for name in tables}
        if folders <= {"data", *SPLIT_NAMES}:
            configs = [{"config_name": "default"}]
        else:
            configs = [{"config_name": each, "data_dir": each} for each in sorted(folders)]
    for config in configs:
        default = len(configs) == 1 or config.get("default") or config["config_name"] == "default"
        if config["config_name"] == table.config if table.config else default:
            return dict(config)
    known = ", ".join(str(config["config_name"]) for config in configs[:60])
    raise UserError(f"Set config to one of those that {table.dataset} has: {known}")


def _by_split(tables: list[str], config: dict[str, Any]) -> dict[str, list[str]]:
    """A config's files, by the data set's own names for its splits."""
    root, listed = PurePosixPath(config.get("data_dir") or ""), config.get("data_files")

    def matching(patterns: str | list[str]) -> list[str]:
        globs = [patterns] if isinstance(patterns, str) else patterns
        return [name for name in tables if any(_fits(name, root / each) for each in globs)]

    if isinstance(listed, list) and all(isinstance(entry, dict) for entry in listed):
        return {entry["split"]: matching(entry["path"]) for entry in listed}
    if listed:
        return {"train": matching(listed)}
    # Without a list, a file's name or folder says its split, and the hub calls a lone split train.
    by_format: dict[str, list[str]] = {}
    for name in matching("**"):
        by_format.setdefault(PurePosixPath(name).suffix, []).append(name)
    own = max(by_format.values(), key=len, default=[])  # another format may repeat the same rows
    found: dict[str, list[str]] = {}
    for name in own:
        words = re.findall("[a-z]+", str(PurePosixPath(name).relative_to(root)).lower())
        if split := next((word for word in words if word in SPLIT_NAMES), None):
            found.setdefault(split, []).append(name)
    return found or {"train": own}


def _fits(name: str, pattern: PurePosixPath) -> bool:
    """Whether a file fits a glob, in which only ** reaches into folders."""
    deep = "**" in str(pattern) or name.count("/") == str(pattern).count("/")
    return deep and fnmatchcase(name, str(pattern).replace("**/", "*"))
