"""The page's files, and the headers that hold it to them."""

import base64
import hashlib
from pathlib import Path

_PAGE = Path(__file__).with_name("page")
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".mjs": "text/javascript"}


def read_assets() -> dict[str, tuple[bytes, str]]:
    found = {f"/{file.relative_to(_PAGE).as_posix()}": file for file in _PAGE.rglob("*") if file.suffix in _TYPES}
    found["/"] = found.pop("/index.html")
    return {path: (file.read_bytes(), _TYPES[file.suffix]) for path, file in found.items()}


def page_headers(index: bytes) -> dict[str, str]:
    """The page can load nothing from another host, and no script but its own files and its import map."""
    import_map = index.partition(b'<script type="importmap">')[2].partition(b"</script>")[0]
    digest = base64.b64encode(hashlib.sha256(import_map).digest()).decode()
    return {
        "content-security-policy": f"default-src 'none'; script-src 'self' 'sha256-{digest}'; style-src 'self'; "
        "img-src data:; connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'",
        "x-content-type-options": "nosniff",
        "referrer-policy": "no-referrer",
        "cache-control": "no-store",
    }
