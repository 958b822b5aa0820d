"""The log format that both of the server's processes use."""

import logging


def configure_logging(level: int) -> None:
    """Sends our log to stderr from `level` up, and other libraries' from warnings up."""
    logging.basicConfig(
        format="%(asctime)s %(levelname)s %(message)s",
        datefmt="%Y-%m-%d %H:%M:%S",
        level=max(level, logging.WARNING),
        force=True,
    )
    # asyncio warns of each event written between a client's hanging up and our hearing of it.
    logging.getLogger("asyncio").addFilter(
        lambda line: line.msg != "socket.send() raised exception."
    )
    ours = logging.getLogger("halfbyte")
    ours.handlers.clear()
    ours.propagate = True
    ours.setLevel(level)
