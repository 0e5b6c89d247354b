"""`/`: one file, with no build step."""

import secrets
from importlib.resources import files

from starlette.responses import Response

from vltrain.serve.state import ServerState


async def chat_page(state: ServerState) -> Response:
    """A chat page."""
    nonce = secrets.token_urlsafe()
    policy = (
        f"default-src 'none'; script-src 'nonce-{nonce}'; style-src 'nonce-{nonce}'; img-src data:; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    )
    text = files(__package__).joinpath("page.html").read_text("utf-8").replace("{nonce}", nonce)
    return Response(text, headers={"Content-Security-Policy": policy}, media_type="text/html")
