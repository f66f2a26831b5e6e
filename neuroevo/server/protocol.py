"""HTTP with a limit on the size of a request's URL and headers, which uvicorn's fast parser lacks."""

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

MAX_HEAD_BYTES = 1_000_000


class BoundedProtocol(HttpToolsProtocol):
    """Closes a connection that sends too much which is not part of a body."""

    _head_bytes = 0

    def data_received(self, data: bytes | memoryview) -> None:
        self._head_bytes += len(data)
        super().data_received(data)
        if self._head_bytes > MAX_HEAD_BYTES and not self.transport.is_closing():
            self.send_400_response(f"The URL and headers are over the limit of {MAX_HEAD_BYTES:,} bytes.")

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._head_bytes = 0
        super().on_message_complete()
