"""Makes jaxserve's log visible, unless the program has set up logging itself."""

import logging


def show_logs() -> None:
    logger = logging.getLogger("jaxserve")
    if logger.level == logging.NOTSET:
        logger.setLevel(logging.INFO)
    if not logger.hasHandlers():
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%H:%M:%S"))
        logger.addHandler(handler)
        logger.propagate = False  # A library that later adds a root handler would print every line twice.
