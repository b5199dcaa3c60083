"""Names that can be imported, and put in annotations and `isinstance`, but not used."""

from typing import ClassVar, NoReturn

from samediff.core.errors import UnsupportedError
from samediff.session import errors
from samediff.session.options import NO_ADAPTERS

__all__ = [
    "AdapterFormat",
    "LoraAdapter",
    "ModelCompiler",
    "SparseTensor",
    "register_execution_provider_library",
]


def _refuse(reason: str) -> NoReturn:
    raise errors.also(UnsupportedError(reason), errors.NotImplemented, RuntimeError)


class _Refused:
    _reason: ClassVar[str]

    def __init__(self, *arguments: object, **options: object) -> None:
        _refuse(self._reason)

    @classmethod
    def _make(cls, *arguments: object, **options: object) -> NoReturn:
        _refuse(cls._reason)


class LoraAdapter(_Refused):
    _reason = NO_ADAPTERS


class AdapterFormat(_Refused):
    _reason = NO_ADAPTERS
    read_adapter = vars(_Refused)["_make"]


class ModelCompiler(_Refused):
    _reason = "samediff compiles a model on its first run, and caches it. Make a session instead."


class SparseTensor(_Refused):
    _reason = "samediff has no sparse tensors. Feed a dense array."
    sparse_coo_from_numpy = sparse_csr_from_numpy = vars(_Refused)["_make"]


def register_execution_provider_library(registration_name: str, library_path: str) -> NoReturn:
    _refuse(f"samediff loads no providers, so not {registration_name!r}. It runs on the CPU.")
