"""The importers of TensorFlow's ops, a file per family. Importing this package enters them all."""

import importlib
import pkgutil

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
