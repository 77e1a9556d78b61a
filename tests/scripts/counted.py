"""Usage: counted.py ARGUMENTS... Runs `hf-coreset` on shards of 10 rows, and counts this process's images."""

import json
import os
import runpy
from pathlib import Path
from unittest.mock import patch

from hf_coreset.data import splits
from hf_coreset.images import decoding
from hf_coreset.images.backbone import Backbone

if __name__ == "__main__":
    splits.ROWS_PER_SLICE = 10
    with (
        patch.object(decoding, "_decode_image", wraps=decoding._decode_image) as decode,
        patch.object(Backbone, "__call__", autospec=True, side_effect=Backbone.__call__) as embed,
    ):
        try:
            runpy.run_module("hf_coreset", run_name="__main__")
        finally:
            embedded_count = sum(len(call.args[1]) for call in embed.call_args_list)
            counts = {"decoded": len(decode.call_args_list), "embedded": embedded_count}
            Path(f"counts-{os.environ['RANK']}.json").write_text(json.dumps(counts))
