"""A bucket on loopback that answers as S3, Google Cloud Storage or Azure does, and fails on request."""

import contextlib
import http.server
import re
import threading
import urllib.parse
from xml.sax.saxutils import escape

KEY = "therightkey"
SAS_SIGNATURE = "the-secret-signature"
_DATE = "Wed, 01 Jan 2025 00:00:00 GMT"


class MockBucket(http.server.ThreadingHTTPServer):
    """It has one bucket, `models`. Signatures are not computed: a request only has to name the right key."""

    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.objects = {}
        self.parts = {}
        self.rights = {"read", "write", "list"}
        self.faults = []
        self.requests = []
        self.lock = threading.Lock()
        self.closed = threading.Event()

    def fail(self, request, fault, times=1):
        """The next requests that match the pattern, as in `GET prod/format`, get the fault.

        It is a status with its code, or "stall", "stall in the body", "cut" or "flip". An event delays the answer
        until it is set.
        """
        self.faults += [(request, fault)] * times

    def next_fault(self, request):
        with self.lock:
            self.requests.append(request)
            for number, (pattern, _) in enumerate(self.faults):
                if re.search(pattern, request):
                    return self.faults.pop(number)[1]
        return None

    def variables(self):
        """With these, obstore asks no metadata service for credentials."""
        address = f"http://127.0.0.1:{self.server_port}"
        return {
            "AWS_ENDPOINT_URL": address,
            "AWS_ALLOW_HTTP": "true",
            "AWS_REGION": "us-east-1",
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": "only for the tests",
            "GOOGLE_BASE_URL": address,
            "GOOGLE_ALLOW_HTTP": "true",
            "GOOGLE_BEARER_TOKEN": KEY,
            "AZURE_STORAGE_ENDPOINT": address,
            "AZURE_ALLOW_HTTP": "true",
            "AZURE_STORAGE_ACCOUNT_NAME": "account",
            "AZURE_STORAGE_SAS_TOKEN": f"sv=2024-11-04&si={KEY}&sig={SAS_SIGNATURE}",
        }

    def handle_error(self, *_):
        """Clients hang up on stalled requests."""


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        address = urllib.parse.urlsplit(self.path)
        self.query = dict(urllib.parse.parse_qsl(address.query, keep_blank_values=True))
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.is_azure = "x-ms-version" in self.headers
        name, _, self.key = urllib.parse.unquote(address.path).removeprefix("/").partition("/")
        verb = self.command if self.key else "LIST"
        self.fault = self.server.next_fault(f"{verb} {self.key or self.query.get('prefix')}")
        if isinstance(self.fault, threading.Event):
            self.fault.wait()
        if self.fault == "stall":
            self.server.closed.wait()
        elif isinstance(self.fault, tuple):
            self.refuse(*self.fault)
        elif KEY not in self.headers.get("Authorization", "") + self.query.get("si", ""):
            self.refuse_credentials()
        elif name != "models":
            self.refuse(404, "ContainerNotFound" if self.is_azure else "NoSuchBucket")
        elif {"GET": "read", "LIST": "list"}.get(verb, "write") not in self.server.rights:
            self.deny()
        else:
            {"GET": self.read, "LIST": self.list}.get(verb, self.write)()

    do_PUT = do_POST = do_DELETE = do_GET

    def refuse_credentials(self):
        if self.is_azure:
            self.refuse(403, "AuthenticationFailed")
        elif self.headers.get("Authorization", "").startswith("Bearer"):
            self.refuse(401, "AuthenticationRequired")
        else:
            self.refuse(403, "InvalidAccessKeyId")

    def deny(self):
        self.refuse(403, "AuthorizationPermissionMismatch" if self.is_azure else "AccessDenied")

    def read(self):
        data = self.server.objects.get(self.key)
        if data is None and "list" not in self.server.rights and not self.is_azure:
            self.deny()
        elif data is None:
            self.refuse(404, "BlobNotFound" if self.is_azure else "NoSuchKey")
        elif wanted := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            start = int(wanted[1])
            piece = data[start : int(wanted[2]) + 1]
            self.answer(206, piece, {"Content-Range": f"bytes {start}-{start + len(piece) - 1}/{len(data)}"})
        else:
            self.answer(200, data)

    def list(self):
        keys = [escape(key) for key in sorted(self.server.objects) if key.startswith(self.query["prefix"])]
        if self.is_azure:
            facts = f"<Last-Modified>{_DATE}</Last-Modified><Content-Length>0</Content-Length><Content-Type/>"
            rows = "".join(f"<Blob><Name>{key}</Name><Properties>{facts}</Properties></Blob>" for key in keys)
            self.answer(200, f"<EnumerationResults><Blobs>{rows}</Blobs></EnumerationResults>".encode())
        else:
            facts = "<Size>0</Size><LastModified>2025-01-01T00:00:00Z</LastModified>"
            rows = "".join(f"<Contents><Key>{key}</Key>{facts}</Contents>" for key in keys)
            self.answer(200, f"<ListBucketResult>{rows}</ListBucketResult>".encode())

    def write(self):
        parts = self.server.parts.setdefault(self.key, {})
        reply = b"<Result><UploadId>1</UploadId><ETag>1</ETag></Result>"
        if part := self.query.get("partNumber") or self.query.get("blockid"):
            parts[part] = self.body
        elif self.command == "DELETE":
            parts.clear()
        elif "uploadId" in self.query or self.query.get("comp") == "blocklist":
            order = re.findall(r"<(?:PartNumber|Uncommitted)>([^<]+)", self.body.decode())
            self.server.objects[self.key] = b"".join(parts[part] for part in order)
        elif "uploads" not in self.query:
            self.server.objects[self.key] = self.body
        self.answer(200, reply)

    def refuse(self, status, code):
        """The real ones, too, repeat parts of the request in their answer."""
        echo = escape(f"{self.headers.get('Authorization')} {self.path}")
        self.answer(status, f"<Error><Code>{code}</Code><Message>{echo}</Message></Error>".encode())

    def answer(self, status, data, headers=None):
        self.send_response(status)
        for name, value in {
            "Content-Length": len(data),
            "ETag": '"1"',
            "Last-Modified": _DATE,
            **(headers or {}),
        }.items():
            self.send_header(name, value)
        self.end_headers()
        if self.fault in ("cut", "stall in the body"):
            data = data[: len(data) // 2]
            self.close_connection = True
        elif self.fault == "flip":
            data = bytes([data[0] ^ 1]) + data[1:]
        self.wfile.write(data)
        if self.fault == "stall in the body":
            self.server.closed.wait()

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serving(patch):
    """The environment is `patch`ed to reach it."""
    with MockBucket() as bucket:
        for name, value in bucket.variables().items():
            patch.setenv(name, value)
        threading.Thread(target=bucket.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield bucket
        finally:
            bucket.closed.set()
            bucket.shutdown()
