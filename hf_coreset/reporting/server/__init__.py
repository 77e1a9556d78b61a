"""The local server of `review`. Only this package imports aiohttp."""
