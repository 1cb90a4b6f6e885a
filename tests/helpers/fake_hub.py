"""The endpoints of the Hugging Face Hub that gazeadapt uses, served from memory on the loopback address."""

import base64
import hashlib
import json
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit


class FakeHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos = {}  # id -> revision -> (commit, files)
        self.private = {}
        self.requests = []  # (method, path, authorization header)
        self.intercept = lambda method, path: None  # may return (status, error code) to reply with

    def commit(self, repo, changes, branch="main"):
        """Commit `changes`, in which None deletes a file, and return the commit id."""
        revisions = self.repos.setdefault(repo, {})
        files = revisions.get(branch, (None, {}))[1] | changes
        commit = hashlib.sha1(f"{repo} {len(revisions)}".encode()).hexdigest()
        revisions[branch] = revisions[commit] = (commit, {name: files[name] for name in files if files[name]})
        return commit

    def get_files(self, repo):
        return self.repos[repo]["main"][1]


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def send_reply(self, body, status=200, **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in (headers | {"Content_Length": len(body)}).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def handle_request(self):
        path, body = urlsplit(self.path).path, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append((self.command, path, self.headers.get("Authorization")))
        match self.server.intercept(self.command, path):
            case (None, _):  # the connection closes without a reply
                pass
            case (status, code):
                self.send_reply({}, status, X_Error_Code=code)
            case _:
                self.handle_post(path, body) if self.command == "POST" else self.handle_get(path)

    do_GET = do_HEAD = do_POST = handle_request

    def handle_get(self, path):
        route = re.fullmatch(r"(?:/api/models)?/([^/]+/[^/]+)(?:/resolve/([^/]+)/(.+))?", path)
        if not route or route[1] not in self.server.repos:
            return self.send_reply({}, 404, X_Error_Code="RepoNotFound")
        repo, revision, name = route[1], route[2] or "main", route[3]
        if revision not in self.server.repos[repo]:
            return self.send_reply({}, 404, X_Error_Code="RevisionNotFound")
        commit, files = self.server.repos[repo][revision]
        if name is None:
            return self.send_reply({"id": repo, "sha": commit, "siblings": [{"rfilename": name} for name in files]})
        if name not in files:
            return self.send_reply({}, 404, X_Error_Code="EntryNotFound", X_Repo_Commit=commit)
        return self.send_reply(files[name], X_Repo_Commit=commit, ETag=hashlib.sha1(files[name]).hexdigest())

    def handle_post(self, path, body):
        if path == "/api/repos/create":
            request = json.loads(body)
            repo = f"{request['organization']}/{request['name']}"
            if repo not in self.server.repos:
                self.server.commit(repo, {})
                self.server.private[repo] = request.get("private") or request.get("visibility") == "private"
            return self.send_reply({"url": f"{self.server.url}/{repo}"})
        if "/preupload/" in path:
            files = [file | {"uploadMode": "regular", "shouldIgnore": False} for file in json.loads(body)["files"]]
            return self.send_reply({"files": files})
        if route := re.fullmatch(r"/api/models/(.+?)/commit/main", path):
            return self.handle_commit(route[1], [json.loads(line)["value"] for line in body.splitlines()])
        return self.send_reply({})

    def handle_commit(self, repo, lines):
        (header, *operations), (head, files) = lines, self.server.repos[repo]["main"]
        changes = {
            line["path"]: base64.b64decode(line["content"]) if "content" in line else None for line in operations
        }
        if header.get("parentCommit", head) != head:
            return self.send_reply({}, 412)
        if any(content is None and name not in files for name, content in changes.items()):
            return self.send_reply({}, 404, X_Error_Code="EntryNotFound")
        commit = self.server.commit(repo, changes)
        return self.send_reply({"commitUrl": f"{self.server.url}/{repo}/commit/{commit}", "commitOid": commit})
