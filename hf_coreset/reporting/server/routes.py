"""The read-only routes, which implement the page's data source. No request names a path: images are served by row."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from aiohttp import web
from aiohttp.typedefs import Handler

from hf_coreset.errors import CoresetError
from hf_coreset.reporting.page_data import encode_column
from hf_coreset.reporting.server.session import ReviewSession
from hf_coreset.reporting.thumbnails import encode_thumbnails

MAX_ROWS_PER_REQUEST = 200
IMAGE_SIDES = {"small": 320, "large": 1024}  # In pixels.


@dataclass(frozen=True)
class Routes:
    session: ReviewSession

    def list_routes(self) -> list[web.RouteDef]:
        getters = {
            "/": self.get_page,
            "/api/overview": self.get_overview,
            "/api/statistics": self.get_statistics,
            "/api/column": self.get_column,
            "/api/records": self.get_records,
            "/api/similar": self.get_similar_rows,
            "/api/images": self.get_images,
        }
        return [web.get(path, _run_in_thread(getter)) for path, getter in getters.items()]

    def get_page(self, request: web.Request) -> web.Response:
        return web.Response(text=self.session.snapshot.renderer.render_page(), content_type="text/html")

    def get_overview(self, request: web.Request) -> web.Response:
        snapshot = self.session.snapshot
        summary = snapshot.renderer.render_summary()
        return web.json_response(snapshot.data.overview | {"revision": snapshot.revision, "summary": summary})

    def get_statistics(self, request: web.Request) -> web.Response:
        return web.json_response(self.session.snapshot.statistics)

    def get_column(self, request: web.Request) -> web.Response:
        name = request.query.get("name", "")
        read_column = self.session.snapshot.data.column_readers.get(name)
        if read_column is None:
            raise web.HTTPNotFound(text=f"There is no column {name!r}.")
        return web.Response(body=encode_column(name, read_column()), content_type="application/octet-stream")

    def get_records(self, request: web.Request) -> web.Response:
        data = self.session.snapshot.data
        return web.json_response(
            [data.build_record(row) for row in _parse_indices(request, "rows", len(data.run.table))]
        )

    def get_similar_rows(self, request: web.Request) -> web.Response:
        data = self.session.snapshot.data
        rows = np.array(_parse_indices(request, "rows", len(data.run.table)))
        if data.mask is None:
            return web.json_response({})
        finder = self.session.similar_row_finder
        return web.json_response(finder.find_similar_rows(rows, data.mask, data.run.table.targets.strata))

    def get_images(self, request: web.Request) -> web.Response:
        """Return a page of images at once, because a Parquet or tar shard is read in much larger units than a row."""
        data = self.session.snapshot.data
        split = data.split_names[_parse_indices(request, "split", len(data.split_names))[0]]
        index = data.run.dataset.load_index(split)
        rows = _parse_indices(request, "rows", len(index))
        side = IMAGE_SIDES.get(request.query.get("size", ""))
        if side is None:
            raise web.HTTPBadRequest(text=f"Expected size to be one of {list(IMAGE_SIDES)}.")
        return web.json_response(encode_thumbnails(data.run, split, rows, side))


def _run_in_thread(getter: Callable[[web.Request], web.Response]) -> Handler:
    """Return a handler that leaves the event loop free to receive marks."""

    async def handle_request(request: web.Request) -> web.Response:
        try:
            return await asyncio.to_thread(getter, request)
        except (CoresetError, OSError) as error:
            raise web.HTTPConflict(text=str(error)) from None

    return handle_request


def _parse_indices(request: web.Request, parameter: str, count: int) -> list[int]:
    words = request.query.get(parameter, "").split(",")
    is_valid = all(word.isdecimal() and len(word) < 20 and int(word) < count for word in words)
    if not is_valid or len(words) > MAX_ROWS_PER_REQUEST:
        raise web.HTTPBadRequest(text=f"Expected {parameter} to be up to {MAX_ROWS_PER_REQUEST} indices below {count}.")
    return [int(word) for word in words]
