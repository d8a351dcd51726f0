"""The viewer's web server, and its guards: loopback, a token, and the Host header."""

import logging
import os
import secrets
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import waitress
from flask import Flask, Response, abort, render_template, request, send_from_directory
from werkzeug.exceptions import HTTPException
from xstatic.pkg import leaflet

from featstore.errors import FeatstoreError, SettingsError, UnknownNameError
from featstore.explore.metadata import TableOptions
from featstore.pixels.originals import Originals, SlideFolders
from featstore.store import StoreLike, open_store
from featstore_cli.workflows.viewer.cohort import Cohort
from featstore_cli.workflows.viewer.pictures import Pictures
from featstore_cli.workflows.viewer.routes import Routes
from featstore_heads.scoring.on_demand import Scorer

_HOST = "127.0.0.1"
_THREADS = 8
_STATIC = Path(__file__).with_name("static")
_TYPES = {".js": "text/javascript", ".css": "text/css"}  # Windows' registry may say otherwise
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "img-src 'self' data:; connect-src 'self'; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'",
    "Cache-Control": "no-store",  # no tissue stays in the browser's files
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "Cross-Origin-Resource-Policy": "same-origin",
}


class Viewer:
    """A running viewer. `url` has its token. As a context manager, it is closed at the end."""

    def __init__(self, cohort: Cohort, routes: Routes, port: int) -> None:
        token, self._cohort = secrets.token_urlsafe(24), cohort
        logging.getLogger("waitress.queue").setLevel(logging.ERROR)  # tiles come in bursts
        try:
            self._server: Any = waitress.create_server(
                _application(routes, token), host=_HOST, port=port, threads=_THREADS
            )
        except OSError as error:
            raise FeatstoreError(
                f"Cannot listen on port {port}: {error.strerror}. Give another --port, or none."
            ) from error
        self.url = f"http://{_HOST}:{self._server.effective_port}/?token={token}"
        self._thread = threading.Thread(target=self._server.run, name="server", daemon=True)
        self._thread.start()
        cohort.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def wait(self) -> None:
        """Until it is closed, or Ctrl-C is pressed."""
        while self._thread.is_alive():
            self._thread.join(0.5)  # on Windows, Ctrl-C does not end a wait without a limit

    def close(self) -> None:
        self._cohort.stop()
        if self._thread.is_alive():
            self._server.task_dispatcher.shutdown()
            # The sockets belong to the server's thread, whose loop ends with the last of them.
            self._server.trigger.pull_trigger(
                lambda: self._server.asyncore.close_all(self._server._map)
            )
            self._thread.join()


def view(
    store: StoreLike,
    *,
    model: str | os.PathLike[str] | None = None,
    slides: SlideFolders | None = None,
    region: str | None = None,
    port: int = 0,
    log: Callable[[str], None] = lambda message: None,
    **tables: Any,
) -> Viewer:
    """Start the viewer in the background.

    Parameters
    ----------
    store
        A folder, a pack or an s3:// URL.
    model, region
        A trained model for scores and heatmaps, and the rows to score, as in `score`.
    slides
        Folders with the slide files. Without them the store's thumbnails are shown.
    port
        On 127.0.0.1. By default any that is free.
    log
        Is told of steps that may take long.
    tables
        `labels`, `target`, `slide_table`, `sheet` and the columns, as in `featstore.explore.qc`.
    """
    if region and not model:
        raise SettingsError("--region says which rows a model scores, so it needs --model.")
    opened = open_store(store).reopened()
    originals = Originals(slides) if slides else None
    scorer = Scorer(model, opened, region) if model else None
    cohort = Cohort(opened, scorer, TableOptions(**tables), log)
    routes = Routes(cohort, Pictures(opened, originals), has_folders=bool(originals))
    return Viewer(cohort, routes, port)


def _application(routes: Routes, token: str) -> Flask:
    """The token is in every address. A cookie would also go to other users' ports on this host."""
    app = Flask(__name__, static_folder=None, template_folder=_STATIC.parent)
    app.config["TRUSTED_HOSTS"] = [_HOST, "localhost"]
    app.register_blueprint(routes.blueprint(), url_prefix=f"/{token}/api")
    files = {path.name: _STATIC for path in _STATIC.iterdir() if path.suffix in _TYPES}
    files |= dict.fromkeys(["leaflet.js", "leaflet.css"], Path(leaflet.BASE_DIR))

    @app.before_request
    def require_token() -> None:
        given = request.path.split("/")[1] or request.args.get("token", "")
        if not secrets.compare_digest(given.encode(errors="replace"), token.encode()):
            abort(403, "Open the whole address that `featstore view` printed, with its token.")

    @app.after_request
    def add_headers(response: Response) -> Response:
        response.headers.update(_HEADERS)
        return response

    @app.get("/")
    def page() -> str:
        return render_template("page.html", token=token)

    @app.get(f"/{token}/<name>")
    def static_file(name: str) -> Response:
        folder = files.get(name) or abort(404)
        return send_from_directory(folder, name, mimetype=_TYPES[Path(name).suffix])

    @app.errorhandler(HTTPException)
    def refuse(error: HTTPException) -> Response:
        return Response(error.description, error.code, mimetype="text/plain")

    @app.errorhandler(FeatstoreError)
    def explain(error: FeatstoreError) -> Response:
        status = 404 if isinstance(error, UnknownNameError | SettingsError) else 409
        return Response(str(error).encode(errors="replace"), status, mimetype="text/plain")

    return app
