"""License identifiers as the Hub accepts them in a card's metadata."""

import difflib
import re
from typing import Any

from hf_coreset.errors import CoresetError
from hf_coreset.formatting import format_list
from hf_coreset.hub.card_metadata import to_list

# From huggingface.co/docs/hub/repositories-licenses, without the model licenses. Any other is published as `other`.
HUB_LICENSE_IDS = re.findall(
    r"\S+",
    """
    afl-3.0 agpl-3.0 apache-2.0 artistic-2.0 bsd bsd-2-clause bsd-3-clause bsd-3-clause-clear bsl-1.0 c-uda cc cc0-1.0
    cc-by-2.0 cc-by-2.5 cc-by-3.0 cc-by-4.0 cc-by-nc-2.0 cc-by-nc-3.0 cc-by-nc-4.0 cc-by-nc-nd-3.0 cc-by-nc-nd-4.0
    cc-by-nc-sa-2.0 cc-by-nc-sa-3.0 cc-by-nc-sa-4.0 cc-by-nd-4.0 cc-by-sa-3.0 cc-by-sa-4.0 cdla-permissive-1.0
    cdla-permissive-2.0 cdla-sharing-1.0 ecl-2.0 epl-1.0 epl-2.0 etalab-2.0 eupl-1.1 eupl-1.2 gfdl gpl gpl-2.0 gpl-3.0
    isc lgpl lgpl-2.1 lgpl-3.0 lgpl-lr lppl-1.3c mit mpl-2.0 ms-pl ncsa odbl odc-by ofl-1.1 openrail openrail++ osl-3.0
    pddl postgresql unlicense wtfpl zlib other unknown
    """,
)


def parse_license_option(value: str | None) -> str | None:
    """Return the Hub's identifier for the `--license` option. Raise `CoresetError` if it has none."""
    if value is None:
        return None
    license_id = _normalize_license_id(value)
    if license_id not in HUB_LICENSE_IDS:
        similar_ids = difflib.get_close_matches(license_id, HUB_LICENSE_IDS) or ["cc-by-4.0", "cc0-1.0", "mit"]
        raise CoresetError(
            f"Expected --license to be a license identifier of the Hub, such as {format_list(similar_ids)}, found "
            f"{value!r}. For a license that the Hub does not list, pass `other`."
        )
    return license_id


def build_license_metadata(source_licenses: list[dict[str, Any]]) -> dict[str, Any]:
    """Merge `source_licenses`, the license keys of each source's card, into the license keys of one card."""
    ids = [
        _normalize_license_id(name)
        for source in source_licenses
        for name in to_list(source.get("license") or "unknown")
    ]
    hub_ids = list(dict.fromkeys(name if name in HUB_LICENSE_IDS else "other" for name in ids))
    custom_names = [
        _normalize_license_id(source["license_name"]) for source in source_licenses if source.get("license_name")
    ]
    custom_names += [name for name in ids if name not in HUB_LICENSE_IDS]
    links = [str(source.get("license_link")) for source in source_licenses]
    return {
        "license": hub_ids if len(hub_ids) > 1 else hub_ids[0],
        "license_name": "-and-".join(dict.fromkeys(filter(None, custom_names))) or None,
        # A relative link to the source's LICENSE file would be broken in the target repository.
        "license_link": next((link for link in links if re.fullmatch(r"https://\S+", link)), None),
    }


def format_license(source_license: dict[str, Any]) -> str:
    """Return the values of `source_license` verbatim, for the card's text. It is empty if they are unknown."""
    return ", ".join(str(item) for value in source_license.values() for item in to_list(value) if item != "unknown")


def _normalize_license_id(name: Any) -> str:
    """Return, for example, `cc-by-4.0` for `CC BY 4.0`."""
    lowercase = str(name).lower()
    return lowercase if lowercase in HUB_LICENSE_IDS else re.sub(r"[^a-z0-9.]+", "-", lowercase).strip("-")
