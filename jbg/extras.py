"""The optional packages, which only files and plots need."""

import importlib
from types import ModuleType


def require(package: str, purpose: str) -> ModuleType:
    try:
        return importlib.import_module(package)
    except ImportError as error:
        name = package.partition(".")[0]
        raise ImportError(
            f'{purpose} needs {name}: run pip install ".[all]" in jbg\'s folder, or pip install {name}'
        ) from error
