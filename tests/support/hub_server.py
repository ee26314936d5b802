"""A DOUBLE for the Hugging Face Hub, on this machine, written from the requests of huggingface_hub 2.8.

It keeps each commit in memory. It takes every file inline, where the Hub sends binary ones through LFS or Xet.
"""

import base64
import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import yaml

TOKENS = {"writer": "write", "reader": "read"}
USER, ORGANISATION = "user", "lab"
DATASET_ID = re.compile(r"(?:[\w-]+/)?[\w.-]+", re.ASCII)


def faults_of(card):
    """What the Hub refuses in a README's header."""
    header = yaml.safe_load(card.split("---\n")[1]) if card.startswith("---\n") else {}
    for model in header.get("model-index", []):
        for result in model["results"]:
            if not DATASET_ID.fullmatch(result["dataset"]["type"]):
                yield {"message": '"dataset.type" fails to match the required pattern'}


class Repository:
    def __init__(self, private):
        self.private = private
        self.commits = {}
        self.commit({".gitattributes": b""})

    def commit(self, files):
        self.head = hashlib.sha1(repr((len(self.commits), files)).encode()).hexdigest()
        self.commits[self.head] = self.files = files


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *inputs):
        pass

    def answer(self, content, status=200, **headers):
        body = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(body), "Content-Type": "application/json", **headers}.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def refuse(self, status, code):
        self.answer({"error": code}, status, X_Error_Code=code)

    def handle_any(self):
        path = unquote(urlsplit(self.path).path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        role = TOKENS.get(self.headers.get("Authorization", "").removeprefix("Bearer "))
        repositories = self.server.repositories
        if (self.command == "POST" and role != "write") or (path == "/api/whoami-v2" and not role):
            return self.refuse(401, "Unauthorized")
        if path == "/api/whoami-v2":
            auth = {"accessToken": {"role": role}}
            return self.answer({"name": USER, "orgs": [{"name": ORGANISATION}], "auth": auth})
        if path == "/api/validate-yaml":
            errors = list(faults_of(json.loads(body)["content"]))
            return self.answer({"errors": errors}, 400 if errors else 200)
        if path == "/api/repos/create":
            asked = json.loads(body)
            name = f"{asked['organization']}/{asked['name']}"
            if asked["organization"] not in (USER, ORGANISATION):
                return self.refuse(403, "Forbidden")
            status = 409 if name in repositories else 200
            repositories.setdefault(name, Repository(asked.get("private") or asked.get("visibility") == "private"))
            return self.answer({"url": f"{self.server.url}/{name}"}, status)
        found = re.fullmatch(r"(?:/api/models)?/([^/]+/[^/]+)(?:/(\w+)/([^/]+)/?(.*))?", path)
        repository = repositories.get(found and found[1])
        if not repository or (repository.private and not role):
            return self.refuse(404, "RepoNotFound")
        name, verb, revision, file = found.groups()
        revision = repository.head if revision in (None, "main") else revision
        if revision not in repository.commits:
            return self.refuse(404, "RevisionNotFound")
        return self.handle_repository(name, repository, verb, revision, file, body)

    do_GET = do_HEAD = do_POST = handle_any

    def handle_repository(self, name, repository, verb, revision, file, body):
        files = repository.commits[revision]
        tags = {path: hashlib.sha1(data).hexdigest() for path, data in files.items()}
        if verb == "tree":
            return self.answer([{"type": "file", "path": x, "size": len(files[x]), "oid": tags[x]} for x in files])
        if verb == "resolve":
            if file not in files:
                return self.refuse(404, "EntryNotFound")
            return self.answer(files[file], X_Repo_Commit=revision, ETag=f'"{tags[file]}"')
        if verb == "preupload":
            inline = {"uploadMode": "regular", "shouldIgnore": False}
            return self.answer({"files": [{"path": x["path"], **inline} for x in json.loads(body)["files"]]})
        if verb == "commit":
            if self.server.failing:
                return self.refuse(403, "StorageFull")
            files = dict(files)
            for change in map(json.loads, body.splitlines()):
                if change["key"] == "file":
                    files[change["value"]["path"]] = base64.b64decode(change["value"]["content"])
                elif change["key"] == "deletedFile":
                    del files[change["value"]["path"]]
            if any(faults_of(files.get("README.md", b"").decode())):
                return self.refuse(400, "BadRequest")
            repository.commit(files)
            url = f"{self.server.url}/{name}/commit/{repository.head}"
            return self.answer({"commitUrl": url, "commitOid": repository.head})
        return self.answer({"id": name, "sha": revision, "private": repository.private})


@contextmanager
def serving():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.repositories = {}
        server.failing = False
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield server
        server.shutdown()
