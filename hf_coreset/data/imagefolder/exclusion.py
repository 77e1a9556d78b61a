"""Stage 1: exclude the files that are not rows: non-images, duplicate directories and segmentation masks."""

import re
from collections import defaultdict
from itertools import combinations

from hf_coreset.data.file_tree import FileTree, get_directory, get_file_name, get_stem, is_image
from hf_coreset.data.imagefolder.grouping import group_by
from hf_coreset.data.split_names import list_non_role_words
from hf_coreset.formatting import format_count, format_list

MASK_WORD = "masks?|trimaps?|annotations?|segmentation(s|class|object)?|seg|superpixels|gt|ground_?truth|labels"
MASK_DIRECTORY = re.compile(rf"(\w+[_-])?({MASK_WORD})([_-](train|val|valid|test))?", re.IGNORECASE)
MASK_STEM_SUFFIX = re.compile(rf"[_.-]({MASK_WORD})([_-]?\d+)?(?=\.\w+$)", re.IGNORECASE)
MAX_COMPARED_FILES = 3


def exclude_files(tree: FileTree) -> tuple[list[str], list[str]]:
    """Return the images in `tree` that are rows, with a note for each excluded directory and one for the masks."""
    images = list(filter(is_image, tree.file_sizes))
    notes = []
    while prefix := _find_duplicate_directory(tree, images):
        notes.append(f"Excluded as a duplicate of another directory: {prefix}")
        images = [image for image in images if not image.startswith(prefix)]
    if masks := _find_masks(images):
        notes.append(f"Excluded as masks of other images: {format_count(len(masks), 'file')} ({format_list(masks, 2)})")
    excluded_images = set(masks)
    return [image for image in images if image not in excluded_images], notes


def _find_masks(images: list[str]) -> list[str]:
    """Return the images that are named as masks, by their directory or their stem, and have a photo of that name.

    They are followed by the other images in their mask directories, whose photos are missing.
    """
    directories = set(map(get_directory, images))
    mask_directories = {path for path in directories if any(map(MASK_DIRECTORY.fullmatch, path.split("/")))}
    mask_like = {path for path in images if get_directory(path) in mask_directories or MASK_STEM_SUFFIX.search(path)}
    if not mask_like:
        return []
    photos_by_stem = group_by((image for image in images if image not in mask_like), get_stem)

    def has_photo(mask: str) -> bool:
        photos = photos_by_stem.get(get_stem(MASK_STEM_SUFFIX.sub("", mask)), [])[:MAX_COMPARED_FILES]
        return bool(photos) and not any(_is_sibling_class(get_directory(mask), get_directory(path)) for path in photos)

    masks = set(filter(has_photo, mask_like))
    if 2 * len(masks) < len(mask_like):
        return []
    mask_directories &= set(map(get_directory, masks))
    return sorted(masks) + sorted(image for image in mask_like - masks if get_directory(image) in mask_directories)


def _is_sibling_class(mask_directory: str, photo_directory: str) -> bool:
    """Return whether both are classes, as `mask/` and `no_mask/` are, but `mask/` and `images/` are not."""
    is_sibling = mask_directory != photo_directory and get_directory(mask_directory) == get_directory(photo_directory)
    return is_sibling and bool(list_non_role_words(get_file_name(photo_directory)))


def _find_duplicate_directory(tree: FileTree, images: list[str]) -> str | None:
    """Return the path prefix, with its trailing slash, of a directory that duplicates another one.

    Archives are often extracted twice: into themselves, or under names that differ only in case.
    """
    images_by_prefix: dict[str, list[str]] = defaultdict(list)
    for directory, directory_images in group_by(images, get_directory).items():
        parts = directory.split("/") if directory else []
        for depth in range(len(parts) + 1):
            images_by_prefix["".join(f"{part}/" for part in parts[:depth])] += directory_images

    def is_duplicate(prefix: str, original_prefix: str) -> bool:
        """Compare the names and sizes of all images under `prefix`, and the bytes of the first few."""

        def to_original(image: str) -> str:
            return original_prefix + image.removeprefix(prefix)

        if any(tree.file_sizes.get(to_original(image)) != tree.file_sizes[image] for image in images_by_prefix[prefix]):
            return False
        sample = images_by_prefix[prefix][:MAX_COMPARED_FILES]
        try:
            return all(tree.read_bytes(to_original(image)) == tree.read_bytes(image) for image in sample)
        except OSError:
            return False

    for prefix, descendants in images_by_prefix.items():
        parent = prefix[: prefix.rstrip("/").rfind("/") + 1]
        if prefix and 2 * len(descendants) <= len(images_by_prefix[parent]) and is_duplicate(prefix, parent):
            return prefix
    pairs = (pair for variants in group_by(images_by_prefix, str.lower).values() for pair in combinations(variants, 2))
    return next((prefix for original_prefix, prefix in pairs if is_duplicate(prefix, original_prefix)), None)
