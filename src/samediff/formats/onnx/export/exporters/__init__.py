"""How each op is said in ONNX. A composite that has no exporter is written as its parts."""

import importlib
import pkgutil

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
