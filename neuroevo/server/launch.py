"""Starting the server: one process, or several workers that share a socket."""

import gc
import json
import os
import signal
import socket
import sys
import warnings
from dataclasses import asdict, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import uvicorn
from uvicorn.supervisors import Multiprocess

from neuroevo.bundle.predictor import RequestPredictor, usual_threads
from neuroevo.core.errors import InputError
from neuroevo.server.protocol import BoundedProtocol
from neuroevo.server.settings import ServerSettings

SETTINGS = "NEUROEVO_SERVER"  # the environment variable that hands the settings to the workers
SHARED_FOLDER = "PROMETHEUS_MULTIPROC_DIR"
SHUTDOWN_SECONDS = 60  # a caller that does not read its answer cannot keep the server running for longer
# A connection stays with the worker that accepted it, and one worker often accepts them all. So with several
# workers, the first answer after this time closes its connection, and the caller's next may reach another.
CONNECTION_SECONDS = 1


class _Workers(Multiprocess):
    def terminate_all(self) -> None:
        """Stop listening too. Otherwise new callers would wait, unanswered, until the last worker ends."""
        super().terminate_all()
        for listener in self.sockets:
            listener.close()


def serve(settings: ServerSettings) -> None:
    """Serve until SIGTERM or SIGINT, and then finish the requests that have been accepted."""
    settings = replace(settings, threads=settings.threads or max(usual_threads() // settings.workers, 1))
    with _bound(settings) as listener, TemporaryDirectory(prefix="neuroevo-serve-") as folder:
        os.environ |= {SETTINGS: json.dumps(asdict(settings)), SHARED_FOLDER: folder}
        # Without an access log, as a URL may hold an input too.
        config = uvicorn.Config(
            f"{__name__}:worker_app",
            factory=True,
            workers=settings.workers,
            log_level="warning",
            access_log=False,
            http=BoundedProtocol,
            ws="none",
            limit_connection_max_age=CONNECTION_SECONDS if settings.workers > 1 else None,
            timeout_graceful_shutdown=SHUTDOWN_SECONDS,
        )
        # uvicorn raises the signal again once it has finished, which would skip the cleaning up.
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
        if settings.workers == 1:
            config.load()
        else:
            predictor_for(settings)  # a fault is reported once, and the kernels are compiled once
            gc.collect()
        listener.listen(config.backlog)
        host, port = listener.getsockname()[:2]
        host = f"[{host}]" if ":" in host else host
        print(
            f"Serving {settings.bundle} at http://{host}:{port}, with its OpenAPI page at /docs.", flush=True
        )
        if settings.workers == 1:
            uvicorn.Server(config).run([listener])
        else:
            _Workers(config, sockets=[listener]).run()


def _bound(settings: ServerSettings) -> socket.socket:
    """Take the port before the bundle is loaded, so that one which is in use is reported at once."""
    listener = socket.socket(
        socket.AF_INET6 if ":" in settings.host else socket.AF_INET, proto=socket.IPPROTO_TCP
    )
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, os.name == "posix")
    try:
        listener.bind((settings.host, settings.port))
    except OSError as error:
        listener.close()
        raise InputError(
            f"Cannot listen on {settings.host}, port {settings.port}: {error.strerror}. Choose another."
        ) from None
    return listener


def predictor_for(settings: ServerSettings) -> RequestPredictor:
    """Load the bundle for one worker, and start its audit."""
    predictor = RequestPredictor(settings.bundle, threads=settings.threads)
    if auditor := predictor.audit(settings.audit, max_disagreement=settings.max_disagreement).auditor:
        # The alarm of any worker stops them all, so they share the chance of a false one.
        confidence = 1 - (1 - auditor.budget.confidence) / settings.workers
        auditor.budget = auditor.budget._replace(confidence=confidence)
    return predictor


def worker_app() -> Any:
    """Return the application of one worker."""
    from neuroevo.server.app import app_for  # it imports prometheus_client, which needs SHARED_FOLDER set

    warnings.filterwarnings("ignore", module=r"PIL\.")  # those describe a caller's images
    settings = ServerSettings(**json.loads(os.environ[SETTINGS]))
    return app_for(predictor_for(settings), settings, Path(os.environ[SHARED_FOLDER]))
