"""The root of pyllama's loggers, silent until the program configures `logging`."""

import logging

logger = logging.getLogger("pyllama")
logger.addHandler(logging.NullHandler())
