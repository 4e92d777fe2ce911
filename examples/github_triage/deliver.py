"""Usage: deliver.py EVENT PAYLOAD [PORT]. Signs a payload as GitHub does, and posts it to the local listener."""

import hashlib
import hmac
import os
import sys
from http.client import HTTPConnection
from pathlib import Path

if len(sys.argv) < 3 or "GITHUB_WEBHOOK_SECRET" not in os.environ:
    sys.exit(f"{__doc__} It needs GITHUB_WEBHOOK_SECRET.")
event, body = sys.argv[1], Path(sys.argv[2]).read_bytes()
headers = {
    "X-GitHub-Event": event,
    "X-GitHub-Delivery": hashlib.sha256(body).hexdigest()[:32],
    "X-Hub-Signature-256": "sha256=" + hmac.digest(os.environ["GITHUB_WEBHOOK_SECRET"].encode(), body, "sha256").hex(),
}
listener = HTTPConnection("127.0.0.1", int(sys.argv[3]) if len(sys.argv) > 3 else 8787)
listener.request("POST", "/github", body, headers)
print((answer := listener.getresponse()).status, answer.read().decode())
listener.close()
