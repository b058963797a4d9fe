"""As much of the Hugging Face Hub as huggingface_hub needs to list and download, on loopback."""

import hashlib
import json
import threading
import urllib.parse
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def commit_of(files):
    return hashlib.sha1(repr(files).encode()).hexdigest()


class StandInHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos = {}  # name -> {filename: bytes}
        self.revisions = {}  # a name besides main -> {filename: bytes}, for any repository
        self.refusals = {}  # filename -> (status, the hub's error code)
        self.damaged = {}  # filename -> the bytes that are sent in place of its own
        self.requests = []
        self.downloads = []
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def stop(self):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = urllib.parse.unquote(urllib.parse.urlsplit(self.path).path)
        self.server.requests.append(path)
        repo, _, target = path.removeprefix("/api/models")[1:].partition("/resolve/")
        repo, _, listed = repo.partition("/revision/")
        revision, _, filename = (listed, "", "") if listed else target.partition("/")
        files = self.server.repos.get(repo)
        if files is None:
            return self._reply(401, b"", {"X-Error-Code": "RepoNotFound"})
        named = {"": files, "main": files} | self.server.revisions
        files = (named | {commit_of(each): each for each in named.values()}).get(revision)
        if files is None:
            return self._reply(404, b"", {"X-Error-Code": "RevisionNotFound"})
        commit = commit_of(files)
        if not filename:
            siblings = [{"rfilename": name} for name in files]
            if "blobs=true" in self.path.lower():
                for sibling, data in zip(siblings, files.values(), strict=True):
                    digest = hashlib.sha256(data).hexdigest()
                    sibling["lfs"] = {"sha256": digest, "size": len(data), "pointerSize": 134}
            info = {"id": repo, "sha": commit, "siblings": siblings}
            return self._reply(200, json.dumps(info).encode(), {})
        if filename in self.server.refusals:
            status, code = self.server.refusals[filename]
            return self._reply(status, b"", {"X-Error-Code": code})
        if self.command == "GET":
            self.server.downloads.append(filename)
        etag = hashlib.sha256(files[filename]).hexdigest()
        body = self.server.damaged.get(filename, files[filename])
        self._reply(200, body, {"X-Repo-Commit": commit, "ETag": f'"{etag}"'})

    do_HEAD = do_GET

    def _reply(self, status, body, headers):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass
