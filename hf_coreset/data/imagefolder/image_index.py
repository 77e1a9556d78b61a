"""Resolve the paths, file names and ids in a metadata file to the images of the dataset."""

import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple
from urllib.parse import unquote

from hf_coreset.data.file_tree import get_directory, get_file_name, get_stem, get_suffix, is_image
from hf_coreset.data.imagefolder.cell_values import strip_zero_padding, to_nfc, to_path
from hf_coreset.data.imagefolder.grouping import group_by
from hf_coreset.data.imagefolder.split_directories import PathParts
from hf_coreset.data.split_names import Role, infer_role

UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8,}[-_]")  # Annotation tools prepend a random id to each file name.


class ImageReference(NamedTuple):
    """What one line of a metadata file says about the location of its image."""

    path: str  # A path, URL, file name or stem.
    directory_hints: tuple[str, ...]  # The line's cells that are directory names, such as its class or its split.


Matches = dict[ImageReference, list[str]]


class ImageIndex:
    """Looks up images by path, file name or stem, in time independent of the number of images with the same name."""

    def __init__(self, images: Sequence[str]) -> None:
        self._image_by_path = {to_nfc(image): image for image in images}
        self._images_by_key: dict[str, list[str]] = defaultdict(list)
        for path, image in self._image_by_path.items():
            name = get_file_name(path).lower()
            stem = name.rpartition(".")[0]
            for key in {name, stem, strip_zero_padding(stem), UPLOAD_PREFIX.sub("", name)}:
                self._images_by_key[key].append(image)
        self.directory_sizes = Counter(map(get_directory, images))
        self._parts_by_directory = {path: tuple(to_nfc(path).lower().split("/")) for path in self.directory_sizes}
        self._directory_names = {part for parts in self._parts_by_directory.values() for part in parts if part}
        self._get_tail_groups = cache(self._group_by_tail)
        self._get_hint_groups = cache(self._group_by_hint)

    def has_candidates(self, path: str) -> bool:
        return self._find_key(path) is not None

    def is_directory_name(self, cell: Any) -> bool:
        """Return whether `cell` names a directory, or any split: `val` may stand for `validation/`."""
        name = to_path(cell).lower()
        return name in self._directory_names or infer_role(name) is not None

    def resolve_references(self, references: list[ImageReference], table: str, role: Role | None) -> list[list[str]]:
        """Return the best matching images for each of `references`, which are from the file at the path `table`.

        While a reference matches multiple images, the matches are restricted to one set of directories after another.
        `role` is that of the split that `table` is named after.
        """
        table_directory = to_nfc(get_directory(table))
        table_stem = to_nfc(get_stem(table)).lower()
        matches = {reference: self._find_images(reference, table_directory) for reference in dict.fromkeys(references)}
        scopes: list[Callable[[], set[str]]] = [
            lambda: self._find_subdirectories(table_directory),
            lambda: {directory for directory, parts in self._parts_by_directory.items() if table_stem in parts},
            lambda: self._find_role_directories(role),
            lambda: self._find_fully_listed_directory(matches),
        ]
        for find_directories in scopes:
            if any(len(images) > 1 for images in matches.values()):
                matches = _restrict_matches(matches, find_directories())
        return [matches[reference] for reference in references]

    def _find_images(self, reference: ImageReference, table_directory: str) -> list[str]:
        path = reference.path
        key = self._find_key(path)
        if key is None:
            return []
        candidates = self._images_by_key[key]
        if "/" not in path and len(candidates) == 1:
            return candidates
        if exact_match := self._find_exact_match(path, table_directory):
            return [exact_match]
        images = self._match_tail(key, path)
        for hint in map(str.lower, reference.directory_hints) if len(images) > 1 else ():
            groups = self._get_hint_groups(key)
            hinted = groups.get(hint) or groups.get(infer_role(hint) or "", [])
            images = (hinted if images is candidates else [image for image in hinted if image in images]) or images
        if len(images) != 2:
            return images
        # The key does not distinguish a.jpg from A.jpg, or 7.jpg from 07.jpg.
        return [image for image in images if get_file_name(path) in (get_file_name(image), get_stem(image))] or images

    def _find_exact_match(self, path: str, table_directory: str) -> str | None:
        """Resolve `path` relative to `table_directory`, to the dataset root, or to the parent of the root."""
        relative_path = posixpath.normpath(f"{table_directory}/{path}").lstrip("/")
        root, _, remainder = path.partition("/")
        paths = (relative_path, path) if root.lower() in self._directory_names else (relative_path, path, remainder)
        return next(filter(None, map(self._image_by_path.get, paths)), None)

    def _find_key(self, path: str) -> str | None:
        """Return the first variant of the file name in `path` that is a key of the index."""
        name = get_file_name(path).lower()
        if name in self._images_by_key:
            return name
        name = get_file_name(unquote(path.partition("?")[0] if "://" in path else path)).lower()
        has_suffix = is_image(name) or get_suffix(name) == ".dcm"  # The image may have been converted since.
        variants = (name, UPLOAD_PREFIX.sub("", name), get_stem(name) if has_suffix else strip_zero_padding(name))
        return next((variant for variant in variants if variant in self._images_by_key), None)

    def _match_tail(self, key: str, path: str) -> list[str]:
        """Return the images under `key` whose directory has the longest tail in common with that of `path`.

        A listed directory that is not in the dataset belongs to another machine's path, and is ignored. One that is in
        the dataset must be in the image's path, unless that path is too short to include it.
        """
        images = self._images_by_key[key]
        listed_parts = tuple(part for part in path.lower().split("/")[:-1] if part not in ("", ".", ".."))
        for length, name in enumerate(reversed(listed_parts), 1):
            if tail_matches := self._get_tail_groups(key, length).get(listed_parts[-length:]):
                images = tail_matches
            elif name in self._directory_names:
                pairs = ((image, self._parts_by_directory[get_directory(image)]) for image in images)
                return [image for image, parts in pairs if name in parts or len(parts) < length or parts == ("",)]
            else:
                break
        return images

    def _group_by_tail(self, key: str, length: int) -> dict[PathParts, list[str]]:
        return group_by(self._images_by_key[key], lambda path: self._parts_by_directory[get_directory(path)][-length:])

    def _group_by_hint(self, key: str) -> dict[str, list[str]]:
        groups = defaultdict(list)
        for image in self._images_by_key[key]:
            parts = self._parts_by_directory[get_directory(image)]
            for hint in filter(None, {*parts, *map(infer_role, parts)}):
                groups[hint].append(image)
        return groups

    def _find_subdirectories(self, parent: str) -> set[str]:
        return {path for path in self.directory_sizes if parent and f"{to_nfc(path)}/".startswith(f"{parent}/")}

    def _find_role_directories(self, role: Role | None) -> set[str]:
        """Return the directories of the splits with `role`. Validation falls back to the training directories."""
        paths = {path for path, parts in self._parts_by_directory.items() if role and role in map(infer_role, parts)}
        return self._find_role_directories("train") if role == "validation" and not paths else paths

    def _find_fully_listed_directory(self, matches: Matches) -> set[str]:
        """Return the directory that has an image for every matched path and no other image, if it is unique."""
        images_by_path = {reference.path: images for reference, images in matches.items() if images}
        counts = Counter(get_directory(image) for images in images_by_path.values() for image in images)
        paths = {path for path, count in counts.items() if count == len(images_by_path) == self.directory_sizes[path]}
        return paths if len(paths) == 1 else set()


def _restrict_matches(matches: Matches, directories: set[str]) -> Matches:
    """Restrict `matches` to `directories` if more than half of the matched references have an image there.

    A bare file name that has no image there then counts as missing. A path keeps its matches.
    """
    if not directories:
        return matches
    restricted = {key: [image for image in matches[key] if get_directory(image) in directories] for key in matches}
    if 2 * sum(map(bool, restricted.values())) <= sum(map(bool, matches.values())):
        return matches
    return {key: images or (matches[key] if "/" in key.path else []) for key, images in restricted.items()}
