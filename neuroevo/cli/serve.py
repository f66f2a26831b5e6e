"""`neuroevo serve`: answer HTTP requests from a bundle."""

from importlib.util import find_spec

from neuroevo.bundle.folder import SERVER_REQUIREMENTS
from neuroevo.cli.arguments import Reader, parse, path, whole_number
from neuroevo.cli.predict import AUDITING
from neuroevo.core.errors import InputError
from neuroevo.server.settings import ServerSettings

USAGE = "neuroevo serve bundle=BUNDLE [port=8000]"
COUNTS = ("port", "workers", "threads", "max_body_bytes", "max_rows", "max_queue")
OPTIONAL: dict[str, Reader] = {"host": str, **dict.fromkeys(COUNTS, whole_number), **AUDITING}
LIBRARIES = (
    "fastapi",
    "fastapi_offline",
    "httptools",
    "orjson",
    "prometheus_client",
    "uvicorn",
    "numba",
    "onnx",
)


def main(arguments: list[str]) -> None:
    """Run the command with these KEY=VALUE arguments."""
    given = parse(arguments, {"bundle": path}, OPTIONAL, USAGE)
    bundle = given.pop("bundle")
    settings = ServerSettings(bundle=str(bundle), **given)
    if missing := [name for name in LIBRARIES if not find_spec(name)]:
        raise InputError(
            f"The server needs {missing[0]}. Install neuroevo with its extra `serve` or, where there is no "
            f"PyTorch, run: pip install -r {bundle / SERVER_REQUIREMENTS}"
        )

    from neuroevo.server.launch import serve

    serve(settings)
