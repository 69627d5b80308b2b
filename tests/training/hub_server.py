"""Just enough of the Hub's upload API, on loopback, for the real `huggingface_hub` client."""

import base64
import contextlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def _reply(self, body, status=200, **headers):
        content = json.dumps(body).encode()
        self.send_response(status)
        for key, value in {"Content-Type": "application/json", "Content-Length": len(content), **headers}.items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def _body(self):
        return self.rfile.read(int(self.headers.get("Content-Length", 0)))

    def do_GET(self):
        self._reply({"error": "not found"}, 404, **{"X-Error-Code": "EntryNotFound"})

    do_HEAD = do_GET

    def do_PUT(self):
        self.server.objects[self.path.rpartition("/")[2]] = self._body()
        self._reply({})

    def do_POST(self):
        server, body, path = self.server, self._body(), self.path.partition("?")[0]
        if path == "/api/repos/create":
            request = json.loads(body)
            self._reply({"url": f"{server.url}/{request['organization'] or 'me'}/{request['name']}"})
        elif path == "/api/validate-yaml":
            self._reply({"errors": [], "warnings": []})
        elif "/preupload/" in path:
            paths = [each["path"] for each in json.loads(body)["files"]]
            modes = ["lfs" if each.endswith((".safetensors", ".bin")) else "regular" for each in paths]
            self._reply(
                {
                    "files": [
                        {"path": each, "uploadMode": mode, "shouldIgnore": False}
                        for each, mode in zip(paths, modes, strict=True)
                    ]
                }
            )
        elif path.endswith("/info/lfs/objects/batch"):
            objects = json.loads(body)["objects"]
            uploads = [each | {"actions": {"upload": {"href": f"{server.url}/lfs/{each['oid']}"}}} for each in objects]
            self._reply({"transfer": "basic", "objects": uploads})
        elif match := re.fullmatch("/api/models/(.+)/commit/.+", path):
            for entry in map(json.loads, body.splitlines()):
                if entry["key"] in ("file", "lfsFile"):
                    value, is_inline = entry["value"], entry["key"] == "file"
                    target = server.folder / match[1] / value["path"]
                    target.parent.mkdir(parents=True, exist_ok=True)
                    target.write_bytes(
                        base64.b64decode(value["content"]) if is_inline else server.objects[value["oid"]]
                    )
            self._reply({"commitUrl": f"{server.url}/{match[1]}/commit/{'0' * 40}", "commitOid": "0" * 40})
        else:
            self.do_GET()


@contextlib.contextmanager
def hub_server(folder):
    """Yields the endpoint. Each repository becomes a folder under `folder`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.url, server.folder, server.objects = f"http://127.0.0.1:{server.server_port}", folder, {}
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server.url
        server.shutdown()
