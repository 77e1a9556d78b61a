"""A mock of the Hub's HTTP API on loopback, sufficient for the real clients to push, load and edit datasets.

It follows the Hub's documentation: previous names redirect, licenses are validated, commits and storage have limits,
and error responses include a reason. Large files are uploaded through Xet or LFS and downloaded from a CDN origin.
It has never been compared with the real Hub.
"""

import base64
import fnmatch
import functools
import hashlib
import json
import re
import tempfile
import threading
import time
import uuid
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlencode, urlsplit

import yaml

from tests.support.mock_xet import read_uploaded_files

TOKEN_ROLES = {"hf_writer": "write", "hf_reader": "read", "hf_scoped": "fineGrained"}
SCOPED_REPO_ID = "me/in-scope"  # The one repository that the fine-grained token may write.
LICENSE_IDS = {"mit", "apache-2.0", "cc0-1.0", "cc-by-4.0", "cc-by-sa-4.0", "cc-by-nc-4.0", "other", "unknown"}
MAX_FILES_PER_COMMIT = 100
PAGE_SIZE = 1000
LFS_SUFFIXES = (".parquet", ".tar", ".zip", ".png")
REPO_PATTERN = r"(?P<name>[^/]+/[^/]+?)"
REVISION_PATTERN = r"(?P<revision>refs/convert/parquet|[^/]+)"


@dataclass
class MockRepo:
    private: bool = False
    gated: bool = False
    readable: bool = True
    commits: dict = field(default_factory=dict)  # The files after each commit, by its hash.
    branches: dict = field(default_factory=dict)

    def add_commit(self, files, branch="main"):
        self.branches[branch] = hashlib.sha1(uuid.uuid4().bytes).hexdigest()
        self.commits[self.branches[branch]] = files

    @property
    def head(self):
        return self.branches["main"]

    @property
    def files(self):
        return self.commits[self.head]


class ErrorResponse(Exception):
    """An HTTP error response. With `is_html`, its body is an HTML page, as from a proxy in front of the Hub."""

    def __init__(self, status, code=None, message="Request rejected", headers=None, is_html=False):
        self.status = status
        self.content = b"<!DOCTYPE html><html><body>Busy</body></html>" if is_html else {"error": message}
        self.headers = {"Content-Type": "text/html"} if is_html else {"X-Error-Message": message}
        self.headers |= ({"X-Error-Code": code} if code else {}) | (headers or {})


def make_rate_limit_response(seconds):
    headers = {"RateLimit": f'"api";r=0;t={seconds}', "RateLimit-Policy": '"fixed window";"api";q=500;w=300'}
    return ErrorResponse(429, message="You have been rate-limited", headers=headers)


class MockHub(ThreadingHTTPServer):
    daemon_threads = True
    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), RequestHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.cdn_url = f"http://localhost:{self.server_port}"  # The same server under another origin.
        self.repos = {}
        self.blobs = {}  # Uploaded LFS and Xet files, by SHA-256.
        self.xet_root = tempfile.TemporaryDirectory(prefix="mock-xet-")
        self.unread_cas_directories = {}  # By repository; each Xet write token gets its own directory.
        self.redirects = {}  # The current ID for each legacy or previous repository name.
        self.reset()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def reset(self):
        # Single-use faults: a substring of "METHOD path", followed by an ErrorResponse, its arguments, or a callback.
        self.faults = []
        self.outage = None  # An ErrorResponse that is returned for every request.
        self.quota = None  # Bytes that may still be uploaded.
        self.bytes_per_second = None  # The speed limit of each download.
        self.requests = []  # "METHOD path" of each request, with HEAD recorded as GET.
        self.dropped_suffix = None  # A commit silently omits the files whose path ends with it.
        self.downloads = []  # (repository, path, bytes sent, whether that was the complete file)

    def add_repo(self, name, files=None, **settings):
        self.repos[name] = MockRepo(**settings)
        self.repos[name].add_commit({".gitattributes": b"", **(files or {})})
        return self.repos[name]

    def rename_repo(self, name, new_name):
        self.repos[new_name] = self.repos.pop(name)
        self.redirects[name] = new_name

    def get_environment(self, use_xet=False):
        return {
            "HF_ENDPOINT": self.url,
            "HF_TOKEN": "hf_writer",
            "HF_HUB_DISABLE_XET": "0" if use_xet else "1",
            "HF_UPDATE_DOWNLOAD_COUNTS": "0",
        }

    def get_blob(self, name, sha256):
        """Return a file that was uploaded to the repository `name` through LFS or Xet."""
        while sha256 not in self.blobs:
            self.blobs |= read_uploaded_files(self.unread_cas_directories[name].pop())
        return self.blobs[sha256]

    def handle_error(self, request, client_address):
        """Ignore connection errors, because some tests kill their client."""


class RequestHandler(BaseHTTPRequestHandler):
    server: MockHub

    def handle_request(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length") or 0))
        self.role = TOKEN_ROLES.get(self.headers.get("Authorization", "").removeprefix("Bearer "))
        request = f"{self.command.replace('HEAD', 'GET')} {unquote(urlsplit(self.path).path)}"
        self.server.requests.append(request)
        try:
            self.raise_fault(request)
            if location := self.find_redirect():
                return self.send_reply(b"", 307, {"Location": location})
            for pattern, method in ROUTES:
                if match := re.fullmatch(pattern, request):
                    return method(self, **match.groupdict())
            raise self.build_not_found_error()
        except ErrorResponse as response:
            self.send_reply(response.content, response.status, response.headers)

    do_GET = do_HEAD = do_POST = do_PUT = handle_request

    def raise_fault(self, request):
        if self.server.outage:
            raise self.server.outage
        if fault := next((fault for fault in self.server.faults if fault[0] in request), None):
            self.server.faults.remove(fault)
            if not callable(fault[1]):
                raise fault[1] if isinstance(fault[1], ErrorResponse) else ErrorResponse(*fault[1:])
            fault[1]()

    def find_redirect(self):
        for old_name, new_name in self.server.redirects.items():
            location, match_count = re.subn(
                rf"^((?:/api)?/datasets/){re.escape(old_name)}(?=[/?]|\.git|$)", rf"\g<1>{new_name}", self.path
            )
            if match_count:
                return location

    def log_message(self, *args):
        pass

    def send_reply(self, content, status=200, headers=None):
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def build_not_found_error(self):
        """Without a valid token, a missing repository and a private one both give HTTP 401."""
        if self.role:
            return ErrorResponse(404, "RepoNotFound")
        if "Authorization" in self.headers:
            return ErrorResponse(401, message="Invalid credentials in Authorization header")
        return ErrorResponse(401, message="Invalid username or password.")

    def find_repo(self, name, revision="main"):
        repo = self.server.repos.get(name)
        if repo is None or (repo.private and not self.role):
            raise self.build_not_found_error()
        commit = repo.branches.get(revision or "main", revision)
        if commit not in repo.commits:
            raise ErrorResponse(404, "RevisionNotFound")
        return repo, commit

    def require_write_access(self, name):
        if self.role == "fineGrained" and name != SCOPED_REPO_ID:
            raise ErrorResponse(403, message="This token lacks the permission repo.write for this repository")
        if self.role not in ("write", "fineGrained") or not name.startswith(("me/", "team/")):
            raise ErrorResponse(403 if self.role else 401)

    def get_user(self):
        if not self.role:
            raise ErrorResponse(401)
        token = {"role": self.role}
        if self.role == "fineGrained":
            scope = {
                "entity": {"type": "dataset", "name": SCOPED_REPO_ID},
                "permissions": ["repo.content.read", "repo.write"],
            }
            token["fineGrained"] = {"global": [], "scoped": [scope]}
        self.send_reply({"name": "me", "orgs": [{"name": "team"}], "auth": {"accessToken": token}})

    def validate_card(self):
        if not (card_error := find_card_error(json.loads(self.body)["content"])):
            return self.send_reply({})
        is_plain = self.headers.get("Accept") == "text/plain"
        self.send_reply(f"- Error: {card_error}".encode() if is_plain else {"errors": [{"message": card_error}]}, 400)

    def create_repo(self):
        payload = json.loads(self.body)
        name = f"{payload.get('organization') or 'me'}/{payload['name']}"
        self.require_write_access(name)
        exists = name in self.server.repos
        if not exists:
            self.server.add_repo(name, private=payload.get("visibility") == "private" or bool(payload.get("private")))
        self.send_reply({"url": f"{self.server.url}/datasets/{name}"}, 409 if exists else 200)

    def get_repo_info(self, name, revision):
        repo, commit = self.find_repo(name, revision)
        siblings = [{"rfilename": path} for path in repo.commits[commit]]
        self.send_reply(
            {"id": name, "sha": commit, "private": repo.private, "gated": repo.gated and "manual", "siblings": siblings}
        )

    def check_auth(self, name, write):
        self.find_repo(name)
        if write:
            self.require_write_access(name)
        self.send_reply({})

    def list_entries(self, name, revision):
        repo, commit = self.find_repo(name, revision)
        files = repo.commits[commit]
        directories = {path[: match.start()] for path in files for match in re.finditer("/", path)}
        return [{"type": "directory", "path": path, "oid": "0" * 40} for path in sorted(directories)] + [
            {"type": "file", "path": path, "size": len(data), "oid": compute_blob_id(data)}
            for path, data in files.items()
        ]

    def list_tree(self, name, revision, directory):
        prefix = f"{directory.strip('/')}/" if directory else ""
        entries = [entry for entry in self.list_entries(name, revision) if entry["path"].startswith(prefix)]
        if not entries:
            raise ErrorResponse(404, "EntryNotFound")
        if "recursive=true" not in self.path.lower():
            entries = [entry for entry in entries if "/" not in entry["path"][len(prefix) :]]
        url_path, _, cursor = self.path.partition("&cursor=")
        stop = int(cursor or 0) + PAGE_SIZE
        headers = {"Link": f'<{self.server.url}{url_path}&cursor={stop}>; rel="next"'} if entries[stop:] else {}
        self.send_reply(entries[stop - PAGE_SIZE : stop], 200, headers)

    def get_paths_info(self, name, revision):
        requested_paths = parse_qs(self.body.decode())["paths"]
        self.send_reply([entry for entry in self.list_entries(name, revision) if entry["path"] in requested_paths])

    def resolve_file(self, name, revision, path):
        repo, commit = self.find_repo(name, revision)
        if (not repo.readable or (repo.gated and not self.role)) and path != "README.md":
            raise ErrorResponse(403 if self.role else 401, "GatedRepo")
        if (data := repo.commits[commit].get(path)) is None:
            raise ErrorResponse(404, "EntryNotFound")
        etag = f'"{compute_blob_id(data)}"'
        if not path.endswith(LFS_SUFFIXES):
            return self.send_file(name, path, data, {"ETag": etag, "X-Repo-Commit": commit})
        location = f"{self.server.cdn_url}/cdn?{urlencode({'name': name, 'commit': commit, 'path': path})}"
        headers = {"Location": location, "X-Linked-Etag": etag, "X-Linked-Size": len(data), "X-Repo-Commit": commit}
        self.send_reply(b"", 302, headers)

    def serve_from_cdn(self):
        if "Authorization" in self.headers:
            raise ErrorResponse(400, message="A presigned URL accepts no Authorization header")
        query = {key: values[0] for key, values in parse_qs(urlsplit(self.path).query).items()}
        data = self.server.repos[query["name"]].commits[query["commit"]][query["path"]]
        self.send_file(query["name"], query["path"], data, {})

    def send_file(self, name, path, data, headers):
        if byte_range := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            start = int(byte_range[1])
            size = len(data)
            data = data[start : int(byte_range[2] or size) + 1]
            headers["Content-Range"] = f"bytes {start}-{start + len(data) - 1}/{size}"
        if self.command == "GET":
            self.server.downloads.append((name, path, len(data), not byte_range))
            time.sleep(len(data) / (self.server.bytes_per_second or float("inf")))
        self.send_reply(data, 206 if byte_range else 200, headers)

    def check_upload_modes(self, name):
        self.require_write_access(name)
        payload = json.loads(self.body)
        gitignore = payload.get("gitIgnore") or self.find_repo(name)[0].files.get(".gitignore", b"").decode()
        files = [
            {
                "path": entry["path"],
                "uploadMode": "lfs" if entry["path"].endswith(LFS_SUFFIXES) else "regular",
                "shouldIgnore": is_ignored(entry["path"], gitignore),
            }
            for entry in payload["files"]
        ]
        self.send_reply({"files": files})

    def check_quota(self, byte_count):
        if self.server.quota is not None and byte_count > self.server.quota:
            raise ErrorResponse(403, message="Private repository storage limit reached, please upgrade your plan")

    def issue_xet_write_token(self, name):
        self.require_write_access(name)
        self.check_quota(1)
        cas_directory = tempfile.mkdtemp(dir=self.server.xet_root.name)
        self.server.unread_cas_directories.setdefault(name, []).append(cas_directory)
        self.send_reply({"casUrl": f"local://{cas_directory}", "accessToken": "xet", "exp": int(time.time()) + 900})

    def plan_lfs_uploads(self, name):
        objects = json.loads(self.body)["objects"]
        self.check_quota(sum(lfs_object["size"] for lfs_object in objects))
        for lfs_object in objects:
            if lfs_object["oid"] not in self.server.blobs:
                lfs_object["actions"] = {"upload": {"href": f"{self.server.url}/lfs/{lfs_object['oid']}"}}
        self.send_reply({"objects": objects})

    def store_lfs_object(self, oid):
        if hashlib.sha256(self.body).hexdigest() != oid:
            raise ErrorResponse(400)
        self.server.blobs[oid] = self.body
        self.send_reply({})

    def create_commit(self, name):
        self.require_write_access(name)
        repo, head = self.find_repo(name)
        files = dict(repo.files)
        lines = self.body.splitlines()
        if len(lines) - 1 > MAX_FILES_PER_COMMIT:
            raise ErrorResponse(413, message="Too many files in one commit")
        for line in map(json.loads, lines):
            key = line["key"]
            value = line["value"]
            if key == "header" and value.get("parentCommit", head) != head:
                raise ErrorResponse(412)
            if self.server.dropped_suffix and value.get("path", "").endswith(self.server.dropped_suffix):
                continue
            if key == "file":
                files[value["path"]] = base64.b64decode(value["content"])
            elif key == "lfsFile":
                files[value["path"]] = self.server.get_blob(name, value["oid"])
            elif key == "deletedFile":
                del files[value["path"]]
        if card_error := find_card_error(files.get("README.md", b"").decode()):
            raise ErrorResponse(400, message=card_error)
        repo.add_commit(files)
        self.send_reply({"commitUrl": f"{self.server.url}/datasets/{name}/commit/{repo.head}", "commitOid": repo.head})

    def squash_history(self, name):
        self.require_write_access(name)
        repo, _ = self.find_repo(name)
        repo.add_commit(repo.files)
        repo.commits = {repo.head: repo.files}
        self.send_reply({})


def is_ignored(path, gitignore):
    """Match each pattern of `gitignore` against `path`, its file name and its directories. Negation is unsupported."""
    patterns = [line.strip("/") for line in gitignore.split()]
    return any(fnmatch.fnmatchcase(f"/{path}/", f"*/{pattern}/*") for pattern in patterns)


@functools.cache
def compute_blob_id(data):
    return hashlib.sha1(data).hexdigest()


def find_card_error(card):
    block = re.match(r"---\n(.*?)\n---", card, re.DOTALL)
    metadata = (block and yaml.safe_load(block[1])) or {}
    licenses = metadata.get("license", [])
    if not set(licenses if isinstance(licenses, list) else [licenses]) <= LICENSE_IDS:
        return f'"license" must be one of [{", ".join(sorted(LICENSE_IDS))}]'
    if not re.fullmatch(r"[a-z0-9.-]+", str(metadata.get("license_name", "none"))):
        return '"license_name" must only contain lowercase characters, digits, dots and hyphens'
    if not re.fullmatch(r"https://\S+|LICENSE(\.md)?", str(metadata.get("license_link", "LICENSE"))):
        return '"license_link" must be a valid uri with a scheme matching the https pattern'


ROUTES = [
    ("GET /api/whoami-v2", RequestHandler.get_user),
    ("POST /api/repos/create", RequestHandler.create_repo),
    ("POST /api/validate-yaml", RequestHandler.validate_card),
    (f"GET /api/datasets/{REPO_PATTERN}(/revision/(?P<revision>.+))?", RequestHandler.get_repo_info),
    (f"GET /api/datasets/{REPO_PATTERN}/auth-check(?P<write>/write)?", RequestHandler.check_auth),
    (f"GET /api/datasets/{REPO_PATTERN}/tree/{REVISION_PATTERN}(?P<directory>/.*)?", RequestHandler.list_tree),
    (f"POST /api/datasets/{REPO_PATTERN}/paths-info/(?P<revision>.+)", RequestHandler.get_paths_info),
    (f"GET /datasets/{REPO_PATTERN}/resolve/{REVISION_PATTERN}/(?P<path>.+)", RequestHandler.resolve_file),
    ("GET /cdn", RequestHandler.serve_from_cdn),
    (f"GET /api/datasets/{REPO_PATTERN}/xet-write-token/main", RequestHandler.issue_xet_write_token),
    (f"POST /api/datasets/{REPO_PATTERN}/super-squash/main", RequestHandler.squash_history),
    (f"POST /api/datasets/{REPO_PATTERN}/preupload/main", RequestHandler.check_upload_modes),
    (f"POST /datasets/{REPO_PATTERN}.git/info/lfs/objects/batch", RequestHandler.plan_lfs_uploads),
    ("PUT /lfs/(?P<oid>.+)", RequestHandler.store_lfs_object),
    (f"POST /api/datasets/{REPO_PATTERN}/commit/main", RequestHandler.create_commit),
]
